"""A queue that a channel consumes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

from celery_workhorse.broker.blocked_messages import BlockedMessages
from celery_workhorse.broker.dead_entries import Floor
from celery_workhorse.broker.lease import Lease
from celery_workhorse.broker.message import Message, MessageHolder
from celery_workhorse.broker.worker_profile import WorkerProfile
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.database import Database


class ConsumingChannel(MessageHolder, Protocol):
    """What the session and its claim loop need of a channel."""

    prefetch_count: int
    unacked: dict[int, Message]

    @property
    def room(self) -> int:
        """How many more messages its prefetch allows."""

    def close(self) -> None: ...


class LoopOwner(Protocol):
    """What the claim loop needs of its session."""

    database: Database
    profile: WorkerProfile
    lease: Lease | None

    def redeclare(self, queue: str) -> None: ...

    def admit(
        self, channel: ConsumingChannel, queue: str, row: Claimed, no_ack: bool, tag: str
    ) -> Message | None: ...


@dataclasses.dataclass
class Subscription:
    queue: str
    channel: ConsumingChannel
    tag: str
    callback: Callable[[Message], object]
    no_ack: bool
    limit: int
    # Whether a claim is likely to find something.
    ready: bool = True
    # Whether blocked rows wait for a worker to write their endings.
    awaits_ending: bool = False
    blocked: BlockedMessages = dataclasses.field(default_factory=BlockedMessages)
    # Blocked and ready messages take turns, so that neither backlog holds up the other.
    last_claimed_blocked: bool = False
    # From when a claim of messages with limits is likely to find something. They take turns too.
    limited_at: float = math.inf
    last_claimed_limited: bool = False
    floor: Floor = dataclasses.field(default_factory=Floor)
