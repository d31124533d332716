"""Where a published message goes: to the database at once, to a batch, or to the caller's transaction."""

import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from celery import current_task
from kombu.exceptions import OperationalError

from celery_workhorse.broker import envelope, revoking
from celery_workhorse.db import caller_transaction, endings, publishing, unique_keys
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost
from celery_workhorse.db.outages import retry_through_outage
from celery_workhorse.db.publishing import SELECTION, Outgoing
from celery_workhorse.db.unique_keys import UNIQUE, UniqueCall

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TRANSIENT = 1

# Kombu retries a single publish by its own policy, but knows nothing of a batch's final write.
_BATCH_RETRY_SECONDS = 2.0

# When each publish whose reply was lost was first tried. A repeat must first look whether that one landed.
_first_tried: dict[tuple[str | None, int], float] = {}
_FIRST_TRIED_LIMIT = 100_000

# Each is told of a task that no queue takes, once its row has been committed, and may write its ending.
unroutable_handlers: list[Callable[[Database, Outgoing], None]] = []


class BatchLost(ConnectionLost, OperationalError):
    """Also Kombu's error, which is what an app catches around any other publish."""


def retry_until_reachable(database: Database, action: Callable[[], T], *, always: bool = False) -> T:
    """In a task, a publish and the steps before it wait out an outage. With ``always``, in any worker."""
    if database.waits_out_outages and (always or current_task):
        return retry_through_outage(action, database.outage_seconds)
    return action()


def publish(database: Database, message: Mapping[str, Any], exchange: str, routing_key: str) -> None:
    outgoing = envelope.pack(message, exchange, routing_key)
    if outgoing.task is None:
        is_revoke = revoking.record(database, exchange, message)
        if is_revoke and (writes := endings.collected_writes(database)) is not None:
            # Celery fails the tasks of a chord's body and then revokes them. A worker that heard the revoke
            # before those failures were committed would store REVOKED in their place.
            writes.messages.append(outgoing)
            return
        durable = message["properties"].get("delivery_mode") != _TRANSIENT
        publishing.publish(database, outgoing, wake=_wake(database, "always"), durable=durable)
        return
    selection = message["properties"].get(SELECTION)
    if UNIQUE in message["properties"]:
        _publish_unique(database, outgoing, selection, message["properties"][UNIQUE])
        return
    if (claim := endings.running_claim.get()) is not None and claim.task_id == outgoing.task_id:
        claim.continued = True
    batch = publishing.current_batch.get()
    if batch is not None and batch.open:
        if database not in batch.outboxes:
            batch.outboxes[database] = Outbox(database)
        if batch.outboxes[database].add(outgoing, selection):
            return
    _publish_task(database, outgoing, selection)


def _publish_task(database: Database, task: Outgoing, selection: int | None) -> None:
    if (writes := endings.collected_writes(database)) is not None:
        if selection is not None:
            _check_selection(database, task, selection)
        writes.messages.append(task)
        return
    copies: int | None
    if callers := caller_transaction.current_transaction(database):
        (copies,) = publishing.publish_in_transaction(
            callers, [task], wake=_wake(database, "always"), selection=selection
        )
    else:
        write = functools.partial(
            publishing.publish, database, task, wake=_wake(database, "coalesced"), selection=selection
        )
        copies = retry_until_reachable(database, lambda: _write_once(database, task, write), always=True)
    if copies == 0:
        _report_unroutable(database, task, committed=not callers)


def _publish_unique(database: Database, task: Outgoing, selection: int | None, call: UniqueCall) -> None:
    """Never in a batch, because the caller is told at once whether it is a repeat."""
    callers = caller_transaction.current_transaction(database)
    if call.replaces:
        # Repeating it does no harm, and the first try has checked the selection a moment ago.
        replace = functools.partial(
            unique_keys.replace, callers or database, task, call, wake=database.options.notify
        )
        return replace() if callers else retry_until_reachable(database, replace, always=True)
    if callers:
        wake = _wake(database, "always")
        copies = unique_keys.publish_in_transaction(callers, task, call, wake=wake, selection=selection)
    else:
        write = functools.partial(
            unique_keys.publish, database, task, call, wake=_wake(database, "coalesced"), selection=selection
        )
        copies = retry_until_reachable(database, lambda: _write_once(database, task, write), always=True)
    if copies == 0:
        _report_unroutable(database, task, committed=not callers)
    return None


