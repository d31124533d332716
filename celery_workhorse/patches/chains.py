"""A chain that goes on after a chord whose body is a group, as a chain of three groups does.

Celery gives the rest of the chain to each member of that group, so it runs once for each of them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from celery.canvas import chord

from celery_workhorse.contracts import signatures


def continue_after_group(
    original: Any, group: Any, /, args: Any = None, kwargs: Any = None, **options: Any
) -> Any:
    """Wraps ``group.apply_async``. Gives the rest of the chain to one task that gathers the results."""
    rest = options.pop("chain", None) or group.options.get("chain")
    if not rest:
        return original(group, args, kwargs, **options)
    header = group.from_dict(_without_group_id(group, group.options.get("group_id")), app=group.app)
    header.options.pop("chain", None)
    # Task.replace gathers a group's results in the same way.
    gather = group.app.tasks["celery.accumulate"].s(index=0)
    return chord(header, gather, app=group.app).apply_async(args, kwargs, chain=rest, **options).parent


def _without_group_id(signature: Mapping[str, Any], group_id: str | None) -> dict[str, Any]:
    """A chord's body has the id of that chord's header, and must not be counted towards it."""
    copy = {**signature, "options": dict(signature.get("options") or {})}
    if copy["options"].get("group_id") == group_id:
        copy["options"].pop("group_id", None)
    if signature.get("subtask_type") in signatures.CONTAINERS:
        copy["kwargs"] = {**signature["kwargs"], **dict(_members(signature["kwargs"], group_id))}
    return copy


def _members(fields: Mapping[str, Any], group_id: str | None) -> Iterator[tuple[str, Any]]:
    for name in ("tasks", "body"):
        if isinstance(value := fields.get(name), Mapping):
            yield name, _without_group_id(value, group_id)
        elif value is not None:
            yield name, [_without_group_id(member, group_id) for member in value]
