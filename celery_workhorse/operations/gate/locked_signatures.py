"""The lock file's record of each task's parameters, and the changes to them that break a queued call."""

import inspect
from collections.abc import Iterator, Mapping
from inspect import Signature
from pathlib import Path

from celery_workhorse.contracts import function_signatures
from celery_workhorse.contracts.definition import unchanged
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.operations.gate.task_function import HIDDEN, TaskFunction
from celery_workhorse.operations.gate.trial import Trial
from celery_workhorse.operations.verdict import Problem
from celery_workhorse.task import previous_names


def declared(trial: Trial) -> dict[str, Signature]:
    return {
        name: inspect.signature(task.run)
        for name, task in sorted(trial.app.tasks.items())
        if not (name.startswith("celery.") or trial.ignores(name))
    }


def unseen(trial: Trial) -> Iterator[str]:
    """The file has only a wrapper's ``*args`` for these tasks, so any change of theirs would pass."""
    for name in declared(trial):
        if TaskFunction(trial.tasks[name]).doubt == HIDDEN:
            yield f"The parameters of {name}, because {HIDDEN}."


def differences(
    trial: Trial, locked: Mapping[str, Signature], policies: Mapping[str, Policy], path: Path
) -> Iterator[Problem]:
    for name, before in locked.items():
        task = trial.tasks.get(name)
        # The loss of a task that had a contract is reported for each of its versions.
        if trial.ignores(name) or (task is None and name in policies):
            continue
        if task is None:
            reason = (
                f"This code has no task {name}, which {path} has. {previous_names.advice(trial.app, name)} "
                "Once no message or schedule has that name, add --update."
            )
            yield Problem("dropped", name, None, reason)
            continue
        after, contract = inspect.signature(task.run), trial.contracts.get(task.name)
        if name != task.name and task.name in locked:
            # The same parameters are compared under the present name.
            continue
        if contract is None:
            changes = function_signatures.breaking_changes(before, after)
            cure = "Keep taking the old calls, or give the task a contract and add a version."
        else:
            changes = _changes_under_contract(before, after, contract, policies.get(name))
            cure = "Keep taking the old calls, or add a version whose migrate converts them."
        if changes:
            texts = " to ".join(map(function_signatures.as_text, (before, after)))
            reason = (
                f"The parameters of {task.name} change from {texts}, so a queued call could break: "
                f"{'; '.join(changes)}. {cure} If no such call is left, add --update."
            )
            yield Problem("signature", task.name, None, reason)


def _changes_under_contract(
    before: Signature, after: Signature, contract: TaskContract, locked: Policy | None
) -> list[str]:
    # Calls that were queued before there was a contract have no version.
    version = list(locked.documents)[-1] if locked else contract.contract.unversioned
    if version not in contract.specs:
        return []
    spec, changes = contract.specs[version], []
    if locked is None and not contract.function.passes_through:
        old_order = [p.name for p in before.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        new_order = [name for name in spec.parameters or () if name in old_order]
        if contract.typing and new_order != old_order:
            changes.append(
                f"version {version} needs parameters={old_order} for the calls that have no version"
            )
    later = contract.names[contract.names.index(version) + 1 :]
    if all(contract.versions[name].migrate is unchanged for name in later):
        enforced = locked is not None and locked.documents[version]["enforce"]
        changes += function_signatures.breaking_changes_by_name(
            before, after, spec.payload if enforced else None
        )
    return changes
