"""Rolling a task back: replaces its stored calls of newer versions with those of an older one."""

import time
from typing import NamedTuple

from celery_workhorse.beat import stored_calls, stored_rows
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db import audit
from celery_workhorse.message import UndecodableError
from celery_workhorse.operations import statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters.dead_letters import version_of
from celery_workhorse.operations.dead_letters.redrive import NAMED
from celery_workhorse.operations.errors import NextStep, NotFound, Refused, SkippedMessage
from celery_workhorse.operations.stored_rows import StoredMessage
from celery_workhorse.operations.verdict import Meter
from celery_workhorse.operations.versions import contracts, version_references, version_usage
from celery_workhorse.operations.versions.message_downgrade import MessageDowngrader
from celery_workhorse.operations.versions.version_references import Table
from celery_workhorse.task.registry import EMBEDDED_SECONDS

# A claim that ends soon, or that a worker hands back, is waited out.
_PAUSES_SECONDS = (0.1, 0.3, 0.6)

_HELD = {
    "message": "A worker has claimed it. Run this again when that worker has finished it or stopped.",
    "dead_letter": "Another command is changing it. Run this again.",
}


class Report(NamedTuple):
    downgraded: int
    left: int
    reasons: list[SkippedMessage]
    # Dead letters in a newer version, which ``downgrade`` only counts.
    dead: int
    downgraded_schedules: int = 0


class Rollback(NamedTuple):
    downgraded: int
    downgraded_dead_letters: int
    left: int
    reasons: list[SkippedMessage]
    downgraded_schedules: int = 0


def downgrade(admin: Admin, task: str, version: str, *, dry_run: bool, meter: Meter) -> Report:
    """Only the live messages and the stored schedules, of a task that is pinned already."""
    run = _Run(admin, task, version, dry_run, meter)
    if not (dry_run or run.is_pinned):
        raise Refused(
            "Producers could go on writing newer versions.",
            next_steps=[NextStep("pin", task=task, version=str(run.target))],
        )
    schedules, downgraded = run.over_schedules(), run.over("message")
    return Report(downgraded, *run.left(), sum(row.dead for row in run.newer()), schedules)


def rollback(
    admin: Admin, task: str, version: str, *, dry_run: bool, meter: Meter, revision: int | None = None
) -> Rollback:
    """Each batch is one transaction, so an interrupted run can be repeated."""
    run = _Run(admin, task, version, dry_run, meter)
    pins = not (dry_run or run.is_pinned)
    if pins:
        contracts.pin(admin, task, version, revision)
    noticed_at = time.monotonic() + EMBEDDED_SECONDS
    # Schedules first, so that what they send meanwhile is among the messages.
    schedules, downgraded = run.over_schedules(), run.over("message")
    if pins and (run.has_met_signatures or schedules):
        # Producers notice the pin at once for a call itself, and only by now for later steps and schedules.
        time.sleep(max(0, noticed_at - time.monotonic()))
        schedules += run.over_schedules()
        downgraded += run.over("message")
    return Rollback(downgraded, run.over("dead_letter"), *run.left(), schedules)


