"""Chooses where a published message goes, and holds back the messages of a batch."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from celery_workhorse.broker import destinations, envelope, revoking
from celery_workhorse.broker.destinations import Destination, Publish, ToDatabase, ToEnding, ToTransaction
from celery_workhorse.db import caller_transaction, endings
from celery_workhorse.db.database import Database
from celery_workhorse.db.publishing import SELECTION, Outgoing
from celery_workhorse.db.unique_keys import UNIQUE, UniqueCall

_TRANSIENT = 1


def destination(database: Database, publish: Publish) -> Destination:
    writes = endings.collected_writes(database)
    if publish.message.task is None:
        # Celery fails the tasks of a chord's body and then revokes them. A worker that heard the revoke
        # before those failures were committed would store REVOKED in their place.
        return (
            ToEnding(database, writes) if writes is not None and publish.is_revoke else ToDatabase(database)
        )
    # The caller of a unique task is told at once whether it is a repeat.
    if writes is not None and publish.unique is None:
        return ToEnding(database, writes)
    transaction = caller_transaction.current_transaction(database)
    return ToDatabase(database) if transaction is None else ToTransaction(transaction)


@dataclasses.dataclass
class _Held:
    destination: Destination
    messages: list[Outgoing] = dataclasses.field(default_factory=list)
    # By the places of their messages.
    calls: dict[int, UniqueCall] = dataclasses.field(default_factory=dict)
    checked_selections: set[tuple[str | None, int | None]] = dataclasses.field(default_factory=set)


class Batch:
    """Messages that are written together, all or none, for each database."""

    def __init__(self) -> None:
        self.held: dict[Database, _Held] = {}
        # A thread or an asyncio task that has copied the context may outlive the block.
        self.is_open = True

    def add(self, database: Database, to: Destination, publish: Publish) -> bool:
        """False for a message that cannot wait, or that belongs to another transaction than the first did."""
        call = publish.unique
        if not self.is_open or (call and not (call.may_join_batch and self is _current_batch.get())):
            return False
        held = self.held.get(database) or self.held.setdefault(database, _Held(to))
        if held.destination != to:
            return False
        if (selection := (publish.message.task, publish.selection)) not in held.checked_selections:
            destinations.check_selection(database, publish)
            held.checked_selections.add(selection)
        if call:
            held.calls[len(held.messages)] = call
            call.has_joined_batch = True
        held.messages.append(publish.message)
        return True

    def flush(self) -> None:
        by_database, self.held = self.held, {}
        for held in by_database.values():
            if held.messages:
                held.destination.write_all(held.messages, held.calls)


_current_batch: ContextVar[Batch | None] = ContextVar("current_batch", default=None)


def publish(
    database: Database, message: Mapping[str, Any], exchange: str, routing_key: str, into: Batch | None = None
) -> None:
    outgoing, properties = envelope.pack(message, exchange, routing_key), message["properties"]
    is_revoke = outgoing.task is None and revoking.record(database, exchange, message)
    durable = properties.get("delivery_mode") != _TRANSIENT
    request = Publish(outgoing, properties.get(SELECTION), properties.get(UNIQUE), durable, is_revoke)
    if outgoing.task is not None:
        into = into or _current_batch.get()
        if (ending := endings.current_ending.get()) and str(ending.task_id) == outgoing.task_id:
            ending.continued = True
    to = destination(database, request)
    if not (into and into.add(database, to, request)):
        to.write(request)


def is_in_batch() -> bool:
    current = _current_batch.get()
    return current is not None and current.is_open


@contextlib.contextmanager
def batch() -> Iterator[None]:
    """Write the tasks that are published inside the block together at its end, or none if it raises."""
    outer = _current_batch.get()
    if outer is not None and outer.is_open:
        before = {database: len(held.messages) for database, held in outer.held.items()}
        try:
            yield
        except BaseException:
            for database, held in outer.held.items():
                del held.messages[before.get(database, 0) :]
            raise
        return
    own = Batch()
    token = _current_batch.set(own)
    try:
        yield
    finally:
        own.is_open = False
        _current_batch.reset(token)
    own.flush()


class ProducerBatch:
    """What Kombu's ``Producer.batch`` asks of a channel."""

    def __init__(self, channel: Any, database: Database, max_size: int) -> None:
        self.channel = channel
        self._database = database
        self._batch = Batch()
        self._max_size = max_size

    def publish(self, message: Mapping[str, Any], exchange: str, routing_key: str, **_: Any) -> None:
        if UNIQUE in message["properties"]:
            # It is written at once, and must not overtake the others.
            self.flush()
        publish(self._database, message, exchange or "", routing_key or "", self._batch)
        if any(len(held.messages) >= self._max_size for held in self._batch.held.values()):
            self.flush()

    def flush(self) -> None:
        self._batch.flush()

    def discard(self) -> None:
        self._batch.held.clear()

    close = discard
