"""The three places where a published message can be written.

``publishing.destination`` chooses among them.
"""

import dataclasses
import functools
import logging
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from celery import current_task
from kombu.exceptions import OperationalError

from celery_workhorse.db import publishing, unique_keys
from celery_workhorse.db.caller_transaction import CallerTransaction
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Writes
from celery_workhorse.db.errors import ConnectionLost
from celery_workhorse.db.outages import retry_through_outage
from celery_workhorse.db.publishing import Outgoing
from celery_workhorse.db.unique_keys import UniqueCall

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Kombu retries a single publish by its own policy, but knows nothing of a batch's final write.
_BATCH_RETRY_SECONDS = 2.0

# When each publish whose reply was lost was first tried. A repeat must first look whether that one landed.
_first_tried: dict[tuple[str | None, int], float] = {}
_FIRST_TRIED_LIMIT = 100_000

# Each is told of a task that no queue takes, once its row has been committed, and may write its ending.
unroutable_handlers: list[Callable[[Database, Outgoing], None]] = []


# A stored failure names the module of its error, and those of formats 1 and 2 have this name for it.
sys.modules["celery_workhorse.transport.outbox"] = sys.modules[__name__]


class BatchLost(ConnectionLost, OperationalError):
    """Also Kombu's error, which is what an app catches around any other publish."""


class Publish(NamedTuple):
    """A message, and what its producer asks of the write."""

    message: Outgoing
    # The revision of the contract policy that its version was chosen from.
    selection: int | None
    unique: UniqueCall | None
    durable: bool
    is_revoke: bool


class Destination(Protocol):
    def write(self, publish: Publish) -> None: ...

    def write_all(self, messages: Sequence[Outgoing], calls: Mapping[int, UniqueCall]) -> None:
        """All or none. Their selections have been checked. ``calls`` has the unique ones, by their places."""


def retry_until_reachable(database: Database, action: Callable[[], T], *, always: bool = False) -> T:
    """In a task, a publish and the steps before it wait out an outage. With ``always``, in any worker."""
    if database.waits_out_outages and (always or current_task):
        return retry_through_outage(action, database.outage_seconds)
    return action()


def check_selection(database: Database, publish: Publish) -> None:
    if (selection := publish.selection) is not None:
        task = publish.message.task
        retry_until_reachable(database, lambda: publishing.check_selection(database, task, selection))


@dataclasses.dataclass(frozen=True)
class ToEnding:
    """With the ending of the task that this thread runs, and so exactly once."""

    database: Database
    writes: Writes

    def write(self, publish: Publish) -> None:
        check_selection(self.database, publish)
        self.writes.messages.append(publish.message)

    def write_all(self, messages: Sequence[Outgoing], calls: Mapping[int, UniqueCall]) -> None:
        self.writes.messages.extend(messages)


@dataclasses.dataclass(frozen=True)
class ToTransaction:
    """In the transaction that the caller has open, which is never tried again."""

    transaction: CallerTransaction

    def write(self, publish: Publish) -> None:
        message, selection, unique = publish[:3]
        transaction, wake = self.transaction, _wake(self.transaction.database, "always")
        copies: int | None = None
        if unique is None:
            (copies,) = publishing.publish_in_transaction(
                transaction, [message], wake=wake, selection=selection
            )
        elif unique.replaces:
            unique_keys.replace(transaction, message, unique, wake=bool(wake))
        else:
            copies = unique_keys.publish_in_transaction(
                transaction, message, unique, wake=wake, selection=selection
            )
        _warn_of_unroutable([message], [copies])

    def write_all(self, messages: Sequence[Outgoing], calls: Mapping[int, UniqueCall]) -> None:
        wake = _wake(self.transaction.database, "always")
        _warn_of_unroutable(messages, unique_keys.publish_many(self.transaction, messages, calls, wake=wake))


@dataclasses.dataclass(frozen=True)
class ToDatabase:
    """In a transaction of its own, now."""

    database: Database

    def write(self, publish: Publish) -> None:
        database, (message, selection, unique) = self.database, publish[:3]
        if message.task is None:
            publishing.publish(database, message, wake=_wake(database, "always"), durable=publish.durable)
            return
        wake = _wake(database, "coalesced")

        def write() -> int | None:
            if unique is None:
                return publishing.publish(database, message, wake=wake, selection=selection)
            return unique_keys.publish(database, message, unique, wake=wake, selection=selection)

        if unique is not None and unique.replaces:
            # Repeating it does no harm, and the first try has checked the selection a moment ago.
            replace = functools.partial(unique_keys.replace, database, message, unique, wake=bool(wake))
            retry_until_reachable(database, replace, always=True)
        else:
            copies = retry_until_reachable(database, lambda: self._once(message, write), always=True)
            self._end_unroutable([message], [copies])

    def write_all(self, messages: Sequence[Outgoing], calls: Mapping[int, UniqueCall]) -> None:
        database = self.database
        # They are written together, so one task speaks for all. A unique one may be left out as a repeat.
        tasks = (message for place, message in enumerate(messages) if message.task and place not in calls)
        first = next(tasks, messages[0])

        def write_on(connection: Runner) -> list[int | None]:
            publishing.lock_for_repeats(connection, first)
            return unique_keys.publish_many(connection, messages, calls, wake=_wake(database, "always"))

        def write() -> list[int | None]:
            if calls:
                return unique_keys.in_own_transaction(database, write_on)
            with database.transaction() as connection:
                return write_on(connection)

        try:
            seconds = database.outage_seconds or _BATCH_RETRY_SECONDS
            copies = retry_through_outage(lambda: self._once(first, write), seconds)
        except ConnectionLost as error:
            raise BatchLost(str(error)) from None
        self._end_unroutable(messages, copies or [])

    def _once(self, task: Outgoing, write: Callable[[], T]) -> T | None:
        """Returns None if an earlier try, whose reply was lost, turns out to have written the task."""
        if _first_tried and (first_tried := _first_tried.get(_key(task))):
            if publishing.was_published(self.database, task, first_tried):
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

    def _end_unroutable(self, messages: Sequence[Outgoing], copies: Sequence[int | None]) -> None:
        for task in _warn_of_unroutable(messages, copies):
            for handle in unroutable_handlers:
                handle(self.database, task)


def _key(task: Outgoing) -> tuple[str | None, int]:
    return task.task_id, hash((task.envelope, task.body))


def _wake(database: Database, how: str) -> str | None:
    return how if database.options.notify else None


def _warn_of_unroutable(messages: Sequence[Outgoing], copies: Sequence[int | None]) -> list[Outgoing]:
    """``copies`` says how many queues got each message. Returns the tasks that none got."""
    unroutable = [task for task, count in zip(messages, copies, strict=False) if task.task and count == 0]
    for task in unroutable:
        logger.warning(
            "No queue is bound to exchange %r for key %r, so no worker will get %s[%s].",
            task.exchange,
            task.routing_key,
            task.task,
            task.task_id,
        )
    return unroutable
