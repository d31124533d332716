"""Puts calls through a worker's own steps, short of running their tasks, and gathers what would fail."""

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts import call_shapes, compatibility, resolved_contract, scaffold
from celery_workhorse.contracts.call_shapes import SHAPE
from celery_workhorse.contracts.errors import ContractUnavailableError, VersionName, WorkhorseError
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.partial_calls import PartialContract, PendingValue, ValueNeeded
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.gate.task_function import TaskFunction
from celery_workhorse.operations.message_calls import Embedded
from celery_workhorse.operations.text import counted
from celery_workhorse.operations.verdict import Problem, Verdict
from celery_workhorse.operations.versions.contracts import declared_by
from celery_workhorse.task import previous_names
from celery_workhorse.task.call_shapes import header, lack_of
from celery_workhorse.upstream import errbacks

_EXAMPLES = 5

# Reasons can quote a size or a keyword. Past this many for one version, they are counted together.
_REASONS = 10

_PENDING = PendingValue()

GIVE_KEYS = "Run the check with the keys that the new workers will have."


class Failure(NamedTuple):
    task: str
    version: VersionName | None
    # The type of the error that a worker would raise.
    error: str
    # None if the code lacks the task or the version.
    reason: str | None


class Untried(NamedTuple):
    """Calls that could not be put through all of a worker's steps."""

    task: str
    version: VersionName | None
    # Begins with a noun, and has {} for the task.
    what: str
    # Why they are not safe even if the task is unchanged.
    obstacle: str | None = None

    def described(self, count: int) -> str:
        noun, rest = self.what.split(" of ", 1)
        return f"{counted(count, noun)} of {rest.replace('{}', self.task, 1)}"


@dataclasses.dataclass
class _Affected:
    holders: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    ids: list[str] = dataclasses.field(default_factory=list)


