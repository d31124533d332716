"""What an observer may see of a message. Runs no validator and no migration, and never raises."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import Parameters
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.contracts.headers import ORIGINAL, Label
from celery_workhorse.contracts.profile import split_pointer
from celery_workhorse.contracts.sensitive import as_pointer, in_each_item
from celery_workhorse.contracts.stored_contract import Policy

# Adds to a label what the observer knows itself, from its code or from the stored documents.
Knowledge = Callable[[Label], Label]

# The tasks whose arguments hold another task's.
CARRIERS = signatures.MAPS | signatures.CONTAINER_TASKS | {"celery.chord_unlock"}

_VALUE_HEADERS = ("argsrepr", "kwargsrepr", ORIGINAL)

# A message can hold anything. Where it is not as expected, nothing of it is shown.
_MALFORMED = (WorkhorseError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Shown(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def label_alone(label: Label) -> Label:
    return label


def stored_knowledge(policies: Callable[[str], Policy | None]) -> Knowledge:
    """Covers messages from producers that wrote no label, and keys that were marked after they were sent."""

    def complete(label: Label) -> Label:
        policy = policies(label.task)
        if policy is None:
            return label
        if label.parameters is None:
            if label.version is None:
                # Which version it counts as is up to the code, so trust only names that all agree on.
                orders = [document["parameters"] or () for document in policy.documents.values()]
                columns = list(zip(*orders, strict=False))
                agreed = next((i for i, names in enumerate(columns) if len(set(names)) > 1), len(columns))
                label = label.but(parameters=tuple(orders[0][:agreed]))
            elif label.version in policy.documents:
                label = label.but(parameters=tuple(policy.documents[label.version]["parameters"] or ()))
        return label.hiding(policy.sensitive)

    return complete


def redact_call(
    task: str,
    fields: Mapping[str, Any] | None,
    args: Any,
    kwargs: Any,
    know: Knowledge = label_alone,
    supplied: signatures.Supplied = 0,
) -> Shown:
    """``fields`` are the message's headers or the signature's options."""
    try:
        label = know(Label.read(task, fields))
        if supplied != 0:
            label = label.but(parameters=_own_parameters(label, len(args or ()), supplied))
    except _MALFORMED:
        return Shown((), {})
    return redact_labelled(label, args, kwargs, know)


def redact_labelled(label: Label, args: Any, kwargs: Any, know: Knowledge = label_alone) -> Shown:
    try:
        return _call(label, args or (), kwargs or {}, know)
    except _MALFORMED:
        return Shown((), {})


def _own_parameters(label: Label, count: int, supplied: signatures.Supplied) -> Parameters | None:
    """The names of a partial signature's own arguments. None if a secret could be among them unnoticed."""
    names = label.parameters or ()
    open_ended = any(name.startswith("*") for name in names)
    if supplied is not None and not open_ended:
        return names[supplied:]
    if count >= len(names) and not open_ended:
        return names
    marked = {split_pointer(as_pointer(key))[0] for key in label.sensitive.payload}
    return names if marked.isdisjoint({"*", *(name.removeprefix("*") for name in names)}) else None


def redact_signature(
    signature: Any, know: Knowledge = label_alone, supplied: signatures.Supplied = None
) -> Any:
    """A signature, or a list of them, with every task in it redacted."""

    def visit(task: signatures.Signature, supplied: signatures.Supplied) -> signatures.Signature:
        shown = redact_call(
            task["task"], task.get("options"), task.get("args"), task.get("kwargs"), know, supplied
        )
        return {**task, **shown._asdict()}

    try:
        return _without_shared_arguments(signatures.rewrite(signature, visit, supplied))
    except _MALFORMED:
        return None


def redact_message(headers: Mapping[str, Any], body: Any, know: Knowledge = label_alone) -> dict[str, Any]:
    """The ``headers``, ``args``, ``kwargs`` and ``embedded`` signatures of a decoded message."""
    if isinstance(body, dict):
        # Celery's first protocol, which has everything in the body.
        task, body = body.get("task"), (body.get("args"), body.get("kwargs"), body)
    else:
        task = headers.get("task")
    if not (isinstance(task, str) and isinstance(body, list | tuple) and len(body) == 3):
        task, body = "", ((), {}, None)
    args, kwargs = redact_call(task, headers, body[0], body[1], know)
    embed = body[2] if isinstance(body[2], dict) else {}
    return {
        # A producer without this package wrote the reprs from the real values.
        "headers": {key: value for key, value in headers.items() if key not in _VALUE_HEADERS},
        "args": list(args),
        "kwargs": dict(kwargs),
        "embedded": {
            field: redact_signature(embed[field], know, supplied)
            for field, supplied in signatures.EMBEDDED.items()
            if embed.get(field)
        },
    }


def result_keys(label: Label, kwargs: Any, know: Knowledge) -> frozenset[str]:
    """The sensitive keys of a task's result, also for Celery's own tasks that pass on others' results."""
    keys = label.sensitive.result
    if label.task in signatures.MAPS and "task" in kwargs:
        return keys | in_each_item(know(signatures.label_of(signatures.map_target(kwargs))).sensitive.result)
    if label.task == "celery.accumulate":
        passed = label.sensitive.inherited
        return keys | passed | in_each_item(passed) | in_each_item(in_each_item(passed))
    return keys


def _call(label: Label, args: Any, kwargs: Any, know: Knowledge) -> Shown:
    if not (isinstance(args, list | tuple) and isinstance(kwargs, Mapping)):
        return Shown((), {})
    if label.task in signatures.MAPS:
        target = know(signatures.label_of(signatures.map_target(kwargs)))
        if target.sensitive:
            calls = signatures.mapped_calls(label.task, kwargs)
            items = [list(target.sensitive.redact_call(target.parameters, call, {})) for call in calls]
            return Shown((), {**kwargs, "task": redact_signature(kwargs["task"], know), "it": items})
    elif label.task in signatures.CONTAINER_TASKS:
        # A failed chain stores a result for each later step, and a step may be a whole group or chord.
        kind = label.task.removeprefix("celery.")
        canvas = {"task": label.task, "subtask_type": kind, "args": args, "kwargs": kwargs}
        return Shown((), redact_signature(canvas, know)["kwargs"])
    elif label.task == "celery.chord_unlock":
        args = (args[0], redact_signature(args[1], know, 1), *args[2:])
    return Shown(*label.sensitive.redact_call(label.parameters, args, kwargs))


def _without_shared_arguments(value: Any) -> Any:
    """A chain, group or chord may hold arguments for its members, where no label tells what they are."""
    if isinstance(value, list | tuple):
        return [_without_shared_arguments(item) for item in value]
    if not signatures.is_signature(value):
        return value
    shown = dict(value)
    if value.get("subtask_type") in signatures.CONTAINERS:
        parts = {
            field: value["kwargs"][field] for field in ("tasks", "header", "body") if field in value["kwargs"]
        }
        shown.update(
            args=(), kwargs={field: _without_shared_arguments(part) for field, part in parts.items()}
        )
    shown["options"] = {
        option: _without_shared_arguments(item) if option in signatures.LINKS else item
        for option, item in (value.get("options") or {}).items()
        if option not in _VALUE_HEADERS
    }
    return shown
