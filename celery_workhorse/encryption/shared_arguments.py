"""A chain, group or chord can hold arguments for its first tasks, where nothing says which are sensitive.

Before a message is encrypted, such arguments are moved to where Celery would put them later.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.redaction.calls import HeaderResolver
from celery_workhorse.contracts.signatures import CONTAINERS, Signature

_MEMBERS = ("tasks", "header", "body")


def give_to_members(holder: Mapping[str, Any], fields: Iterable[str], resolve: HeaderResolver) -> Any:
    """For the signatures in these fields, at any depth. What needs no change is not copied."""
    for field in fields:
        if (value := holder.get(field)) and (moved := _move(value, resolve)) is not value:
            holder = {**holder, field: moved}
    return holder


def _move(value: Any, resolve: HeaderResolver) -> Any:
    if isinstance(value, list | tuple):
        moved = [_move(item, resolve) for item in value]
        return value if all(new is old for new, old in zip(moved, value, strict=True)) else moved
    if not signatures.is_signature(value):
        return value
    if value.get("subtask_type") in CONTAINERS:
        if _has_arguments(value) and _has_sensitive_first_task(value, resolve):
            value = _emptied(value)
        if (kwargs := give_to_members(value["kwargs"], _MEMBERS, resolve)) is not value["kwargs"]:
            value = {**value, "kwargs": kwargs}
    options = value.get("options") or {}
    moved_options = give_to_members(options, signatures.LINKS, resolve)
    return value if moved_options is options else {**value, "options": moved_options}


def _has_arguments(container: Signature) -> bool:
    others = [item for name, item in container["kwargs"].items() if name not in _MEMBERS]
    return bool(container.get("args") or any(item != {} for item in others))


def _has_sensitive_first_task(container: Signature, resolve: HeaderResolver) -> bool:
    first = (resolve(signatures.headers_of(task)).sensitive for task in signatures.first_tasks(container))
    return any(sensitive or sensitive.names for sensitive in first)


def _emptied(container: Signature) -> Signature:
    """Celery keeps only a chord's arguments when it reads a signature back from a message."""
    kwargs = {name: item for name, item in container["kwargs"].items() if name in _MEMBERS}
    if container["subtask_type"] == "chord":
        shared = container["kwargs"].get("kwargs") or {}
        kwargs.update(header=_given(kwargs["header"], container.get("args") or (), shared), kwargs={})
    return {**container, "args": (), "kwargs": kwargs}


def _given(value: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_given(member, args, kwargs) for member in value]
    kind, own = value.get("subtask_type"), value.get("kwargs") or {}
    if kind in ("group", "chain"):
        tasks = list(own["tasks"])
        count = len(tasks) if kind == "group" else 1
        return {**value, "kwargs": {**own, "tasks": [*_given(tasks[:count], args, kwargs), *tasks[count:]]}}
    if value.get("immutable"):
        return value
    merged = {**own, "kwargs": {**own.get("kwargs", {}), **kwargs}} if kind == "chord" else {**own, **kwargs}
    return {**value, "args": (*args, *(value.get("args") or ())), "kwargs": merged}
