"""Where a published message goes: to the database at once, to a batch, or to the caller's transaction."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from celery import current_task
from kombu.exceptions import OperationalError

from celery_workhorse.store import caller_transaction, publishing
from celery_workhorse.store.database import Database
from celery_workhorse.store.errors import ConnectionLost
from celery_workhorse.store.outages import retry_through_outage
from celery_workhorse.store.publishing import SELECTION, Outgoing
from celery_workhorse.transport import envelope, revoking

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TRANSIENT = 1

# Kombu retries a single publish by its own policy, but knows nothing of a batch's final write.
_BATCH_RETRY_SECONDS = 2.0

# Tasks whose publish lost its reply. A second try must first look whether the first one landed.
_may_be_duplicate: set[str | None] = set()
_DUPLICATE_LIMIT = 100_000


class BatchLost(ConnectionLost, OperationalError):
    """Also Kombu's error, which is what an app catches around any other publish."""


def retry_until_reachable(database: Database, action: Callable[[], T]) -> T:
    """For the steps before a publish. In a task they wait out an outage, as the publish itself does."""
    return (
        retry_through_outage(action, database.outage_seconds)
        if database.waits_out_outages and current_task
        else action()
    )


def publish(database: Database, message: Mapping[str, Any], exchange: str, routing_key: str) -> None:
    outgoing = envelope.pack(message, exchange, routing_key)
    if outgoing.task is None:
        revoking.record(database, exchange, message)
        durable = message["properties"].get("delivery_mode") != _TRANSIENT
        publishing.publish(database, outgoing, wake=_wake(database, "always"), durable=durable)
        return
    selection = message["properties"].get(SELECTION)
    batch = publishing.current_batch.get()
    if batch is not None and batch.open:
        if database not in batch.outboxes:
            batch.outboxes[database] = Outbox(database)
        if batch.outboxes[database].add(outgoing, selection):
            return
    _publish_task(database, outgoing, selection)


def _publish_task(database: Database, task: Outgoing, selection: int | None) -> None:
    if callers := caller_transaction.current_transaction(database):
        (copies,) = publishing.publish_in_transaction(
            callers, [task], wake=_wake(database, "always"), selection=selection
        )
    elif database.waits_out_outages:
        copies = retry_through_outage(lambda: _try_task(database, task, selection), database.outage_seconds)
    else:
        copies = _try_task(database, task, selection)
    if not copies:
        _warn_unroutable(task)


def _try_task(database: Database, task: Outgoing, selection: int | None) -> int:
    may_be_duplicate = task.task_id in _may_be_duplicate
    try:
        copies = publishing.publish(
            database,
            task,
            wake=_wake(database, "coalesced"),
            selection=selection,
            may_be_duplicate=may_be_duplicate,
        )
    except ConnectionLost:
        if len(_may_be_duplicate) >= _DUPLICATE_LIMIT:
            _may_be_duplicate.pop()
        _may_be_duplicate.add(task.task_id)
        raise
    if may_be_duplicate:
        _may_be_duplicate.discard(task.task_id)
    return copies


def _wake(database: Database, how: str) -> str | None:
    return how if database.options.notify else None


def _warn_unroutable(task: Outgoing) -> None:
    logger.warning(
        "No queue is bound to exchange %r for key %r, so no worker will get %s[%s].",
        task.exchange,
        task.routing_key,
        task.task,
        task.task_id,
    )


class Outbox:
    """Messages that are written together, all or none."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.messages: list[Outgoing] = []
        self._callers = caller_transaction.current_transaction(database)
        self._selections: set[tuple[str | None, int]] = set()
        self._may_be_duplicate = False

    def add(self, message: Outgoing, selection: int | None) -> bool:
        """False for a message that belongs to another transaction than the batch does."""
        if caller_transaction.current_transaction(self.database) != self._callers:
            return False
        if selection is not None and (message.task, selection) not in self._selections:
            publishing.check_selection(self.database, message.task, selection)
            self._selections.add((message.task, selection))
        self.messages.append(message)
        return True

    def flush(self) -> None:
        messages, self.messages = self.messages, []
        if not messages:
            return
        if self._callers:
            copies = publishing.publish_in_transaction(
                self._callers, messages, wake=_wake(self.database, "always")
            )
        else:
            self._may_be_duplicate = False
            try:
                copies = retry_through_outage(
                    lambda: self._write(messages), self.database.outage_seconds or _BATCH_RETRY_SECONDS
                )
            except ConnectionLost as error:
                raise BatchLost(str(error)) from None
        for message, count in zip(messages, copies, strict=True):
            if message.task and not count:
                _warn_unroutable(message)

    def _write(self, messages: list[Outgoing]) -> list[int]:
        may_be_duplicate, self._may_be_duplicate = self._may_be_duplicate, True
        wake = _wake(self.database, "always")
        with self.database.transaction() as connection:
            return publishing.publish_many(connection, messages, wake=wake, may_be_duplicate=may_be_duplicate)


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
        if not self._outbox.add(outgoing, selection):
            _publish_task(self._outbox.database, outgoing, selection)
        elif len(self._outbox.messages) >= self._max_size:
            self.flush()

    def flush(self) -> None:
        self._outbox.flush()

    def discard(self) -> None:
        self._outbox.messages.clear()

    close = discard
