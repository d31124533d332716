"""The releases of Celery and Kombu on which the patches that are only for speed have been checked."""

import functools

import celery
import kombu

_KNOWN = ("5.5.", "5.6.", "5.7.")


@functools.cache
def are_known() -> bool:
    return all(library.__version__.startswith(_KNOWN) for library in (celery, kombu))
