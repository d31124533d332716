"""Entries that are a chain, a group or a chord. Celery's beat takes them for calls of its built-in tasks."""

import collections
from collections.abc import Iterator
from typing import Any

from celery.beat import BeatLazyFunc
from celery.canvas import Signature
from celery.result import AsyncResult, ResultSet

from celery_workhorse.contracts import signatures

# The keyword arguments in which a canvas keeps its parts. Any other is meant for its first tasks.
_PARTS = {"tasks", "header", "body", "kwargs"}


def is_canvas(entry: Any) -> bool:
    return entry.task in signatures.CONTAINER_TASKS and bool(entry.kwargs.keys() & {"tasks", "header"})


def default_name(entry: Any) -> str:
    """What ``add_periodic_task`` calls the entry when it is given no name."""
    return repr(Signature.from_dict(_signature(entry), app=entry.app))


def send(entry: Any) -> Any:
    """Sending gives each signature an id, so every tick sends a copy of its own."""
    kwargs = {name: value for name, value in entry.kwargs.items() if name not in _PARTS}
    canvas = Signature.from_dict(_copy(_signature(entry)), app=entry.app)
    return canvas.apply_async(_copy(tuple(entry.args or ())), _copy(kwargs))


def task_ids(result: Any) -> Iterator[str]:
    """Of all the tasks behind what a send has returned, the last ones first."""
    waiting, seen = collections.deque([result]), set()
    while waiting:
        # The members of a group share their parent.
        if (result := waiting.popleft()) is None or id(result) in seen:
            continue
        seen.add(id(result))
        if isinstance(result, ResultSet):
            waiting += result.results
        elif isinstance(result, AsyncResult):
            yield str(result.id)
        waiting.append(getattr(result, "parent", None))


def _signature(entry: Any) -> dict[str, Any]:
    # Empty headers would take the place of the members' own.
    options = {name: value for name, value in entry.options.items() if name != "headers" or value}
    return {
        "task": entry.task,
        "subtask_type": entry.task.removeprefix("celery."),
        "args": (),
        "kwargs": {name: value for name, value in entry.kwargs.items() if name in _PARTS},
        "options": options,
    }


def _copy(value: Any) -> Any:
    """With each ``BeatLazyFunc`` among a signature's arguments replaced by its value."""
    if isinstance(value, BeatLazyFunc):
        return value()
    if isinstance(value, Signature) or type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_copy, value))
    # A group that was made from a generator has a subclass of list.
    return [_copy(item) for item in value] if isinstance(value, list) else value
