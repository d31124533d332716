"""Stops a worker on which the messages of a task with a contract would not pass through ``before_start``.

Migration, validation and the redaction of errors all happen on the way from Celery's default strategy to
the task's function. A strategy such as celery-batches' takes the messages and calls the function itself.
Which kind a task has is seen when the worker starts its strategy.
"""

from typing import Any

from celery import Task

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.task import async_requests
from celery_workhorse.task.flow_control import FLOW_CONTROL, options_of
from celery_workhorse.task.registry import DECLARED

_HOOKS = ("Strategy", "start_strategy")
_USES_DEFAULT = "_workhorse_uses_default_strategy"


def note_default_strategy(
    create_request_cls: Any, base: Any, task: Any, pool: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Wraps a function that the default strategy calls as it starts, however that strategy was reached."""
    setattr(task, _USES_DEFAULT, True)
    return create_request_cls(async_requests.request_class(base, task, pool), task, pool, *args, **kwargs)


def uses_default_strategy(task: Any) -> bool:
    """Known only in a worker that has started the task's strategy."""
    return hasattr(task, _USES_DEFAULT)


def require_default_strategy(task: Any) -> None:
    if uses_default_strategy(task):
        return
    if getattr(task, DECLARED, None):
        option, harm = "a contract", "unmigrated and unredacted"
    elif flow := getattr(task, FLOW_CONTROL, None):
        option, harm = options_of(flow), "without regard to that option"
    else:
        return
    raise ContractDefinitionError(
        f"{task.name} has {option}, but {own_strategy(type(task)) or 'its strategy'} did not call Celery's "
        f"default strategy when the worker started, so its messages would run {harm}. Have it call "
        "celery.worker.strategy.default and pass each message to the handler that this returns."
    )


def own_strategy(cls: Any) -> str | None:
    """The attribute by which a task class has a strategy of its own, which may build on the default."""
    for hook in _HOOKS:
        if getattr(cls, hook) != getattr(Task, hook):
            owner = next(base for base in cls.__mro__ if hook in vars(base))
            return f"{owner.__name__}.{hook}"
    return None
