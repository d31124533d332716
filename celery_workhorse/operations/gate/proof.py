"""A stored call that could not be tried is safe only if its task's parameters still take what they took."""

import inspect
from collections.abc import Iterator, Mapping
from inspect import Signature

from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.gate import parameter_changes
from celery_workhorse.operations.gate.task_function import HIDDEN
from celery_workhorse.operations.gate.trial import Trial, Untried
from celery_workhorse.operations.verdict import Problem

_NOT_RECORDED = "No worker has recorded its parameters, so they may have changed."


def problems(
    trial: Trial, earlier: Mapping[str, Signature], policies: Mapping[str, Policy]
) -> Iterator[Problem]:
    """``earlier`` has the parameters of the release that is running."""
    for untried, count in sorted(trial.untried.items(), key=str):
        if obstacle := untried.obstacle or _obstacle(trial, untried, earlier, policies):
            reason = f"Could not try {untried.described(count)}. {obstacle}"
            steps = [NextStep("baseline")] if obstacle == _NOT_RECORDED else []
            yield Problem("unproved", untried.task, untried.version, reason, next_steps=steps)


def _obstacle(
    trial: Trial, untried: Untried, earlier: Mapping[str, Signature], policies: Mapping[str, Policy]
) -> str | None:
    task = trial.tasks[untried.task]
    if trial.function(task.name).doubt == HIDDEN:
        return "Add functools.wraps to that decorator."
    contract = trial.contracts.get(task.name)
    policy = policies.get(untried.task)
    if policy is not None and untried.version is not None and untried.version in policy.documents:
        policy = Policy(policy.task, {untried.version: policy.documents[untried.version]}, untried.version)
    else:
        policy = None
    if parameter_changes.are_migrated(contract, policy):
        return None
    before = earlier.get(untried.task, earlier.get(task.name))
    if before is None:
        return _NOT_RECORDED
    changes = parameter_changes.breaking(before, inspect.signature(task.run), contract, policy)
    if changes:
        return (
            f"This release changes its parameters: {'; '.join(changes)}. "
            "Keep taking the old calls, or deploy once they have run."
        )
    return None
