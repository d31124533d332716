"""A delivered message, and what a consumer can do with it beyond ack and reject."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import kombu.message

from celery_workhorse.broker import envelope, outcomes
from celery_workhorse.broker.lease import Lease, Write
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.compression import expand
from celery_workhorse.contracts import tags
from celery_workhorse.contracts.errors import MAX_BYTES
from celery_workhorse.db import claims, limits, needs, pauses
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import EncodedEnding, Ending
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.db.needs import Need
from celery_workhorse.protocols import DeferrableMessage, LimitableMessage


class MessageHolder(Protocol):
    """What a message needs of the channel that delivered it."""

    database: Database

    def hand_back(
        self, messages: Iterable["Message"], *, lost: bool = False, unstarted: bool = False
    ) -> None: ...

    def settled(self, message_id: int) -> None: ...

    def wake(self) -> None: ...


class Message(kombu.message.Message, DeferrableMessage, LimitableMessage):
    """Any thread may settle one, also after the connection that delivered it is gone."""

    # Set if it was handed back to wait for the slots of its limits, for another task or for a pause's end.
    was_put_back = False

    def __init__(
        self, channel: MessageHolder, queue: str, row: Claimed, lease: Lease | None, tag: str
    ) -> None:
        damage: Any
        try:
            text = envelope.text_to_read(row, channel.database.options.max_deliveries)
            fields, damage = envelope.unpack(text), None
        except ValueError:
            damage = sys.exc_info()
            fields = {"headers": {"task": row.task, "id": row.task_id} if row.task else {}, "properties": {}}
        super().__init__(
            body=row.body,
            channel=channel,
            delivery_tag=row.id,
            content_type=fields.get("content_type"),
            content_encoding=fields.get("content_encoding"),
            properties=fields["properties"],
            delivery_info={
                "exchange": fields.get("exchange", ""),
                "routing_key": fields.get("routing_key", queue),
                "redelivered": row.redelivered,
                "consumer_tag": tag,
            },
        )
        # Kombu's constructor does not get the headers, since it would expand the body without a limit.
        self.headers = fields["headers"]
        if row.tags:
            self.headers[tags.TAGS] = tags.from_column(row.tags)
        if compression := self.headers.get("compression"):
            try:
                self.body = expand(row.body, compression, MAX_BYTES)
            except Exception as error:
                # The traceback would keep alive what has been expanded so far.
                damage = type(error), error.with_traceback(None), None
        if damage:
            self.errors.append(damage)
        self.holder = channel
        self.queue = queue
        self.row = row
        self.received_at = time.monotonic()
        # None for a no_ack consumer, whose messages were deleted as they were read.
        self.lease = lease
        # Set once a worker has taken charge of its ending. Celery's ack then only frees the prefetch.
        self.tracked = False
        # Set once its task has begun in this process, on a thread or greenlet that will settle it.
        self.runs_here = False

    @property
    def is_expired(self) -> bool:
        """Past its queue's time to live, or its own."""
        try:
            return self.row.expired or self.row.age * 1000 > int(self.properties.get("expiration") or 0) > 0
        except (OverflowError, TypeError, ValueError):
            return False

    @property
    def is_revoked(self) -> bool:
        """A revoke reaches what was sent before it, and what follows from that: a next step, or a retry."""
        if self.row.revoked is not False:
            return bool(self.row.revoked)
        # Protocol 1 does not say whether a task follows from another.
        return bool(
            self.headers.get("parent_id") or self.headers.get("retries") or "task" not in self.headers
        )

    def ack(self, multiple: bool = False) -> None:
        if self.lease is not None:
            super().ack(multiple)

    def ack_log_error(self, logger: logging.Logger, errors: Any, multiple: bool = False) -> None:
        if self.acknowledged:
            return
        if self.tracked:
            self.holder.settled(self.row.id)
        else:
            self.ack(multiple)

    def reject_log_error(self, logger: logging.Logger, errors: Any, requeue: bool = False) -> None:
        if not (self.acknowledged or self.tracked):
            self.reject(requeue)

    def end(self, ending: EncodedEnding | None) -> None:
        """Leave the ending to the lease. None means that it has been written, or that the claim is lost."""
        if self.lease is not None:
            self._state = "ACK"
            if ending is None:
                self.lease.held.discard(self.row.id)
            else:
                self.lease.queue_ending(ending)
            self._sweep_slots()
            self.holder.settled(self.row.id)

    def end_plainly(self, event: Event, error: Exception | None = None) -> None:
        """For a consumer that tells nothing of the task: any but a Celery worker, or a custom strategy."""
        self.end(outcomes.decide(Ending(self.row.id), event, error).encode())

    def hand_back(self, *, lost: bool = False, unstarted: bool = False) -> None:
        """With ``lost``, the delivery counts towards ``max_deliveries``.

        ``unstarted`` erases its start mark.
        """
        if self.lease and not self.acknowledged:
            self._state = "REQUEUED"
            self.holder.hand_back([self], lost=lost, unstarted=unstarted)
            self._sweep_slots()

    def defer(self, need: Need, limit_seconds: float, *, alike: bool | str = False) -> bool:
        lease, row = self.lease, self.row
        if lease is None or self.is_revoked or row.expired:
            return False
        if row.deferred_for >= limit_seconds:
            # In an outage it is blocked once more, and comes back.
            with contextlib.suppress(ConnectionLost, StatementError):
                if not needs.is_met(lease.database, need, self.queue):
                    return False
        wake = lease.database.options.notify
        self._block(lambda runner: needs.block(runner, lease.id, row.id, need, alike=alike, wake=wake))
        return True

    def put_back(self, reason: str) -> None:
        """For a task that may not start yet, for one of the reasons in ``claims.PUT_BACK``."""
        if (lease := self.lease) and not self.acknowledged:
            self.was_put_back, wake, own = True, lease.database.options.notify, self.row.id
            if reason == pauses.PAUSED:
                self._block(lambda runner: pauses.set_aside(runner, lease.id, own, self.queue, wake=wake))
            else:
                self._block(lambda runner: claims.postpone(runner, lease.id, own, reason, wake=wake))

    def _block(self, statement: Write) -> None:
        assert self.lease is not None
        self._state = "REQUEUED"
        self.lease.held.discard(self.row.id)
        self.lease.write(statement)
        self._sweep_slots()
        self.holder.settled(self.row.id)

    @property
    def slot_keys(self) -> Sequence[str]:
        return self.row.slot_keys or ()

    @property
    def will_run(self) -> bool:
        return not (self.row.blocked_on or self.row.expired or self.is_revoked)

    def block_on_limits(self, keys: str) -> None:
        lease, message_id = self.lease, self.row.id
        assert lease is not None
        self.was_put_back = True
        # If a worker that lacks its code has had it, that one would only take it again.
        wake = lease.database.options.notify and not self.row.deferred_for
        self._block(lambda runner: limits.block(runner, lease.id, message_id, keys, wake=wake))
        # Without notifications, too, this worker is to look for it at once.
        lease.sweeps.queues.add(self.queue)
        lease.sweeps.add()

    def _sweep_slots(self) -> None:
        if self.lease and self.row.slot_keys:
            self.lease.sweeps.add()
