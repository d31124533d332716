"""The task option ``previous_names``: what was sent under an earlier name runs as this task."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from celery_workhorse.contracts.errors import ContractDefinitionError, ContractValidationError
from celery_workhorse.contracts.headers import LABEL, ContractHeaders
from celery_workhorse.message import TaskMessage
from celery_workhorse.upstream.opt_in import has_opted_in

_OPTION = "previous_names"


def names_of(task: Any) -> list[str]:
    names = getattr(task, _OPTION, None) or ()
    if not (
        isinstance(names, list | tuple | set | frozenset) and all(isinstance(n, str) and n for n in names)
    ):
        raise ContractDefinitionError(
            f"{_OPTION} of {task.name} must be a list of task names, not {names!r}."
        )
    return sorted(set(names))


def renamed_tasks(app: Any) -> dict[str, Any]:
    """The task that each earlier name stands for."""
    renamed: dict[str, Any] = {}
    for task in list(app.tasks.values()) if has_opted_in(app) else ():
        for name in names_of(task):
            if name in app.tasks or name in renamed:
                other = f"so has {renamed[name].name}" if name in renamed else "a task still has that name"
                raise ContractDefinitionError(
                    f"{task.name} has {name!r} in {_OPTION}, and {other}. A name can stand for only one task."
                )
            renamed[name] = task
    return renamed


def advice(app: Any, name: str) -> str:
    """For a message about a name that the app lacks."""
    how = (
        "give the new task" if has_opted_in(app) else "declare the new task with @contract_task, and give it"
    )
    return f"If it was renamed, {how} {_OPTION}=[{name!r}]."


def task_or_missing(original: Any, tasks: Mapping[str, Any], name: str) -> Any:
    """Wraps ``TaskRegistry.__missing__``, by which signatures, errbacks and maps look for their task."""
    task = next((task for task in tasks.values() if name in names_of(task)), None)
    return original(tasks, name) if task is None else task


def renamed_fields(task: Any, fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Contract headers that were written under one of the task's earlier names, for its present one."""
    text = fields.get(LABEL)
    # One that is malformed is refused where it is read next.
    with contextlib.suppress(AttributeError, ContractValidationError, RecursionError, TypeError, ValueError):
        if isinstance(text, str) and (name := json.loads(text).get("task")) in names_of(task):
            return {LABEL: ContractHeaders.read(name, {LABEL: text}).replace(task=task.name).fields[LABEL]}
    return {}


def add_strategies(consumer: Any, task: Any, handle: Callable[..., Any]) -> None:
    """Have a worker pass the messages of the task's earlier names to ``handle``, under its present one."""

    def rename_and_handle(message: Any, *args: Any, **kwargs: Any) -> Any:
        fields: Any = TaskMessage.received(message).fields
        fields.update(renamed_fields(task, fields), task=task.name)
        # A worker without this package publishes a signature's options as properties.
        message.properties.update(renamed_fields(task, message.properties))
        return handle(message, *args, **kwargs)

    if names_of(task):
        for name, renamed in renamed_tasks(consumer.app).items():
            if renamed is task:
                consumer.strategies[name] = rename_and_handle


def renamed_entry(entry: Any, task: Any) -> Any:
    """A copy of a schedule's entry that sends the task by its present name."""
    # copy.copy would build the entry anew, which for django-celery-beat's takes its row.
    renamed = object.__new__(type(entry))
    vars(renamed).update(vars(entry), task=task.name)
    return renamed