class Trial:
    """``policies`` are the stored or locked contracts. ``ignored`` has patterns for other apps' tasks."""

    def __init__(self, app: Any, policies: Mapping[str, Policy], ignored: Sequence[str]) -> None:
        self.app = app
        self.contracts = {
            task: contract.under(policies.get(task), contract.limits)
            for task, contract in declared_by(app).items()
        }
        self.tasks = {**previous_names.renamed_tasks(app), **app.tasks}
        self.tried = 0
        self.problems: list[Problem] = []
        self.not_tried: list[str] = []
        self.ignores = functools.lru_cache(maxsize=1024)(
            lambda task: any(fnmatch.fnmatchcase(task, pattern) for pattern in ignored)
        )
        self._policies = policies
        self._partial = {task: PartialContract(contract) for task, contract in self.contracts.items()}
        self.function = functools.cache(lambda name: TaskFunction(self.tasks[name]))
        self._failed: dict[tuple[str, VersionName | None], dict[str | None, _Affected]] = {}
        # Those that need a proof, and those of which only a part is left open.
        self.untried: collections.Counter[Untried] = collections.Counter()
        self._remarks: collections.Counter[Untried] = collections.Counter()

    def failure_of_embedded(self, embedded: Embedded) -> Failure | None:
        call, task = embedded.call, self.tasks.get(embedded.call.contract_headers.task)
        if embedded.is_errback and embedded.supplied is None:
            if task and errbacks.is_called_directly(task, call.args, call.kwargs):
                return self.failure(call._replace(args=[None, None, None, *call.args]), supplied=3)
            return self.failure(call._replace(args=[_PENDING, *call.args]), is_partial=True)
        if task is None:
            return self.failure(call)
        name, version = call.contract_headers.task, call.contract_headers.version
        if embedded.supplied is None:
            if self.ignores(name):
                return None
            contract = self.contracts.get(task.name)
            if version is not None and not self._has_version(contract, call):
                return Failure(name, version, ContractUnavailableError.__name__, None)
            what = "step of {}, whose canvas has yet to supply arguments"
            self.untried[Untried(name, version, what)] += 1
            return None
        call = call._replace(args=[*[_PENDING] * embedded.supplied, *call.args])
        shape = embedded.stamp and header({}, name, version, call.args, call.kwargs, embedded.stamp)
        tried = self.tried
        failure = self.failure(call, is_partial=bool(embedded.supplied), shape=(shape or {}).get(SHAPE))
        if failure is None and embedded.supplied and task.name in self.contracts and self.tried > tried:
            self.remark("step of {}, in the argument that an earlier task has yet to return", task.name)
        return failure

    def _has_version(self, contract: TaskContract | None, call: Call) -> bool:
        if contract is None:
            return self._is_only_version(call.contract_headers)
        try:
            contract.version_to_run(call, contract.as_sent(call.contract_headers))
        except ContractUnavailableError:
            return False
        return True

    def failure(
        self, call: Call, *, supplied: int = 0, is_partial: bool = False, shape: object = None
    ) -> Failure | None:
        """``supplied`` is for an errback. A call that ``is_partial`` may hold a ``PendingValue``.

        ``shape`` is the header by which a worker sees that the call was meant for another function.
        """
        headers = call.contract_headers
        if self.ignores(headers.task):
            return None
        task = self.tasks.get(headers.task)
        if task is None:
            return Failure(headers.task, headers.version, "NotRegistered", None)
        function, failure = self.function(task.name), None
        try:
            failure = self._failure(task, call, supplied, is_partial)
        except ValueNeeded:
            what = "step of {}, in a migration that needs an earlier task's result"
            self.untried[Untried(headers.task, headers.version, what)] += 1
            return None
        if call.encrypted and failure is None:
            # The caller knows which key is missing.
            return None
        sent = call_shapes.read(shape, headers.version)
        lack = None if failure or sent is None else lack_of(task, sent, headers.version, lambda: call)
        if lack and lack.kind == call_shapes.MODEL:
            # The models have been tried above, without the values that do not exist yet.
            lack = None
        waits = (
            lack and f"A worker would set it aside, since it needs the {lack.kind} {lack.name or task.name}."
        )
        if function.doubt and failure is None:
            what = f"call of {{}}, because {function.doubt}"
            self.untried[Untried(headers.task, headers.version, what, obstacle=waits or None)] += 1
            return None
        self.tried += 1
        return Failure(headers.task, headers.version, "TypeError", waits) if waits else failure

    def _failure(self, task: Any, call: Call, supplied: int, is_partial: bool) -> Failure | None:
        headers = call.contract_headers
        contract = (self._partial if is_partial else self.contracts).get(task.name)
        args, kwargs = call.args, call.kwargs
        try:
            if contract is None and headers.version is not None and not self._is_only_version(headers):
                raise ContractUnavailableError(headers.task, headers.version)
            if call.encrypted:
                # Without its values, only its version can be tried.
                if contract is not None:
                    contract.version_to_run(call, contract.as_sent(headers))
                return None
            if contract is not None:
                args, kwargs = contract.arguments_for(contract.accept(call, supplied))
        except WorkhorseError as error:
            reason = None if isinstance(error, ContractUnavailableError) else str(error)
            return Failure(headers.task, headers.version, type(error).__name__, reason)
        if problem := self.function(task.name).problem(args, kwargs):
            if contract is not None and contract.sensitive:
                problem = re.sub(
                    "'(.*)'", lambda key: key[0] if contract.can_name(key[1]) else "(hidden)", problem
                )
            reason = f"The function of {task.name} does not take the arguments: {problem}."
            return Failure(headers.task, headers.version, "TypeError", reason)
        return None

    def _is_only_version(self, headers: ContractHeaders) -> bool:
        """A task without a contract migrates nothing, which is right only if it never had two shapes."""
        policy = self._policies.get(headers.task)
        return policy is not None and list(policy.documents) == [headers.version]

    def remark(self, what: str, task: str) -> None:
        """For something that the verdict does not cover, and that needs no proof."""
        self._remarks[Untried(task, None, what)] += 1

    def note(self, failure: Failure, holder: str, task_id: str | None = None) -> None:
        reasons = self._failed.setdefault((failure.task, failure.version), {})
        reason = failure.reason
        if reason is not None and reason not in reasons and len(reasons) >= _REASONS:
            reason = f"They are calls of {failure.task}, and have other reasons than those above."
        affected = reasons.setdefault(reason, _Affected())
        affected.holders[holder] += 1
        if task_id and len(affected.ids) < _EXAMPLES and task_id not in affected.ids:
            affected.ids.append(task_id)

    def verdict(self) -> Verdict:
        fits = [
            fit
            for task, contract in self.contracts.items()
            if not self.ignores(task)
            for fit in compatibility.check_unchanged_steps(contract)
        ]
        problems = [*self.problems, *self._unfinished_steps(), *self._failures()]
        not_tried = list(self.not_tried)
        for untried, count in sorted((self.untried + self._remarks).items(), key=str):
            not_tried.append(f"{untried.described(count)}.")
        for fit in fits:
            if fit.verdict == "refuted" and self.contracts[fit.task].enforce:
                problems.append(Problem("refuted", fit.task, fit.to_version, _refutation(fit)))
            elif fit.verdict == "refuted":
                not_tried.append(f"{_refutation(fit)} This passes while the contract is not enforced.")
            elif fit.verdict == "undecided":
                not_tried.append(
                    f"Whether every payload of version {fit.from_version} of {fit.task} fits version "
                    f"{fit.to_version}, as migrate=unchanged claims, is undecided. {fit.reason}"
                )
        return Verdict(problems, self.tried, not_tried, fits)

    def _unfinished_steps(self) -> Iterator[Problem]:
        for task, contract in self.contracts.items():
            for name, version in () if self.ignores(task) else contract.versions.items():
                for option in ("migrate", "downgrade"):
                    if scaffold.is_unfinished(getattr(version, option)):
                        reason = (
                            f"The {option} of version {name} of {task} still raises NotImplementedError, as "
                            "`contracts scaffold` printed it. Complete it."
                        )
                        yield Problem("fails", task, name, reason)

    def _failures(self) -> Iterator[Problem]:
        for (task, version), reasons in sorted(self._failed.items(), key=lambda item: str(item[0])):
            for reason, affected in reasons.items():
                holders = ", ".join(counted(count, holder) for holder, count in affected.holders.items())
                if reason is None:
                    missing = f"version {version} of {task}" if task in self.tasks else f"task {task}"
                    cure, steps = self._cure(task, version)
                    text = f"This code has no {missing}. It is carried by {holders}. {cure}"
                    yield Problem("dropped", task, version, text, affected.ids, steps)
                else:
                    yield Problem("fails", task, version, f"{holders} would fail: {reason}", affected.ids)

    def _cure(self, task: str, version: VersionName | None) -> tuple[str, list[NextStep]]:
        contract = self.contracts.get(task)
        if contract and contract.is_newer(ContractHeaders(task, version)):
            rollback = NextStep("rollback", task=task, version=str(contract.last))
            return "Roll them back with the newer code.", [rollback]
        keep = "Keep it until they have run, or cancel and discard them."
        if task in self.tasks:
            return keep, []
        return f"{keep} {previous_names.advice(self.app, task)}", [NextStep("ignore", task=task)]


def _refutation(fit: compatibility.Fit) -> str:
    payload = json.dumps(fit.payload)
    shown = (
        "" if fit.payload is None else f", such as {payload if len(payload) < 500 else payload[:500] + '…'}"
    )
    return (
        f"Version {fit.to_version} of {fit.task} has migrate=unchanged, but not every payload of version "
        f"{fit.from_version} fits it{shown}. {fit.reason} Give it a migrate function."
    )


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """A contract that is not enforced would log one for each call that it lets through."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    resolved_contract.logger.addFilter(is_error)
    try:
        yield
    finally:
        resolved_contract.logger.removeFilter(is_error)
