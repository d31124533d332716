"""Refuses a task whose function is ``async def``. Celery would await nothing, and record a success."""

import inspect
from typing import Any

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.upstream.wrapping import has_own_call

_CHECKED = "_workhorse_is_synchronous"


def is_never_awaited(cls: Any) -> bool:
    """A base class with a ``__call__`` of its own may run the coroutine, as many do."""
    # Since 5.7, Celery keeps the function that its wrapper for pydantic=True hides.
    functions = (cls.run, getattr(cls, "_decorated_fun", None))
    is_async = any(inspect.iscoroutinefunction(one) or inspect.isasyncgenfunction(one) for one in functions)
    return is_async and not has_own_call(cls)


def refuse(cls: Any) -> None:
    if _CHECKED not in vars(cls):
        if is_never_awaited(cls):
            raise _error(cls.name or cls.__name__, "is an `async def` function")
        setattr(cls, _CHECKED, True)


def refuse_coroutine(name: str, result: Any) -> None:
    """For an ``async def`` behind a decorator, which shows only once the task has been called."""
    if inspect.iscoroutine(result):
        result.close()
        raise _error(name, "has returned a coroutine")


def _error(name: str, what: str) -> ContractDefinitionError:
    return ContractDefinitionError(
        f"The task {name} {what}, which nothing would await. Make it a plain `def` that calls `asyncio.run`."
    )
