"""``OpenEnding``: the one way in which a task ends, whatever its outcome and whichever process sees it.

Celery reports an outcome by a row of separate writes: the next step, the result, the chord's count. Here
they are collected, and then written together with the message's removal, if the claim still stands.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from celery_workhorse.broker import outcomes
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.contracts import tags
from celery_workhorse.db import claims, endings, finish_records, leases, outages
from celery_workhorse.db.caller_transaction import CallerTransaction
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Claim, Collector, Ending, Refusal, Writes
from celery_workhorse.db.errors import ConnectionLost, LeaseLostError, StatementError
from celery_workhorse.task.call_secrets import letter_without_secrets

logger = logging.getLogger(__name__)

T = TypeVar("T")


class OpenEnding:
    def __init__(
        self, database: Database, claim: Claim, task: Any, fields: Mapping[str, Any], failure: Event
    ) -> None:
        """``task`` is None if this app lacks it. ``fields`` are those of Celery's request.

        ``failure`` is what has happened if Celery reports a failure, which looks the same for every cause.
        """
        self.database = database
        self.claim = claim
        self.task = task
        self._fields = fields
        self.task_id = fields.get("id")
        self.tags = tags.of_request(fields)
        self.failure = failure
        retries = fields.get("retries")
        self.ending = Ending(
            claim.message_id,
            history=claim.history,
            attempt=retries + 1 if type(retries) is int and 0 <= retries < 10**9 else 1,
            parent_id=fields.get("parent_id"),
            root_id=fields.get("root_id"),
            group_id=fields.get("group"),
            arguments=claim.arguments,
            release=claim.release,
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
        self.continued = False
        # Whether the task is known to have been cancelled while it ran.
        self.is_cancelled = False
        # Whether its writes send what follows the task, which a cancel forbids.
        self.sends_follow_ups = False

    @property
    def is_over(self) -> bool:
        return self.is_stale or self.is_abandoned or self.is_written

    @property
    def must_drop_follow_ups(self) -> bool:
        return self.is_cancelled and self.sends_follow_ups and not self.is_over

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        token = endings.current_ending.set(self)
        try:
            yield
        finally:
            endings.current_ending.reset(token)

    def collecting(self, *, for_hooks: bool = False) -> contextlib.AbstractContextManager[None]:
        return endings.collecting(Collector(self.database, self.ending.writes, for_hooks=for_hooks))

    def wait_for(self, action: Callable[[], T]) -> T:
        """For the package's own statements, whose time never counts towards the task's limits."""
        clock = outages.task_clock.get()
        with contextlib.nullcontext() if clock is None else clock.stopped():
            return outages.retry_through_outage(action, self.database.outage_seconds)

    def check_claim(self) -> bool:
        """Before an effect that the ending's transaction cannot take back: another backend, or an errback."""
        try:
            self.note_claim(self.wait_for(lambda: claims.look(self.database, self.claim)))
        except ConnectionLost as error:
            self.abandon(error)
        return not self.is_over

    def note_claim(self, state: claims.ClaimState) -> None:
        self.is_stale = state == "lost"
        self.is_cancelled |= state == "cancelled"

    def lease_lost(self) -> LeaseLostError:
        """Notes that the claim is gone, and returns the error that tells the task so."""
        self.is_stale = not self.is_abandoned
        return LeaseLostError(
            f"This worker has lost its claim on {self.task.name}[{self.task_id}], so another one runs it or "
            "has run it. Let this error end the task, and roll back any transaction."
        )

    def is_open(self, transaction: CallerTransaction, transaction_id: str) -> bool:
        """For a transaction of the task's own. A pool may have given its connection to someone else."""
        return not transaction.is_closed and self.wait_for(
            lambda: finish_records.is_in_progress(self.database, transaction_id)
        )

    def abandon(self, error: Exception) -> None:
        logger.error(
            "Cannot write the ending of task %s, so its message is handed back: %s", self.task_id, error
        )
        self.is_abandoned = True

    def decide(self, event: Event, error: BaseException | None = None, traceback: str | None = None) -> None:
        outcomes.decide(self.ending, event, error, traceback, self.task)
        if letter := self.ending.dead_letter:
            self.ending.dead_letter = letter_without_secrets(self.task, self._fields, letter)

    def has_follow_ups(self, request: Any) -> bool:
        return bool(request.chain or request.callbacks or request.chord)

    def drop_follow_ups(self) -> None:
        """Forget what was collected for the task's success."""
        self.sends_follow_ups = False

    def before_failure(self, error: BaseException) -> None:
        """Celery is about to report that the task has failed."""

    def on_reported(self) -> None:
        """Celery has reported the outcome, and its hooks come next."""

    def commit(self, *, waits_for_row: bool = True) -> None:
        """Write the ending now. An error of the server's is raised; an outage is waited out.

        Without ``waits_for_row``, it stays unwritten if another transaction has locked the message. So it
        does if it ``sends_follow_ups`` and turns out to be cancelled.
        """
        database, claim = self.database, self.claim
        unanswered, verdict = 0, ""

        def write_once(writes: Writes) -> list[Refusal]:
            nonlocal unanswered, verdict
            unanswered += 1
            ending = dataclasses.replace(
                self.ending, writes=writes, unless_cancelled=self.sends_follow_ups
            ).encode()
            statement = endings.finish_statement(
                claim.holder, claim.worker, [ending], database.encoding, wake=database.options.notify
            )
            rows = database.run(statement.sql, *statement.params, prepare=True)
            unanswered -= 1
            refused = list(map(Refusal._make, rows))
            if (verdict := refused[0].verdict if refused else "") == "busy":
                if waits_for_row:
                    raise ConnectionLost(
                        f"The message of task {self.task_id} is locked by another transaction."
                    )
                return []
            return refused

        has_claim = endings.write_and_join(
            database, self.ending.writes, lambda writes: self.wait_for(lambda: write_once(writes))
        )
        if verdict == "cancelled":
            self.is_cancelled = True
        elif verdict != "busy":
            # While the lease stands nobody has taken the message, so a try without an answer has ended it.
            self.is_written = has_claim or (
                unanswered > 0 and self.wait_for(lambda: leases.exists(database, claim.holder))
            )
            self.is_stale = not self.is_written

    def commit_or_abandon(self, *, waits_for_row: bool = True) -> None:
        """For where no error can be reported any more: the worker's main process, or a producer."""
        try:
            if not self.is_over:
                self.commit(waits_for_row=waits_for_row)
        except (ConnectionLost, StatementError) as error:
            self.abandon(error)

    def settle(self, message: Message) -> None:
        """Write the ending from the worker's main process, and let go of its message."""
        # A killed task's transaction holds the row until its statement ends. The lease can wait for that
        # without stopping the worker, but it cannot join a chord.
        self.commit_or_abandon(waits_for_row=bool(self.ending.writes.parts))
        if self.is_abandoned:
            message.hand_back(lost=True)
        else:
            message.end(None if self.is_over else self.ending.encode())


def current() -> OpenEnding | None:
    ending = endings.current_ending.get()
    return ending if isinstance(ending, OpenEnding) else None
