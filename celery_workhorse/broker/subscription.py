"""A queue that a channel consumes."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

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


@dataclasses.dataclass(frozen=True, eq=False)
class Subscription:
    queue: str
    channel: ConsumingChannel
    tag: str
    callback: Callable[[Message], object]
    no_ack: bool
    # The most that one claim may take.
    limit: int
