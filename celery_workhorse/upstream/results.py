"""An ``AsyncResult`` has no public way for a backend to hand it its outcome."""

from typing import Any


def known_meta(result: Any) -> Any:
    return result._cache


def fulfil(result: Any, meta: dict[str, Any]) -> Any:
    """Caches the outcome on the result and fires its ``then`` callbacks."""
    return result._maybe_set_cache(meta)
