"""The gate before a deploy: would this code break a stored contract, or a task that is waiting?"""

import dataclasses
import fnmatch
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from celery_workhorse.admin import message_calls
from celery_workhorse.admin.context import Admin
from celery_workhorse.admin.contracts import declared_by
from celery_workhorse.admin.dead_letters import Progress, version_of
from celery_workhorse.admin.text import command, counted
from celery_workhorse.contracts import stored_contract
from celery_workhorse.contracts.errors import VersionName, WorkhorseError
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.message import UndecodableError, accepted_by
from celery_workhorse.store import contracts
from celery_workhorse.store.admin import version_references

# Given a label and a total, shows the progress of the block.
Meter = Callable[[str, int], AbstractContextManager[Progress]]

_EXAMPLES = 5

# Whether it is a drop, the task, the version, and where it is carried or why it fails.
_Key = tuple[bool, str, VersionName | None, str]


class Problem(NamedTuple):
    # edited, dropped, fails or unlocked.
    kind: str
    task: str
    version: VersionName | None
    reason: str
    # Some of the tasks that are affected, where those were read.
    ids: Sequence[str] = ()


class Verdict(NamedTuple):
    problems: list[Problem]
    # Calls that were validated and migrated.
    tried: int = 0


def edits(stored: Policy, declared: Policy, where: str) -> Iterator[Problem]:
    for name, document in declared.documents.items():
        before = stored.documents.get(name)
        # A version that is not enforced is a draft, and may change.
        if (
            before
            and before["enforce"]
            and (changed := stored_contract.changes(before, document, declared.sensitive))
        ):
            reason = (
                f"Version {name} of {declared.task} differs from {where} in: {', '.join(changed)}. "
                "Put it back, and add a new version."
            )
            yield Problem("edited", declared.task, name, reason)


def check(admin: Admin, ignored: Sequence[str], meter: Meter) -> Verdict:
    """Writes nothing. ``ignored`` has patterns for the tasks of other apps that share the database."""
    declared = declared_by(admin.app)
    policies = {policy.task: policy for policy in contracts.read_all(admin.database)}
    trial = _DryRun(admin, {}, ignored)
    problems: list[Problem] = []
    for task, contract in declared.items():
        policy = policies.get(task)
        trial.contracts[task] = contract.under(policy, contract.limits)
        if policy and not trial.ignores(task):
            problems += [*edits(policy, contract.as_policy(), "the stored one"), *_lost_pin(policy, contract)]
    migrating = set()
    for row in version_references.tally(admin.database, dead=True):
        headers = ContractHeaders(row.task, version_of(row.version))
        if trial.ignores(row.task):
            continue
        if not trial.can_run(headers):
            trial.note((True, row.task, headers.version, "queued task"), row.queued + row.scheduled)
            trial.note((True, row.task, headers.version, "dead letter"), row.dead)
        elif row.queue is not None and row.task in declared and _is_open(declared, policies, headers):
            migrating.add((row.task, row.version))
    live = version_references.find(admin.database, "message", list(migrating))
    dead = version_references.find(admin.database, "dead_letter")
    with meter("Trying", len(live) + len(dead)) as progress:
        for message in message_calls.rows(admin, "message", live, progress):
            trial.examine(message, own=(message.task, message.version) in migrating, live=True)
        for message in message_calls.rows(admin, "dead_letter", dead, progress):
            trial.examine(message, own=False, live=False)
    return Verdict([*problems, *trial.problems()], trial.tried)


def _is_open(
    declared: dict[str, TaskContract], policies: dict[str, Policy], headers: ContractHeaders
) -> bool:
    """False for a call that takes no step, and that was held to this same schema when it was sent."""
    if (
        headers.version is None
        or headers.version != declared[headers.task].last
        or headers.task not in policies
    ):
        return True
    return not policies[headers.task].documents.get(headers.version, {}).get("enforce")


