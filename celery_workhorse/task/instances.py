"""Lets callers pass, and handlers return, the types that a contract was written in."""

from collections.abc import Mapping
from typing import Any

from kombu.utils.json import JSONEncoder

from celery_workhorse.contracts.instances import Flattener, open_up
from celery_workhorse.contracts.json_values import SCALARS
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.task.registry import DECLARED


def _travels(value: Any) -> bool:
    """A type that is registered with Kombu reaches the handler as itself."""
    try:
        JSONEncoder().default(value)
    except TypeError:
        return False
    return True


def _is_flat(arguments: Any) -> bool:
    values = arguments.values() if type(arguments) is dict else arguments
    return not arguments or (type(arguments) in (dict, list, tuple) and SCALARS.issuperset(map(type, values)))


def flat_call(task: Any, args: Any, kwargs: Any, options: Mapping[str, Any], *, partial: bool = False) -> Any:
    """The ``args`` and ``kwargs`` to send. A ``partial`` call may yet get arguments in front of its own."""
    declared: TaskContract | None = getattr(task, DECLARED)
    if declared is None or not (declared.contract.has_types or declared.sensitive.payload):
        return args, kwargs
    if (_is_flat(args) and _is_flat(kwargs)) or (options.get("serializer") or task.serializer) == "pickle":
        return args, kwargs
    flattener = Flattener(declared.sensitive.payload, _travels)
    if args and isinstance(args, list | tuple):
        names = [name.removeprefix("*") for name in declared.function.parameters]
        args = tuple(
            flattener.flatten(value, names[index : None if partial else index + 1] or names[-1:])
            for index, value in enumerate(args)
        )
    return args, flattener.flatten(kwargs)


def flat_result(task: Any, contract: TaskContract, result: Any) -> Any:
    if not (contract.contract.has_types or contract.sensitive.result):
        return result
    if task.serializer == task.app.conf.result_serializer == "pickle":
        return result
    return Flattener(contract.sensitive.result, _travels).flatten(result)


def dump_result(app: Any, name: str, model: Any, options: Mapping[str, Any]) -> Any:
    """For ``pydantic=True``, where Celery's own dump would hand the next step asterisks."""
    declared: TaskContract | None = getattr(app.tasks.get(name), DECLARED, None)
    if declared is None or not declared.sensitive.result or options.get("mode", "json") != "json":
        return model
    return Flattener(declared.sensitive.result, _travels, masks=True).flatten(open_up(model, **options))
