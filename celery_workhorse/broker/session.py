"""What Kombu calls a connection: its declarations, its inbox and its lease."""

import contextlib
import dataclasses
import logging
import os
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from celery_workhorse.broker import event_loops, heartbeat
from celery_workhorse.broker.claim_loop import ClaimLoop
from celery_workhorse.broker.lease import Lease
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.subscription import ConsumingChannel, Subscription
from celery_workhorse.broker.worker_profile import WorkerProfile
from celery_workhorse.db import limits, pauses, routing
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Declaration:
    """Kept to declare a queue again, if it is removed while this session consumes it."""

    message_ttl: float | None = None
    idle_limit: float | None = None
    auto_delete: bool = False
    bindings: set[tuple[str, str]] = dataclasses.field(default_factory=set)


class Session:
    """Publishing shares the process's pool. Only a session that consumes has a connection of its own."""

    _warned_of_priorities = False

    def __init__(self, client: Any, database: Database) -> None:
        self.client = client
        self.database = database
        self.profile = WorkerProfile()
        self.declarations: defaultdict[str, Declaration] = defaultdict(Declaration)
        self.channels: list[ConsumingChannel] = []
        self.claim_loop: ClaimLoop | None = None
        self.lease: Lease | None = None
        self.waker: event_loops.Waker | None = None
        self.closed = False
        self._driver: event_loops.HubDriver | None = None
        self._pid = os.getpid()

    @property
    def is_live(self) -> bool:
        """A forked child must leave its parent's sockets and claims alone."""
        return not self.closed and self._pid == os.getpid()

    def attach(self, hub: Any) -> None:
        self.detach()
        self._driver = event_loops.HubDriver(self, hub)
        if self.claim_loop and self.waker:
            self._driver.watch(self.claim_loop, self.waker)

    def detach(self) -> None:
        if self._driver:
            self._driver.detach()
            self._driver = None

    def hold_lease(self) -> Lease:
        if self.lease is None:
            profile = self.profile
            self.lease = Lease(
                self.database,
                profile.hostname,
                profile.tasks,
                self._queues(),
                profile.needs_met,
                profile.key_ids,
                profile.release,
            )
            heartbeat.keep(self.lease)
            if profile.limits:
                age, wake = time.monotonic() - profile.started_at, self.database.options.notify
                limits.declare(self.database, self.lease.id, profile.limits, age, wake=wake)
        return self.lease

    def subscribe(self, subscription: Subscription, *, more_follow: bool = False) -> None:
        """Of several queues, the last one tells the lease of them all."""
        if not self.is_live:
            raise ConnectionLost("The connection to PostgreSQL is closed.")
        (self.claim_loop or self._open_claim_loop()).add(subscription)
        if self.lease is None and not subscription.no_ack:
            self.hold_lease()
        elif self.lease and not more_follow:
            self.lease.advertise(self._queues())

    def unsubscribe(self, subscription: Subscription) -> None:
        if not (self.is_live and self.claim_loop):
            return
        self.claim_loop.remove(subscription)
        if not self.claim_loop.subscriptions:
            self._close_claim_loop()
        if self.lease:
            self.lease.advertise(self._queues())
        if self.declarations[subscription.queue].auto_delete and subscription.queue not in self._queues():
            del self.declarations[subscription.queue]
            routing.retire_queue(self.database, subscription.queue)

    def redeclare(self, queue: str) -> None:
        declared = self.declarations[queue]
        routing.declare_queue(self.database, queue, declared.message_ttl, declared.idle_limit)
        for exchange, routing_key in declared.bindings:
            routing.bind(self.database, queue, exchange, routing_key)

    def admit(
        self, channel: ConsumingChannel, queue: str, row: Claimed, no_ack: bool, tag: str
    ) -> Message | None:
        """The message for a claimed row, or None if it is not to be delivered."""
        if row.blocked_on == pauses.PAUSED:
            if self.lease and row.slot_keys:
                self.lease.sweeps.add()
            return None
        message = Message(channel, queue, row, None if no_ack else self.lease, tag)
        if message.lease:
            message.lease.held.add(row.id)
            channel.unacked[row.id] = message
            if row.slot_keys is not None:
                message.lease.sweeps.queues.add(queue)
        if row.priority and self.database.options.priority_order is None:
            self._warn_of_priorities()
        if row.blocked_on == "finish_on":
            # It has succeeded already, so nothing may stand in the way of completing it.
            return message
        if row.blocked_on:
            self.profile.on_blocked(message)
            return None
        if row.isolated:
            self.profile.on_poison_message(message)
            return None
        if row.task is None and message.is_expired:
            message.ack()
            return None
        # Dropping a task would leave its result pending and hang its chord: the worker ends both.
        if row.expired or (row.revoked is not None and message.is_revoked):
            self.profile.on_revoked(message)
        return message

    def drain_events(self, timeout: float | None = None) -> None:
        if not (self.claim_loop and self.waker):
            time.sleep(self.database.options.poll_seconds if timeout is None else timeout)
            raise TimeoutError
        drained = self.claim_loop
        try:
            event_loops.drain(drained, self.waker, timeout)
        except ConnectionLost:
            if self.is_live and self.claim_loop is not drained:
                # Another greenlet has cancelled the last consumer.
                raise TimeoutError from None
            if self.lease or not self.is_live:
                raise
            # With no claims at stake there is nothing to sort out. And a green worker's remote
            # control listens like this, with nobody to restart it.
            claim_loop = self._open_claim_loop()
            for subscription in drained.subscriptions:
                claim_loop.add(subscription)
            event_loops.drain(claim_loop, self.waker, timeout)

    def start_over(self, error: ConnectionLost) -> None:
        """Claim no more until a new connection has been made, with a new login."""
        self.database.close()
        if self.claim_loop and self.waker:
            self.claim_loop.failure = error
            self.waker.wake()

    def stop_claiming(self, running: Collection[Message]) -> None:
        """Hand back all claims but the running ones. The lease lasts until those are settled."""
        self.detach()
        self._close_claim_loop()
        if self.lease and not self.lease.winding_down:
            # Celery forgets a task just before it acks it.
            unacked = [message for channel in self.channels for message in channel.unacked.copy().values()]
            running = [*running, *(message for message in unacked if message.runs_here)]
            # A task from an earlier lease can have the id of a claim that this one has only prefetched.
            self.lease.wind_down({message.row.id for message in running if message.lease is self.lease})

    def close(self) -> None:
        if self.is_live:
            for channel in list(self.channels):
                with contextlib.suppress(ConnectionLost):
                    channel.close()
            self.detach()
            self.drop()
            if self.lease:
                self.lease.end()

    def drop(self) -> None:
        """Close without running a statement. A worker itself says which of its claims to keep."""
        if self.is_live:
            self._close_claim_loop()
            if self.waker:
                self.waker.close()
            if self.lease and self.profile.tasks is None:
                self.lease.wind_down(())
        self.closed = True

    def _open_claim_loop(self) -> ClaimLoop:
        self.waker = self.waker or event_loops.Waker()
        claim_loop = ClaimLoop(self)
        self._close_claim_loop()
        self.claim_loop = claim_loop
        if self._driver:
            self._driver.watch(claim_loop, self.waker)
        return claim_loop

    def _close_claim_loop(self) -> None:
        if self._driver:
            self._driver.unwatch()
        if self.claim_loop and self.waker:
            self.claim_loop.close(self.waker.after_wait)
            self.claim_loop = None

    def _queues(self) -> list[str]:
        return (
            sorted({subscription.queue for subscription in self.claim_loop.subscriptions})
            if self.claim_loop
            else []
        )

    @classmethod
    def _warn_of_priorities(cls) -> None:
        if not cls._warned_of_priorities:
            cls._warned_of_priorities = True
            logger.warning(
                "Messages have priorities, and the transport option priority_order is not set. Higher "
                'numbers run first, as on RabbitMQ. Set it to "high_first", or to "low_first" as on Redis.'
            )
