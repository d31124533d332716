"""What a Celery worker tells the transport about itself."""

import dataclasses
import math
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery_workhorse.broker.message import Message
from celery_workhorse.broker.throughput import Throughput
from celery_workhorse.db.endings import Cause
from celery_workhorse.db.limits import Limit


def _dead_letter_poison(message: Message) -> None:
    cause = Cause("killed_worker", f"Its consumer died on {message.row.losses} deliveries.")
    message.finish_plainly("worker_lost", cause)


def _ignore(message: Message) -> None:
    """Only a Celery worker has a notion of a revoked task."""


@dataclasses.dataclass
class WorkerProfile:
    """The defaults suit a consumer that is no Celery worker."""

    hostname: str = dataclasses.field(default_factory=socket.gethostname)
    tasks: Mapping[str, Any] | None = None
    # It claims the messages that are blocked on one of these.
    needs_met: frozenset[str] = frozenset()
    # It fails those that have been blocked for this long, on a need that no live worker meets.
    defer_seconds: float = math.inf
    concurrency: int | None = None
    # A task that runs on the loop's own thread would keep the others of its claim from idle workers.
    one_at_a_time: bool = False
    count_unfinished: Callable[[], int] = lambda: 0
    throughput: Throughput = dataclasses.field(default_factory=Throughput)
    # The limits in its code, and when its process started, by ``time.monotonic``.
    limits: Sequence[Limit] = ()
    started_at: float = 0.0
    # How many tasks it can run at once, if need be by growing its pool. With None it claims none with limits.
    count_processes: Callable[[], int] | None = None
    on_poison_message: Callable[[Message], None] = _dead_letter_poison
    on_revoked: Callable[[Message], None] = _ignore
    # Ends a message that was blocked for that. A consumer that cannot leaves those to the others.
    on_blocked: Callable[[Message], None] | None = None
