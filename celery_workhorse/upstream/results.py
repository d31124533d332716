"""Reads and sets the cached outcome of an ``AsyncResult``, for which Celery has no public method."""

from collections.abc import Callable, Mapping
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


def point_members_at_first_calls(group: Any, holders: Mapping[str, str]) -> None:
    """``holders`` has the first call's id for each member that has turned out to be a repeat."""
    for place, member in enumerate(group.results):
        if member.id in holders:
            repeat = group.results[place] = group.app.AsyncResult(holders[member.id])
            repeat.duplicate = True
            # The group's ``then`` counts its members as they end.
            repeat.then(group._on_full, weak=True)


def join_with_repeats(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``join_native``, which gives None to all but one of the members that share an id."""
    distinct = {member.id: member for member in group.results}
    values = original(group.app.ResultSet(list(distinct.values())), *args, **kwargs)
    for member in group.results:
        if member is not distinct[member.id] and (meta := getattr(distinct[member.id], "_cache", None)):
            fulfil(member, meta)
    if values is None:
        return None
    by_id = dict(zip(distinct, values, strict=True))
    return [by_id[member.id] for member in group.results]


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
