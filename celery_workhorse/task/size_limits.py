"""The app's size limits, for tasks that have no contract."""

import pickle
from typing import Any

from celery_workhorse.contracts.errors import Kind, SizeLimitError
from celery_workhorse.contracts.json_values import NotJSON, TooLarge, json_view
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.task.task_errors import retry_attempt
from celery_workhorse.upstream.wrapping import surround


def size_error(task: str, kind: Kind, value: Any, limit: int) -> SizeLimitError | None:
    try:
        _, size = json_view(value, limit)
    except TooLarge as error:
        size = error.size
    except NotJSON:
        # A plain task may pass whatever its serializer takes, so the serializer decides about such a value.
        try:
            size = len(pickle.dumps(value))
        except Exception:
            return None
    return SizeLimitError(task, kind, size, limit) if size > limit else None


def is_limited(registry: ContractRegistry, name: str) -> bool:
    # The arguments of chord_unlock list every member of a chord, and are not the user's payload.
    return name != "celery.chord_unlock" and registry.declared(name) is None


def limit_result(task: Any) -> None:
    """Make a task without a contract check the size of its result."""
    registry = ContractRegistry.of(task.app)
    if registry.limits.result is not None and is_limited(registry, task.name):
        surround(type(task), "__call__", _call_within_limit)


def _call_within_limit(call: Any, task: Any, args: Any, kwargs: Any) -> Any:
    request = task.request
    limit = ContractRegistry.of(task.app).limits.result
    if limit is None or request.called_directly or request.workhorse_measured:
        return call(*args, **kwargs)
    # A direct call from inside the task sees the same request.
    request.workhorse_measured = True
    result = call(*args, **kwargs)
    if error := size_error(task.name, "result", result, limit):
        retry_attempt(task, error)
    return result
