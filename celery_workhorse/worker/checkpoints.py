"""Saves the checkpoints of one attempt, and finds out when its task is to stop."""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

from celery_workhorse.contracts.binding import Payload
from celery_workhorse.db import caller_transaction, checkpoints, claims, finish_records, outages, publishing
from celery_workhorse.db.caller_transaction import CallerTransaction
from celery_workhorse.db.checkpoints import Checkpoint, StoredCall, Written
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost, StaleSelection, StatementError
from celery_workhorse.task import checkpoint_calls
from celery_workhorse.task.checkpoints import Stopping, TaskInterrupted
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.task.sending import STALE_TRIES
from celery_workhorse.worker.ending import OpenEnding

T = TypeVar("T")

# A cancel is to be seen within a second.
LOOK_SECONDS = 0.5

# Looks that fail slowly, as at a silent server, take no more than this part of the task's time.
_LOOK_SHARE = 0.1


class Checkpoints:
    """Made when the task first calls ``checkpoint`` or reads ``stopping``."""

    def __init__(self, attempt: OpenEnding) -> None:
        self._attempt = attempt
        self._look_at = 0.0
        # The last one that was sent to the database.
        self.last: Checkpoint | None = None
        # What the message holds, where that is certain. A caller's transaction may yet roll back.
        self._stored: StoredCall | None = None
        # The caller's transaction that the last checkpoint has joined, and its id.
        self.transaction: tuple[CallerTransaction, str] | None = None
        self.has_interrupted = False

    def stopping(self) -> Stopping | None:
        if time.monotonic() >= self._look_at:
            self._look()
        return self.known_reason()

    def known_reason(self) -> Stopping | None:
        attempt = self._attempt
        if attempt.is_cancelled:
            return "cancelled"
        # With its claim gone, the task is to leave the rest to another worker, just as at a shutdown.
        return "shutdown" if attempt.is_stale or outages.is_stopping() else None

    def _look(self) -> None:
        """The task needs no database to go on, so this waits out no outage."""
        attempt, began = self._attempt, time.monotonic()
        token = outages.task_clock.set(None)
        try:
            if not attempt.is_over:
                attempt.note_claim(claims.look(attempt.database, attempt.claim))
            self._look_at = time.monotonic() + LOOK_SECONDS
        except (ConnectionLost, StatementError):
            self._look_at = began + max(LOOK_SECONDS, (time.monotonic() - began) / _LOOK_SHARE)
        finally:
            outages.task_clock.reset(token)

    def save(self, arguments: Payload) -> None:
        attempt = self._attempt
        transaction = caller_transaction.current_transaction(attempt.database)
        if self.transaction and self.transaction[0] != transaction and self._is_still_open():
            raise ConfigurationError(
                f"The last checkpoint of {attempt.task.name} is in a transaction that is still open, and "
                "this one would wait for it for ever. Commit that first."
            )
        try:
            written = self._replace(transaction, arguments)
        except Exception:
            # Under REPEATABLE READ, a claim that was taken back shows as a serialization failure.
            if transaction is None or attempt.check_claim() or not attempt.is_stale:
                raise
            written = None
        if written is None or written.verdict == "lost":
            raise attempt.lease_lost()
        attempt.is_cancelled |= written.verdict == "cancelled"
        if reason := self.known_reason():
            self.has_interrupted = True
            raise TaskInterrupted(reason)

    def _replace(self, transaction: CallerTransaction | None, arguments: Payload) -> Written | None:
        attempt = self._attempt
        task, database = attempt.task, attempt.database
        stored = self._stored or (
            checkpoints.read(transaction, attempt.claim) if transaction else self._read()
        )
        if stored is None:
            return None
        tries = STALE_TRIES
        while True:
            new = checkpoint_calls.with_arguments(task, database, stored, arguments)
            # First, because a soft time limit can strike during the write.
            self._stored, self.last = None, new
            try:
                return self._write(transaction, new)
            except StaleSelection:
                if not (tries := tries - 1):
                    raise
            ContractRegistry.of(task.app).refresh(database, task.name)

    def _write(self, transaction: CallerTransaction | None, new: Checkpoint) -> Written:
        database, claim = self._attempt.database, self._attempt.claim
        history = self._attempt.ending.history_at_start(database.encoding)
        if transaction is None:
            written = self._waiting(functools.partial(checkpoints.write, database, claim, new, history))
            self._stored, self.transaction = new.call, None
            return written
        try:
            written = checkpoints.write(transaction, claim, new, history)
        except StaleSelection:
            # Under REPEATABLE READ it may be the transaction's snapshot that is outdated.
            assert new.selection is not None
            self._waiting(
                functools.partial(publishing.check_selection, database, new.call.task, new.selection)
            )
            written = checkpoints.write(transaction, claim, new._replace(selection=None), history)
        self.transaction = transaction, written.transaction_id
        return written

    def put_in_request(self) -> None:
        if self.last and (stored := self._stored or self._read()):
            checkpoint_calls.put_in_request(self._attempt.task, stored)

    def _read(self) -> StoredCall | None:
        """What has been committed."""
        database, claim = self._attempt.database, self._attempt.claim
        if self.transaction and not self._is_still_open():
            # If the task's connection broke, the server may still be carrying out its commit.
            self._waiting(lambda: finish_records.wait_for_writer(database, claim.message_id))
        return self._waiting(lambda: checkpoints.read(database, claim))

    def _is_still_open(self) -> bool:
        assert self.transaction is not None
        return self._attempt.is_open(*self.transaction)

    def _waiting(self, action: Callable[[], T]) -> T:
        return outages.retry_through_outage(action, self._attempt.database.outage_seconds)
