"""Refuses a contract on a task class whose messages would not pass through ``before_start``.

Migration, validation and the redaction of errors all happen on the way from Celery's default strategy to
the task's function. A strategy such as celery-batches' takes the messages and calls the function itself.
"""

import inspect
import types
from collections.abc import Iterator
from typing import Any

from celery import Task
from celery.worker.strategy import default
from kombu.utils.imports import symbol_by_name

from celery_workhorse.contracts.errors import ContractDefinitionError

_HOOKS = ("Strategy", "start_strategy")


def require_default_strategy(cls: Any, name: str) -> None:
    if hook := own_strategy(cls):
        raise ContractDefinitionError(
            f"{name} has a contract, but {hook} handles its messages without "
            "Celery's default strategy, so they would run unmigrated and unredacted. Have it pass "
            "each message to celery.worker.strategy.default, or remove the contract."
        )


def own_strategy(cls: Any) -> str | None:
    """The name of the attribute by which a task class goes round Celery's default strategy."""
    for hook in _HOOKS:
        for base in cls.__mro__[: cls.__mro__.index(Task)]:
            if hook in vars(base) and not _builds_on_default(vars(base)[hook]):
                return f"{base.__name__}.{hook}"
    return None


def _builds_on_default(strategy: Any) -> bool:
    """Whether it is the default strategy, or its code refers to that or to the hook of a base class."""
    strategy = symbol_by_name(strategy) if isinstance(strategy, str) else strategy
    strategy = getattr(strategy, "__func__", None) or getattr(strategy, "func", strategy)
    if strategy is default:
        return True
    if inspect.isclass(strategy):
        methods = [one for base in strategy.__mro__ for one in vars(base).values() if inspect.isfunction(one)]
        return any(map(_builds_on_default, methods))
    if not inspect.isfunction(strategy):
        return False
    names = set(_names_in(strategy.__code__))
    values = [strategy.__globals__.get(name) for name in names]
    values += inspect.getclosurevars(strategy).nonlocals.values()
    imported_inside = {"celery.worker.strategy", "default"} <= names or Task.Strategy in names
    by_attribute = "default" in names and (
        "strategy" in names or any(value is inspect.getmodule(default) for value in values)
    )
    return (
        imported_inside
        or by_attribute
        or not names.isdisjoint(_HOOKS)
        or any(one is default for one in values)
    )


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