class _Run:
    def __init__(self, admin: Admin, task: str, version: str, dry_run: bool, meter: Meter) -> None:
        policy = version_usage.policy_of(admin, task)
        self.target = contracts.stored_version(policy, version)
        contract = contracts.declared_by(admin.app).get(task)
        if contract is None or self.target not in contract.specs:
            raise NotFound(
                f"This code has no version {self.target} of {task}. Run this with the newer release's code."
            )
        self._rewriter = MessageDowngrader(admin.app, contract.under(policy, contract.limits), self.target)
        self.is_pinned = policy.pinned is not None and not self._rewriter.is_newer(task, policy.pinned)
        self._admin = admin
        self._task = task
        self._dry_run = dry_run
        self._meter = meter
        # Of the latest pass over each table.
        self._left: dict[str, int] = {}
        self._reasons: dict[str, list[SkippedMessage]] = {}

    @property
    def has_met_signatures(self) -> bool:
        return self._rewriter.has_met_signatures

    def newer(self) -> list[version_references.Tally]:
        rows = version_references.tally(self._admin.database, dead=True)
        return [row for row in rows if self._rewriter.is_newer(row.task, version_of(row.version))]

    def left(self) -> tuple[int, list[SkippedMessage]]:
        return sum(self._left.values()), [one for some in self._reasons.values() for one in some][:NAMED]

    def over(self, table: Table) -> int:
        """Returns the number of rows that it downgraded."""
        database = self._admin.database
        self._left[table], self._reasons[table] = 0, []
        newer = self.newer()
        versions = list({(row.task, row.version) for row in newer})
        total = sum(row.dead if table == "dead_letter" else row.queued + row.scheduled for row in newer)
        downgraded = 0
        held: list[int] = []
        with self._meter("Checking" if self._dry_run else "Downgrading", total) as progress:
            for batch in version_references.scan(database, table, versions):
                downgraded += self._downgrade(table, batch, held)
                progress(sum((row.task, row.version) in versions for row in batch))
        for pause in _PAUSES_SECONDS:
            if held:
                time.sleep(pause)
                rows, held = version_references.fetch(database, table, held), []
                downgraded += self._downgrade(table, rows, held)
        for row in version_references.fetch(database, table, held) if held else ():
            self._leave(table, row, _HELD[table])
        return downgraded

    def over_schedules(self) -> int:
        """Returns the number of stored schedules that it downgraded."""
        held: list[stored_rows.StoredCall] = []
        downgraded = self._pass_over_schedules(held)
        for pause in _PAUSES_SECONDS:
            if held:
                time.sleep(pause)
                held.clear()
                downgraded += self._pass_over_schedules(held)
        for stored in held:
            self._note_left(
                "schedule", stored.name, "It is a schedule that is being changed. Run this again."
            )
        return downgraded

    def _pass_over_schedules(self, held: list[stored_rows.StoredCall]) -> int:
        database, downgraded = self._admin.database, 0
        self._left["schedule"], self._reasons["schedule"] = 0, []
        with statements.transaction(database) as connection:
            counts = stored_rows.count_by_version(connection)
        found = {key: stored_calls.read_version_key(key) for key in counts}
        newer = [key for key, one in found.items() if not one[2] and self._rewriter.is_newer(*one[:2])]
        with self._meter(
            "Checking" if self._dry_run else "Downgrading", sum(map(counts.__getitem__, newer))
        ) as progress:
            for batch in stored_rows.scan(database, newer) if newer else ():
                downgraded += self._downgrade_schedules(batch, held)
                progress(len(batch))
        return downgraded

    def _downgrade_schedules(
        self, batch: list[stored_rows.StoredCall], held: list[stored_rows.StoredCall]
    ) -> int:
        changes = []
        for stored in batch:
            try:
                changes.append((stored, *self._rewriter.rewrite_schedule(stored.call)))
            except (WorkhorseError, UndecodableError) as error:
                self._note_left("schedule", stored.name, f"It is a schedule. {error}")
        if self._dry_run or not changes:
            return len(changes)
        with statements.transaction(self._admin.database) as connection:
            left = stored_rows.replace_calls(connection, changes)
            if done := len(changes) - len(left):
                audit.record(
                    connection,
                    self._admin.actor,
                    "downgrade",
                    self._task,
                    version=self.target,
                    schedules=done,
                )
        held += left
        return done

    def _downgrade(self, table: Table, rows: list[StoredMessage], held: list[int]) -> int:
        """Adds those to try again to ``held``. Users' steps run outside any transaction."""
        changes = [(row, new) for row in rows if (new := self._rewrite(table, row))]
        if self._dry_run or not changes:
            return len(changes)
        with statements.transaction(self._admin.database) as connection:
            replaced = version_references.replace(connection, table, changes)
            if ids := [row.task_id for row, _ in changes if row.row_id in replaced]:
                audit.record(
                    connection, self._admin.actor, "downgrade", self._task, version=self.target, ids=ids
                )
        held += [row.row_id for row, _ in changes if row.row_id not in replaced]
        return len(replaced)

    def _rewrite(self, table: Table, row: StoredMessage) -> StoredMessage | None:
        try:
            return self._rewriter.rewrite(row)
        except WorkhorseError as error:
            self._leave(table, row, str(error))
        except UndecodableError as error:
            # Another task's message that this app cannot read is no concern of this rollback.
            if row.task in self._admin.app.tasks:
                self._leave(table, row, str(error))
        return None

    def _leave(self, table: Table, row: StoredMessage, reason: str) -> None:
        kind = "It is a dead letter. " if table == "dead_letter" else ""
        self._note_left(table, str(row.task_id), kind + reason)

    def _note_left(self, table: str, name: str, reason: str) -> None:
        self._left[table] += 1
        if len(self._reasons[table]) < NAMED:
            self._reasons[table].append(SkippedMessage(name, reason))
