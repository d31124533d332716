"""For a rollback: replaces the queued messages of a task's newer versions."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.admin import contracts, version_usage
from celery_workhorse.admin.context import Admin
from celery_workhorse.admin.dead_letters import Progress, version_of
from celery_workhorse.admin.errors import NotFound, Refused
from celery_workhorse.admin.gate import Meter
from celery_workhorse.admin.message_downgrade import MessageDowngrader
from celery_workhorse.admin.redrive import NAMED, SkippedMessage
from celery_workhorse.admin.text import command
from celery_workhorse.contracts.errors import VersionName, WorkhorseError
from celery_workhorse.message import UndecodableError
from celery_workhorse.store import audit
from celery_workhorse.store.admin import statements, version_references
from celery_workhorse.store.admin.version_references import StoredMessage

# An old worker claims a newer message for a moment each time that it defers it. These outlast that.
_PAUSES_SECONDS = (0.1, 0.3, 0.6)

_CLAIMED = "A worker has claimed it. Run this again when that worker has finished it or stopped."


class Report(NamedTuple):
    downgraded: int
    left: int
    reasons: list[SkippedMessage]
    # Dead letters in a newer version. They keep the payload that they failed with.
    dead: int


def downgrade(admin: Admin, task: str, version: str, *, dry_run: bool, meter: Meter) -> Report:
    """Each batch is one transaction, so an interrupted run can be repeated."""
    policy = version_usage.policy_of(admin, task)
    target = contracts.stored_version(policy, version)
    contract = contracts.declared_by(admin.app).get(task)
    if contract is None or target not in contract.specs:
        raise NotFound(
            f"This code has no version {target} of {task}. Run this with the newer release's code."
        )
    rewriter = MessageDowngrader(admin.app, contract.under(policy, contract.limits), target)
    if not dry_run and (policy.pinned is None or rewriter.is_newer(task, policy.pinned)):
        raise Refused(
            "Producers could go on writing newer versions. "
            f"Run {command('contracts', 'pin', task, target)} first."
        )
    newer = [
        row
        for row in version_references.tally(admin.database, dead=True)
        if rewriter.is_newer(row.task, version_of(row.version))
    ]
    found = version_references.find(admin.database, "message", list({(task, row.version) for row in newer}))
    run = _Run(admin, rewriter, task, target, dry_run)
    with meter("Checking" if dry_run else "Downgrading", len(found)) as progress:
        claimed = run.over(found, progress)
    for pause in _PAUSES_SECONDS:
        if claimed:
            time.sleep(pause)
            claimed = run.over([(row.row_id, len(row.body)) for row in claimed], int)
    for row in claimed:
        run.leave(row, _CLAIMED)
    return Report(run.downgraded, run.left, run.reasons, sum(row.dead for row in newer))


class _Run:
    def __init__(
        self, admin: Admin, rewriter: MessageDowngrader, task: str, target: VersionName, dry_run: bool
    ) -> None:
        self._admin = admin
        self._rewriter = rewriter
        self._task = task
        self._target = target
        self._dry_run = dry_run
        self.downgraded = 0
        self.left = 0
        self.reasons: list[SkippedMessage] = []

    def over(self, found: Sequence[tuple[int, int]], progress: Progress) -> list[StoredMessage]:
        """Returns those to try again. The steps run outside any transaction: they are users' code."""
        claimed = []
        for batch in version_references.batches(found):
            rows = version_references.fetch(self._admin.database, "message", batch)
            changes = [(row, new) for row in rows if (new := self._rewrite(row))]
            held = self._replace(changes) if changes and not self._dry_run else []
            self.downgraded += len(changes) - len(held)
            claimed += held
            progress(len(batch))
        return claimed

    def leave(self, row: StoredMessage, reason: str) -> None:
        self.left += 1
        if len(self.reasons) < NAMED:
            self.reasons.append(SkippedMessage(str(row.task_id), reason))

    def _rewrite(self, row: StoredMessage) -> StoredMessage | None:
        try:
            return self._rewriter.rewrite(row)
        except WorkhorseError as error:
            self.leave(row, str(error))
        except UndecodableError as error:
            # Another task's message that this app cannot read is no concern of this rollback.
            if row.task in self._admin.app.tasks:
                self.leave(row, str(error))
        return None

    def _replace(self, changes: list[tuple[StoredMessage, StoredMessage]]) -> list[StoredMessage]:
        with statements.transaction(self._admin.database) as connection:
            replaced = version_references.replace(connection, changes)
            if ids := [row.task_id for row, _ in changes if row.row_id in replaced]:
                audit.record(
                    connection, self._admin.actor, "downgrade", self._task, version=self._target, ids=ids
                )
        return [row for row, _ in changes if row.row_id not in replaced]