def _check_selection(database: Database, task: Outgoing, selection: int) -> None:
    retry_until_reachable(database, lambda: publishing.check_selection(database, task.task, selection))


def _write_once(database: Database, task: Outgoing, write: Callable[[], T]) -> T | None:
    """Returns None if an earlier try, whose reply was lost, turns out to have written the task."""
    if _first_tried and (first_tried := _first_tried.get(_key(task))):
        if publishing.was_published(database, task, first_tried):
            del _first_tried[_key(task)]
            return None
    else:
        first_tried = time.monotonic()
    try:
        written = write()
    except ConnectionLost:
        if len(_first_tried) >= _FIRST_TRIED_LIMIT:
            _first_tried.pop(next(iter(_first_tried)), None)
        _first_tried[_key(task)] = first_tried
        raise
    if _first_tried:
        _first_tried.pop(_key(task), None)
    return written


def _key(task: Outgoing) -> tuple[str | None, int]:
    return task.task_id, hash((task.envelope, task.body))


def _wake(database: Database, how: str) -> str | None:
    return how if database.options.notify else None


def _report_unroutable(database: Database, task: Outgoing, *, committed: bool) -> None:
    logger.warning(
        "No queue is bound to exchange %r for key %r, so no worker will get %s[%s].",
        task.exchange,
        task.routing_key,
        task.task,
        task.task_id,
    )
    for handle in unroutable_handlers if committed else ():
        handle(database, task)


class Outbox:
    """Messages that are written together, all or none."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.messages: list[Outgoing] = []
        self._ending = endings.collected_writes(database)
        self._callers = None if self._ending is not None else caller_transaction.current_transaction(database)
        self._selections: set[tuple[str | None, int]] = set()

    def add(self, message: Outgoing, selection: int | None) -> bool:
        """False for a message that belongs to another transaction than the batch does."""
        if endings.collected_writes(self.database) is not self._ending or (
            self._ending is None and caller_transaction.current_transaction(self.database) != self._callers
        ):
            return False
        if selection is not None and (message.task, selection) not in self._selections:
            _check_selection(self.database, message, selection)
            self._selections.add((message.task, selection))
        self.messages.append(message)
        return True

    def flush(self) -> None:
        messages, self.messages = self.messages, []
        if not messages:
            return
        if self._ending is not None:
            self._ending.messages += messages
            return
        if self._callers:
            copies = publishing.publish_in_transaction(
                self._callers, messages, wake=_wake(self.database, "always")
            )
        else:
            # They are written together, so the first task speaks for all.
            first = next((message for message in messages if message.task), messages[0])
            write = functools.partial(_write_once, self.database, first, lambda: self._write(messages, first))
            try:
                written = retry_through_outage(write, self.database.outage_seconds or _BATCH_RETRY_SECONDS)
            except ConnectionLost as error:
                raise BatchLost(str(error)) from None
            copies = written or []
        for message, count in zip(messages, copies, strict=False):
            if message.task and not count:
                _report_unroutable(self.database, message, committed=not self._callers)

    def _write(self, messages: list[Outgoing], first: Outgoing) -> list[int]:
        with self.database.transaction() as connection:
            publishing.lock_for_repeats(connection, first)
            return publishing.publish_many(connection, messages, wake=_wake(self.database, "always"))


class ProducerBatch:
    """What Kombu's ``Producer.batch`` asks of a channel."""

    def __init__(self, channel: Any, database: Database, max_size: int) -> None:
        self.channel = channel
        self._outbox = Outbox(database)
        self._max_size = max_size

    def publish(self, message: Mapping[str, Any], exchange: str, routing_key: str, **_: Any) -> None:
        outgoing = envelope.pack(message, exchange or "", routing_key or "")
        revoking.record(self._outbox.database, outgoing.exchange, message)
        selection = message["properties"].get(SELECTION)
        if UNIQUE in message["properties"]:
            self.flush()
            _publish_unique(self._outbox.database, outgoing, selection, message["properties"][UNIQUE])
        elif not self._outbox.add(outgoing, selection):
            _publish_task(self._outbox.database, outgoing, selection)
        elif len(self._outbox.messages) >= self._max_size:
            self.flush()

    def flush(self) -> None:
        self._outbox.flush()

    def discard(self) -> None:
        self._outbox.messages.clear()

    close = discard