def _lost_pin(policy: Policy, contract: TaskContract) -> Iterator[Problem]:
    if policy.pinned is not None and contract.under(policy, contract.limits).selected not in contract.specs:
        reason = (
            f"This code drops version {policy.pinned} of {policy.task}, which is pinned, so it could send no "
            f"such task. Keep the version, or run {command('contracts', 'unpin', policy.task)}."
        )
        yield Problem("dropped", policy.task, policy.pinned, reason)


@dataclasses.dataclass
class _DryRun:
    admin: Admin
    contracts: dict[str, TaskContract]
    ignored: Sequence[str]
    tried: int = 0
    found: dict[_Key, tuple[int, list[str]]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._accept = accepted_by(self.admin.app)

    def ignores(self, task: str) -> bool:
        return any(fnmatch.fnmatchcase(task, pattern) for pattern in self.ignored)

    def can_run(self, headers: ContractHeaders) -> bool:
        contract = self.contracts.get(headers.task)
        if contract is None:
            return headers.version is None and headers.task in self.admin.app.tasks
        if headers.version is None or headers.version in contract.specs:
            return True
        return contract.contract.on_newer == "run" and bool(contract.is_newer(headers))

    def note(self, key: _Key, count: int = 1, task_id: str | None = None) -> None:
        if count:
            total, ids = self.found.get(key, (0, []))
            self.found[key] = total + count, [*ids, task_id] if task_id and len(ids) < _EXAMPLES else ids

    def examine(self, row: version_references.StoredMessage, *, own: bool, live: bool) -> None:
        try:
            message = message_calls.decode_message(row, self._accept)
            inside = message_calls.embedded(message)
        except UndecodableError as error:
            if own:
                self.note((False, row.task, version_of(row.version), str(error)), 1, row.task_id)
            return
        if own:
            self._try(message.call, row.task_id)
        dropped = set()
        for call, supplied in inside:
            headers = call.contract_headers
            if self.ignores(headers.task):
                continue
            if not self.can_run(headers):
                dropped.add((headers.task, headers.version))
            elif live and supplied == 0 and headers.task in self.contracts:
                # Any other has no whole payload until its parent has returned.
                self._try(call, row.task_id)
        for task, version in dropped:
            self.note((True, task, version, "embedded signature"), 1, row.task_id)

    def _try(self, call: Call, task_id: str | None) -> None:
        self.tried += 1
        try:
            self.contracts[call.contract_headers.task].accept(call)
        except WorkhorseError as error:
            self.note(
                (False, call.contract_headers.task, call.contract_headers.version, str(error)), 1, task_id
            )

    def problems(self) -> Iterator[Problem]:
        drops: dict[tuple[str, VersionName | None], tuple[list[str], list[str]]] = {}
        for (is_drop, task, version, text), (count, ids) in sorted(self.found.items(), key=str):
            if is_drop:
                holders, examples = drops.setdefault((task, version), ([], []))
                holders.append(counted(count, text))
                examples += ids
            else:
                yield Problem(
                    "fails", task, version, f"{counted(count, 'queued call')} would fail: {text}", ids
                )
        for (task, version), (holders, ids) in drops.items():
            missing = f"task {task}" if task not in self.admin.app.tasks else f"version {version} of {task}"
            cure = self._cure(task, version)
            reason = f"This code has no {missing}. It is carried by {', '.join(holders)}. {cure}"
            yield Problem("dropped", task, version, reason, ids)

    def _cure(self, task: str, version: VersionName | None) -> str:
        contract = self.contracts.get(task)
        if contract and contract.is_newer(ContractHeaders(task, version)):
            return (
                f"With the newer code, run {command('contracts', 'downgrade', task, '--to', contract.last)}. "
                "It leaves dead letters: redrive those first, or discard them."
            )
        other = "" if task in self.admin.app.tasks else " If it is another app's task, name it with --ignore."
        return f"Keep it until they have run, or cancel and discard them.{other}"
