"""The lock file's record of each task's parameters, hints and queue, and the changes that break a call."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from celery_workhorse.contracts import function_signatures, hint_changes, hints
from celery_workhorse.contracts.hint_changes import Parameters
from celery_workhorse.contracts.schemas.checks import check_bundle
from celery_workhorse.contracts.stored_contract import Policy
from celery_workhorse.operations.gate import parameter_changes
from celery_workhorse.operations.gate.task_function import HIDDEN
from celery_workhorse.operations.gate.trial import Trial
from celery_workhorse.operations.text import command
from celery_workhorse.operations.verdict import Problem
from celery_workhorse.task import previous_names

# The keys of the file that map a task's name to a part of its record.
SECTIONS = ("signatures", "hints", "queues")


class LockedTask(NamedTuple):
    parameters: Parameters
    queue: str | None

    def as_json(self) -> dict[str, Any]:
        signature, schemas = self.parameters
        return dict(zip(SECTIONS, (function_signatures.as_text(signature), schemas, self.queue), strict=True))

    @classmethod
    def from_json(cls, task: str, data: Mapping[str, Any]) -> "LockedTask":
        text, schemas, queue = (data.get(section, {}).get(task) for section in SECTIONS)
        for schema in (schemas or {}).values():
            check_bundle(schema)
        return cls(Parameters(function_signatures.from_text(text), schemas or {}), queue)


def declared(trial: Trial) -> dict[str, LockedTask]:
    """What cannot be recorded is added to the trial's ``not_tried``."""
    found = {}
    for name, task in sorted(trial.app.tasks.items()):
        if name.startswith("celery.") or trial.ignores(name):
            continue
        if trial.function(name).doubt == HIDDEN:
            # The file has only a wrapper's *args, so any change would pass.
            trial.not_tried.append(f"The parameters of {name}, because {HIDDEN}.")
        schemas, unreadable = hints.of_parameters(task.run)
        trial.not_tried += [
            f"The type hint of {parameter!r} in {name} is not guarded: {cause}."
            for parameter, cause in unreadable.items()
        ]
        found[name] = LockedTask(Parameters(inspect.signature(task.run), schemas), _queue_of(trial, task))
    return found


def _queue_of(trial: Trial, task: Any) -> str | None:
    """Where a call without arguments or options would go."""
    options = dict(task._get_exec_options())
    try:
        queue = trial.app.amqp.router.route(options, task.name, (), {}, task).get("queue")
    except Exception as error:
        cause = f"routing a call without arguments raised {type(error).__name__}"
    else:
        if queue is not None:
            return str(queue.name)
        cause = "its route names an exchange and no queue"
    trial.not_tried.append(f"The queue of {task.name} is not guarded: {cause}.")
    return None


def differences(
    trial: Trial,
    locked: Mapping[str, LockedTask],
    present: Mapping[str, LockedTask],
    policies: Mapping[str, Policy],
    path: Path,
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
        # A previous name that the file has beside the present one would be compared twice.
        elif task.name in present and (name == task.name or task.name not in locked):
            after = present[task.name]
            yield from _of_parameters(trial, task.name, before, after, policies.get(name), path)
            if before.queue and after.queue and before.queue != after.queue:
                reason = (
                    f"{task.name} moves from the queue {before.queue} to {after.queue}. Keep a worker on "
                    f"{before.queue} until it is drained, scheduled calls and retries included, start one on "
                    f"{after.queue}, and add --update."
                )
                yield Problem("queue", task.name, None, reason)


def _of_parameters(
    trial: Trial, name: str, before: LockedTask, after: LockedTask, policy: Policy | None, path: Path
) -> Iterator[Problem]:
    contract = trial.contracts.get(name)
    old, new = before.parameters, after.parameters
    changes = parameter_changes.breaking(old.signature, new.signature, contract, policy)
    if not parameter_changes.are_migrated(contract, policy):
        for parameter, narrowing in hint_changes.changes(old, new):
            if narrowing:
                changes.append(narrowing)
            else:
                trial.not_tried.append(
                    f"Whether the type hint of {parameter!r} in {name} still admits all that it did."
                )
    if changes:
        texts = dict.fromkeys(function_signatures.as_text(side.signature) for side in (old, new))
        how = f" from {' to '.join(texts)}" if len(texts) > 1 else ""
        scaffold = command("contracts", "scaffold", name, "--lock", path, with_app=True)
        cure = "add a version whose migrate converts them" if contract else f"paste what {scaffold} prints"
        reason = (
            f"The parameters of {name} change{how}, so a queued call could break: {'; '.join(changes)}. "
            f"Keep taking the old calls, or {cure}. If no such call is left, add --update."
        )
        yield Problem("signature", name, None, reason)
