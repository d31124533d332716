"""Where a call comes from, which decides whether it may be left out as a repeat.

One that Celery sends as a part of a canvas may not, because something waits for its very id.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from kombu.utils.functional import maybe_list

from celery_workhorse.db import endings
from celery_workhorse.db.database import Database
from celery_workhorse.message import TaskMessage
from celery_workhorse.upstream.running import running_task

# Celery's own tasks that send a part of a canvas.
_CANVAS_TASKS = frozenset({"celery.chord_unlock", "celery.chord", "celery.group"})

# How many sends are under way. Any but the first comes from a receiver of a publish signal.
send_depth: ContextVar[int] = ContextVar("send_depth", default=0)

# The depth of the sends of the chord that is being sent.
_chord_depth: ContextVar[int | None] = ContextVar("chord_depth", default=None)


@dataclasses.dataclass
class PlainGroup:
    """A group that is being sent, and whose members' ids nobody knows yet."""

    # Whether its members are written together, before its ``apply_async`` returns.
    has_own_batch: bool
    # For each unique member in that batch: its id, and what takes a producer and tells whose repeat it is.
    unsettled: list[tuple[str, Callable[[Any], str | None]]] = dataclasses.field(default_factory=list)
    # The id of the first call, by that of each repeat.
    repeats: dict[str, str] = dataclasses.field(default_factory=dict)


plain_group: ContextVar[PlainGroup | None] = ContextVar("plain_group", default=None)


@contextlib.contextmanager
def sending_chord() -> Iterator[None]:
    """The body of a chord without members is sent at once, and its message does not show that it is one."""
    token = _chord_depth.set(send_depth.get() + 1)
    try:
        yield
    finally:
        _chord_depth.reset(token)


def sender_id() -> str | None:
    """The task that runs or ends in this thread."""
    ending = endings.current_ending.get()
    return None if ending is None else str(ending.task_id)


def continues(database: Database | None, message: TaskMessage) -> bool:
    """A retry, a replacement, or what Celery sends after a task: a next step, a body or a callback."""
    if message.fields.get("retries") or sender_id() == str(message.fields["id"]):
        return True
    running = running_task()
    # An errback that takes the request is called directly.
    if send_depth.get() > 1 or (running and (running.request.called_directly or running.request.is_eager)):
        return False
    if running and running.name in _CANVAS_TASKS:
        return True
    return database is not None and endings.is_following_up()


def is_in_canvas(message: TaskMessage) -> bool:
    embedded = message.parts[2]
    if embedded.get("chord") or embedded.get("chain") or _chord_depth.get() == send_depth.get():
        return True
    if message.group_id and plain_group.get() is None:
        return True
    # With protocol 1 or use_link, a chain's next step is a callback. Unlike others, it has its id already.
    callbacks = embedded.get("callbacks")
    return bool(callbacks) and any((one.get("options") or {}).get("task_id") for one in maybe_list(callbacks))
