"""Changing and comparing stored contracts. The store writes each change to the audit."""

import difflib
import json
import weakref

from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.headers import NAME_RULE, version_name
from celery_workhorse.contracts.stored_contract import Document, Policy
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.db import contracts
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import BadRequest, NextStep, NotFound, Refused
from celery_workhorse.operations.versions import version_usage
from celery_workhorse.task.registry import ContractRegistry

_COMPARED = ("parameters", "payload", "result", "sensitive", "max_payload_bytes", "max_result_bytes")

# Unchanged lines shown on each side of a change, so that it can be found in a large bundle.
_CONTEXT_LINES = 40

_imported: weakref.WeakSet[object] = weakref.WeakSet()


def declared_by(app: object) -> dict[str, TaskContract]:
    """Imports the app's tasks, and asks no database."""
    if not has_tasks(app):
        raise BadRequest(
            "This needs the app's tasks, and there are none. Put `-A APP` before the word `workhorse`."
        )
    registry = ContractRegistry.of(app)
    return {contract.task: contract.under(None, registry.limits) for contract in registry.all_declared()}


def declared_under(admin: Admin, policy: Policy) -> TaskContract | None:
    """None if this process lacks the task's code."""
    contract = declared_by(admin.app).get(policy.task) if has_tasks(admin.app) else None
    return contract and contract.under(policy, contract.limits)


def has_tasks(app: object) -> bool:
    registry = ContractRegistry.of(app)
    # Once, because under Django each call runs all the project's checks, and a dashboard asks at each page.
    if registry.app not in _imported:
        registry.app.loader.import_default_modules()
        _imported.add(registry.app)
    return not all(name.startswith("celery.") for name in registry.tasks)


def stored_version(policy: Policy, given: str) -> VersionName:
    name = version_name(given)
    if name is None:
        raise BadRequest(f"{given!r} is not a version: {NAME_RULE}.")
    if name not in policy.documents:
        raise NotFound(f"{policy.task} has no stored version {name}; it has {list(policy.documents)}.")
    return name


def sync(admin: Admin) -> list[Policy]:
    if not declared_by(admin.app):
        raise BadRequest("No task of this app has a contract.")
    return ContractRegistry.of(admin.app).sync(admin.actor)


def pin(admin: Admin, task: str, version: str, revision: int | None = None) -> Policy:
    """With ``revision``, it is refused if the policy has changed since then."""
    name = stored_version(version_usage.policy_of(admin, task), version)
    return contracts.pin(admin.database, task, name, admin.actor, revision)


def unpin(admin: Admin, task: str, revision: int | None = None) -> Policy:
    return contracts.pin(
        admin.database, version_usage.policy_of(admin, task).task, None, admin.actor, revision
    )


def forget(admin: Admin, task: str, version: str, *, force: bool = False) -> None:
    """The deployed version may be forgotten like any other, since that is how it is defined anew."""
    policy = version_usage.policy_of(admin, task)
    name = stored_version(policy, version)
    if name == policy.pinned:
        raise Refused(f"Version {name} of {task} is pinned.", next_steps=[NextStep("unpin", task=task)])
    start = f"Version {name} of {task} is not safe to retire:"
    usage = version_usage.Evidence(admin, exact=True)
    if reasons := usage.stored_reasons(policy, name):
        raise Refused(f"{start} {reasons[0]}. Let those run, or cancel and discard them, first.")
    if not force and (reasons := usage.live_reasons(policy, name)):
        raise Refused(f"{start} {reasons[0]}.", next_steps=[NextStep("force", task=task, version=version)])
    contracts.forget(admin.database, task, name, admin.actor)


def diff(admin: Admin, task: str, older: str, newer: str) -> list[tuple[str, str]]:
    """The lines of both documents, marked with "-", "+" or " ". Very long unchanged runs are cut short."""
    policy = version_usage.policy_of(admin, task)
    before, after = (_lines(policy.documents[stored_version(policy, given)]) for given in (older, newer))
    matcher = difflib.SequenceMatcher(None, _with_places(before), _with_places(after), autojunk=False)
    lines: list[tuple[str, str]] = []
    for change, start, end, new_start, new_end in matcher.get_opcodes():
        if change == "equal":
            run = after[new_start:new_end]
            lines += [(" ", line) for line in (run if before == after else _shortened(run))]
        else:
            lines += [("-", line) for line in before[start:end]]
            lines += [("+", line) for line in after[new_start:new_end]]
    return lines


def _with_places(lines: list[str]) -> list[tuple[str, ...]]:
    """Each line with those that enclose it.

    A bundle has thousands of equal lines, and difflib would compare each of them with all the others.
    """
    placed = []
    enclosing: list[str] = []
    for line in lines:
        # Without its comma, a line does not differ only because another now follows it.
        text = line.strip().rstrip(",")
        placed.append((*enclosing, text))
        if text in ("}", "]"):
            enclosing.pop()
        elif text.endswith(("{", "[")):
            enclosing.append(text)
    return placed


def _shortened(run: list[str]) -> list[str]:
    if len(run) <= 3 * _CONTEXT_LINES:
        return run
    hidden = len(run) - 2 * _CONTEXT_LINES
    return [*run[:_CONTEXT_LINES], f"… {hidden:,} unchanged lines …", *run[-_CONTEXT_LINES:]]


def _lines(document: Document) -> list[str]:
    shown = {field: document[field] for field in _COMPARED if document[field] not in (None, {})}
    return json.dumps(shown, indent=2, ensure_ascii=False).split("\n")
