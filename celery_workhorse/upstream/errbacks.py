"""Celery chooses by an errback's function how to call it."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from celery.backends.base import Backend
from celery.utils.functional import arity_greater


def is_called_directly(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it gets the request, the error and the traceback. Any other is sent with the task's id."""
    header = getattr(task, "__header__", None)
    if header is None or isinstance(header, functools.partial):
        return False
    if not hasattr(Backend, "_errback_arity_greater"):
        return bool(arity_greater(header, 1))
    # From 5.7 on, the arguments that the signature already has are not counted.
    errback = SimpleNamespace(type=task, immutable=False, args=args, kwargs=kwargs)
    return bool(Backend._errback_arity_greater(None, errback, 1))
