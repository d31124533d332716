"""``OpenEnding``: the one way in which a task ends, whatever its outcome and whichever process sees it.

Celery reports an outcome by a row of separate writes: the next step, the result, the chord's count. Here
they are collected, and then written together with the message's removal, if the claim still stands.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from kombu.utils.encoding import safe_repr

from celery_workhorse.contracts.errors import RedactedTaskError
from celery_workhorse.db import claims, endings
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Cause, Collector, Ending
from celery_workhorse.db.errors import ConnectionLost
from celery_workhorse.db.outages import retry_through_outage

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Claim(NamedTuple):
    """What the process that ends a task must know of its claim and its history row."""

    message_id: int
    holder: str
    worker: str
    history: bool
    arguments: bytes | None


class OpenEnding:
    def __init__(self, database: Database, claim: Claim, task: Any, fields: Mapping[str, Any]) -> None:
        """``task`` is None if this app lacks it. ``fields`` are those of Celery's request."""
        self.database = database
        self.claim = claim
        self.task = task
        self.task_id = fields.get("id")
        retries = fields.get("retries")
        self.ending = Ending(
            claim.message_id,
            "",
            history=claim.history,
            attempt=retries + 1 if type(retries) is int and 0 <= retries < 10**9 else 1,
            parent_id=fields.get("parent_id"),
            root_id=fields.get("root_id"),
            arguments=claim.arguments,
        )
        # The claim is gone, so nothing may be written.
        self.is_stale = False
        # The database is out of reach for good, so the message must be left to another delivery.
        self.is_abandoned = False
        self.is_written = False
        # True while Celery's mark_as_* methods are not reporting this task's outcome: its function runs.
        self.ignores_reports = False
        # Whether the task's chord has been told of it.
        self.has_returned_part = False

    @property
    def is_over(self) -> bool:
        return self.is_stale or self.is_abandoned or self.is_written

    def collecting(self) -> contextlib.AbstractContextManager[None]:
        return endings.collecting(Collector(self.database, self.ending.writes))

    def wait_for(self, action: Callable[[], T]) -> T:
        return retry_through_outage(action, self.database.outage_seconds)

    def check_claim(self) -> bool:
        """Before an effect that the ending's transaction cannot take back: another backend, or an errback."""
        claim = self.claim
        try:
            self.is_stale = not self.wait_for(
                lambda: claims.is_held(self.database, claim.holder, claim.message_id)
            )
        except ConnectionLost as error:
            self.abandon(error)
        return not self.is_over

    def abandon(self, error: Exception) -> None:
        logger.error(
            "Cannot write the ending of task %s, so its message is handed back: %s", self.task_id, error
        )
        self.is_abandoned = True

    def decide(self, outcome: str, error: BaseException | None = None) -> None:
        self.ending.outcome, self.ending.cause = outcome, None
        if error is not None:
            self.ending.error_type = (
                error.error_type if isinstance(error, RedactedTaskError) else type(error).__name__
            )

    def fail(self, outcome: str, reason: str, error: BaseException, traceback: str | None) -> None:
        """``reason`` is that of the dead letter, unless the task wants none or expects the error."""
        self.decide(outcome, error)
        is_expected = self.task is not None and reason == "failed" and isinstance(error, _throws(self.task))
        if getattr(self.task, "dead_letter", True) and not is_expected:
            self.ending.cause = Cause(reason, _described(error), traceback)

    def forget_follow_ups(self) -> None:
        """The task has failed after all, so drop what was collected for its success."""

    def on_reported(self) -> None:
        """Celery has reported the outcome, and its hooks come next."""

    def commit(self) -> None:
        """Write the ending now. An error of the server's is raised; an outage is waited out."""
        tries = 0

        def finish() -> list[tuple[int, str, str | None]]:
            nonlocal tries
            tries += 1
            wake = self.database.options.notify
            refused = endings.finish(
                self.database, self.claim.holder, self.claim.worker, [self.ending.encode()], wake=wake
            )
            if refused and refused[0][1] == "busy":
                raise ConnectionLost(f"The message of task {self.task_id} is locked by another transaction.")
            return refused

        own_writes = self.ending.writes
        try:
            while refused := self.wait_for(finish):
                verdicts = {chord: verdict for _, verdict, chord in refused}
                if "lost" in verdicts.values():
                    # After a lost reply, it is most likely this very ending that has removed the message.
                    self.is_stale = tries == 1
                    break
                tries = 0
                if "changed" in verdicts.values():
                    self.ending.writes = own_writes
                    continue
                self.ending.writes = writes = self.ending.writes.copy()
                with self.collecting():
                    for chord, verdict in verdicts.items():
                        writes.joins[str(chord)](verdict == "too_large")
        except BaseException:
            self.ending.writes = own_writes
            raise
        self.is_written = not self.is_stale


def _described(error: BaseException) -> str:
    """Operators group dead letters by the type that this begins with, which a custom repr may leave out."""
    name, text = type(error).__name__, safe_repr(error)
    return text if text.startswith(f"{name}(") else f"{name}({text})"


def _throws(task: Any) -> tuple[type, ...]:
    throws = task.throws or ()
    return tuple(throws) if isinstance(throws, list | tuple) else (throws,)


current_ending: ContextVar[OpenEnding | None] = endings.current_ending
