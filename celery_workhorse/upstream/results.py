"""Reads and sets the cached outcome of an ``AsyncResult``, for which Celery has no public method."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

NOT_A_REPEAT = False

# The id of a call that has turned out to be a repeat, and that of the first call. It is set for the moment
# between the publish and Celery's making a result of the id.
repeated_call: ContextVar[tuple[str, str] | None] = ContextVar("repeated_call", default=None)


def point_at_first_call(result: Any) -> None:
    repeated = repeated_call.get()
    assert repeated is not None
    repeated_call.set(None)
    result.id, result.duplicate = repeated[1], True


def known_meta(result: Any) -> Any:
    return result._cache


def fulfil(result: Any, meta: dict[str, Any]) -> Any:
    """Caches the outcome on the result and fires its ``then`` callbacks."""
    return result._maybe_set_cache(meta)


def keeps_chord_parts(backend: Any) -> bool:
    """True for Celery's Redis backend."""
    return hasattr(backend, "_unpack_chord_result")


def read_chord_parts_with(backend: Any, convert: Callable[[str, str, Any], tuple[str, Any]]) -> None:
    """``convert`` gets a part's task id, state and value, and returns the state and value to go on with."""
    if "_unpack_chord_result" in vars(backend):
        return
    unpack = backend._unpack_chord_result

    def unpack_converted(raw: bytes, decode: Callable[[bytes], Any]) -> Any:
        mark, task_id, state, value = decode(raw)
        return unpack(raw, lambda _: (mark, task_id, *convert(task_id, state, value)))

    backend._unpack_chord_result = unpack_converted
