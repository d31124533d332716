"""Reads and sets the cached outcome of an ``AsyncResult``, for which Celery has no public method."""

from typing import Any


def known_meta(result: Any) -> Any:
    return result._cache


def fulfil(result: Any, meta: dict[str, Any]) -> Any:
    """Caches the outcome on the result and fires its ``then`` callbacks."""
    return result._maybe_set_cache(meta)
