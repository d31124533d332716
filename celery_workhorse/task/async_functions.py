"""Tells which tasks are ``async def`` functions, and refuses what nothing would await."""

import inspect
from collections.abc import Callable
from typing import Any

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.upstream import models
from celery_workhorse.upstream.wrapping import own_call

_IS_ASYNC = "_workhorse_is_async"

GREEN_POOL = "on gevent or eventlet. Route it to a worker that has the pool threads, prefork or solo"


def check(cls: Any) -> None:
    """Notes whether a task class's function is ``async def``, also if a decorator hides that."""
    if _IS_ASYNC not in vars(cls):
        if _any_layer(cls.run, inspect.isasyncgenfunction) and not _may_be_awaited_by_app(cls):
            raise ContractDefinitionError(
                f"The task {cls.name or cls.__name__} is an async generator function, which nothing would "
                "run. Take out its `yield`, and return a list."
            )
        functions = cls.run, own_call(cls)
        setattr(cls, _IS_ASYNC, any(_any_layer(one, inspect.iscoroutinefunction) for one in functions))


def is_async(cls: Any) -> bool:
    check(cls)
    return bool(getattr(cls, _IS_ASYNC))


def is_surely_awaited(cls: Any) -> bool:
    return is_async(cls) and not _may_be_awaited_by_app(cls)


def _may_be_awaited_by_app(cls: Any) -> bool:
    """A plain decorator or ``__call__`` around the function may be one that calls ``asyncio.run``."""
    if call := own_call(cls):
        return not inspect.iscoroutinefunction(call)
    function = models.without_pydantic(cls.run)
    return not (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function))


def _any_layer(function: Any, test: Callable[[Any], bool]) -> bool:
    return function is not None and test(inspect.unwrap(function, stop=test))


def refusal(task: Any, obstacle: str) -> ConfigurationError:
    return ConfigurationError(
        f"The task {task.name} is an `async def` function, which cannot run {obstacle}."
    )


def refuse_coroutine(name: str, result: Any) -> None:
    """For a function that shows no sign of being ``async def`` until it has been called."""
    if inspect.iscoroutine(result):
        result.close()
        raise ContractDefinitionError(
            f"The task {name} has returned a coroutine, which nothing would await. Make it an `async def` "
            "that awaits this. If a decorator hides one, give the decorator functools.wraps."
        )
