"""A delivered message, and what a worker can do with it beyond ack and reject."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import kombu.message

from celery_workhorse.message import may_be_protocol_1
from celery_workhorse.protocols import DeferrableMessage
from celery_workhorse.store import claims
from celery_workhorse.store.claims import Cause, Claimed
from celery_workhorse.store.database import Database
from celery_workhorse.store.publishing import Outgoing
from celery_workhorse.transport import envelope
from celery_workhorse.transport.lease import Lease, Write

_LONGEST_DEFERRAL_SECONDS = 15


class MessageHolder(Protocol):
    """What a message needs of the channel that delivered it."""

    database: Database

    def hand_back(self, messages: Iterable["Message"], *, lost: bool = False) -> None: ...

    def settled(self, message_id: int) -> None: ...

    def deferred(self, seconds: float) -> None: ...


class Message(kombu.message.Message, DeferrableMessage):
    """Any thread may settle one, also after the connection that delivered it is gone."""

    def __init__(
        self, channel: MessageHolder, queue: str, row: Claimed, lease: Lease | None, tag: str
    ) -> None:
        try:
            fields, damage = envelope.unpack(row.envelope), None
        except ValueError:
            damage = sys.exc_info()
            fields = {"headers": claims.identify(channel.database, row.id), "properties": {}}
        named = fields["headers"]
        if "task" not in named and may_be_protocol_1(fields["properties"]):
            named = claims.identify(channel.database, row.id)
        self.task: str | None = named.get("task")
        self.task_id: str | None = named.get("id")
        self.holder = channel
        super().__init__(
            body=row.body,
            channel=channel,
            delivery_tag=row.id,
            content_type=fields.get("content_type"),
            content_encoding=fields.get("content_encoding"),
            headers=fields["headers"],
            properties=fields["properties"],
            delivery_info={
                "exchange": fields.get("exchange", ""),
                "routing_key": fields.get("routing_key", queue),
                "redelivered": row.redelivered,
                "consumer_tag": tag,
            },
        )
        if damage:
            self.errors.append(damage)
        self.queue = queue
        self.row = row
        # None for a no_ack consumer, whose messages were deleted as they were read.
        self.lease = lease
        # Set once its task has begun in this process, on a thread or greenlet that will settle it.
        self.runs_here = False
        self._received_at = time.monotonic()
        self._withheld: list[str] | None = None

    @property
    def is_task(self) -> bool:
        return self.task is not None

    @property
    def is_stale(self) -> bool:
        """Past its queue's time to live, or its own."""
        expiration = self.properties.get("expiration")
        return self.row.expired or (str(expiration).isdigit() and self.row.age * 1000 > int(expiration) > 0)

    def ack(self, multiple: bool = False) -> None:
        if self.lease is not None:
            super().ack(multiple)

    def ack_log_error(self, logger: logging.Logger, errors: Any, multiple: bool = False) -> None:
        if self._withheld is not None:
            self._withheld.append("ack")
        elif not self.acknowledged:
            self.ack(multiple)

    def reject_log_error(self, logger: logging.Logger, errors: Any, requeue: bool = False) -> None:
        if self._withheld is not None:
            self._withheld.append("requeue" if requeue else "reject")
        elif not self.acknowledged:
            self.reject(requeue)

    @contextlib.contextmanager
    def withholding(self, verdicts: list[str]) -> Iterator[None]:
        """Collect Celery's verdicts ("ack", "reject", "requeue") without acting on them."""
        outer, self._withheld = self._withheld, verdicts
        try:
            yield
        finally:
            self._withheld = outer

    def hand_back(self, *, lost: bool = False) -> None:
        """With ``lost``, the delivery counts towards ``max_deliveries``."""
        if self.lease and not self.acknowledged:
            self._state = "REQUEUED"
            self.holder.hand_back([self], lost=lost)

    def defer(self, limit_seconds: float) -> bool:
        """Hand it back for later, spending no delivery. False once that has gone on for the limit."""
        lease, row = self.lease, self.row
        if lease is None or row.deferred_for >= limit_seconds:
            return False
        seconds = min(2 ** min(row.deferrals, 10), _LONGEST_DEFERRAL_SECONDS)
        wake = lease.database.options.notify
        self.holder.deferred(seconds)
        self._settle("REQUEUED", lambda runner: claims.defer(runner, lease.id, row.id, seconds, wake=wake))
        return True

    def dead_letter(self, cause: Cause) -> None:
        """Make it a dead letter, whether or not it has been acked."""
        lease, row = self.lease, self.row
        if lease is None:
            return
        if not self.acknowledged:
            self._settle("REJECTED", lambda runner: claims.dead_letter(runner, lease.id, row.id, cause))
        elif self._state == "ACK":
            self._state = "REJECTED"
            names = [self.task, self.task_id, self.headers.get("contract_version")]
            task, task_id, version = (None if name is None else str(name) for name in names)
            copy = Outgoing(
                "", self.queue, row.priority, None, task, task_id, version, row.envelope, row.body
            )
            age = row.age + time.monotonic() - self._received_at
            lease.write(lambda runner: claims.dead_letter_copy(runner, copy, age, cause))

    def _settle(self, state: str, statement: Write) -> None:
        if self.lease:
            self._state = state
            self.lease.write(statement, [self.row.id])
            self.holder.settled(self.row.id)
