"""What a Celery worker tells the transport about itself."""

import dataclasses
import math
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from billiard.exceptions import WorkerLostError

from celery_workhorse.broker.message import Message
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.db.limits import Limit
from celery_workhorse.db.needs import Need


def _dead_letter_poison(message: Message) -> None:
    error = WorkerLostError(f"Its consumer died on {message.row.losses} deliveries.")
    message.end_plainly(Event.PROCESS_DIED, error)


def _ignore(message: Message) -> None:
    """Only a Celery worker has a notion of a revoked task, or claims a blocked one."""


@dataclasses.dataclass
class WorkerProfile:
    """The defaults suit a consumer that is no Celery worker."""

    hostname: str = dataclasses.field(default_factory=socket.gethostname)
    tasks: Mapping[str, Any] | None = None
    # It claims the messages that are blocked on one of these.
    needs_met: frozenset[Need] = frozenset()
    key_ids: Sequence[str] = ()
    release: str | None = None
    # It fails those that have been blocked for this long, on a need that no live worker meets.
    defer_seconds: float = math.inf
    concurrency: int | None = None
    # A task that runs on the loop's own thread would keep the others of its claim from idle workers.
    one_at_a_time: bool = False
    count_unfinished: Callable[[], int] = lambda: 0
    # The limits in its code, and when its process started, by ``time.monotonic``.
    limits: Sequence[Limit] = ()
    started_at: float = 0.0
    # How many tasks it can run at once, if need be by growing its pool.
    count_processes: Callable[[], int] = lambda: 0
    on_poison_message: Callable[[Message], None] = _dead_letter_poison
    on_revoked: Callable[[Message], None] = _ignore
    # Ends a message that was blocked for that.
    on_blocked: Callable[[Message], None] = _ignore

    def free_processes(self, claims: int) -> int:
        # Each count can be too high: the claims by what Celery holds back itself, the other by what has just
        # ended.
        return self.count_processes() - min(claims, self.count_unfinished())
