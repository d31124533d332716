"""Walks over signatures in the form in which messages carry them: dicts inside dicts.

Nothing here changes a signature. A walk returns a copy of what differs and shares the rest.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import ENCRYPTED, LABEL, ORIGINAL, VERSION, ContractHeaders
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import Keys, Sensitive

Signature = Mapping[str, Any]

# How many arguments will be put before a signature's own: 1 for a parent's result, None if unknown.
Supplied = int | None
Visitor = Callable[[Signature, Supplied], Signature]

# Celery's own tasks that call the signature in their "task" argument for each of the items in "it".
MAPS = frozenset({"celery.map", "celery.starmap", "celery.chunks"})

# The signatures that contain others, by their ``subtask_type`` and by their task name.
CONTAINERS = ("chain", "group", "chord")
CONTAINER_TASKS = frozenset(f"celery.{kind}" for kind in CONTAINERS)

# Where a signature's options, and the third part of a message's body, hold further signatures.
# An errback gets an id or three objects, depending on its function.
LINKS: dict[str, Supplied] = {"link": 1, "link_error": None, "chord": 1, "chain": 1}
EMBEDDED: dict[str, Supplied] = {"callbacks": 1, "errbacks": None, "chord": 1, "chain": 1}


def is_signature(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("task"), str)


def stated_headers(task: str, options: Mapping[str, Any] | None) -> ContractHeaders:
    """The contract headers that a call's options state, directly or in their ``headers``."""
    contract_headers = ContractHeaders.read(task, options)
    headers = options and options.get("headers")
    # Headers that include contract_label were copied from another message, and do not describe this call.
    if (
        isinstance(headers, dict)
        and VERSION in headers
        and LABEL not in headers
        and not contract_headers.continues
    ):
        stated = ContractHeaders.read(task, headers)
        return (
            contract_headers
            if stated.version in (None, contract_headers.version)
            else stated.with_sensitive(contract_headers.sensitive)
        )
    return contract_headers


def headers_of(signature: Signature) -> ContractHeaders:
    return stated_headers(signature["task"], signature.get("options"))


def with_headers(signature: Signature, contract_headers: ContractHeaders) -> Signature:
    options = signature.get("options") or {}
    if (
        options.get(LABEL) == contract_headers.fields[LABEL]
        and options.get(VERSION) == contract_headers.version
    ):
        return signature
    return {
        **signature,
        "options": {**{k: v for k, v in options.items() if k != VERSION}, **contract_headers.fields},
    }


def call_of(signature: Signature) -> Call:
    options = signature.get("options") or {}
    args, kwargs = signature.get("args") or (), signature.get("kwargs") or {}
    return Call(headers_of(signature), args, kwargs, options.get(ORIGINAL), options.get(ENCRYPTED))


def with_call(signature: Signature, call: Call) -> Signature:
    """The signature with a downgraded call in the place of its own."""
    return with_headers(with_values(signature, call), call.contract_headers)


def with_values(signature: Signature, call: Call) -> Signature:
    """Like ``with_call``, but the signature keeps its contract headers."""
    options = beside_arguments(signature.get("options") or {}, call)
    return {**signature, "args": call.args, "kwargs": call.kwargs, "options": options}


def beside_arguments(fields: Mapping[str, Any], call: Call) -> dict[str, Any]:
    """A signature's options, or the third part of a body, with the call's original and ciphertexts."""
    changed = {**fields, ORIGINAL: call.original, ENCRYPTED: call.encrypted}
    if call.original is None:
        del changed[ORIGINAL]
    if not call.encrypted:
        del changed[ENCRYPTED]
    return changed


def change_headers(signature: Signature, change: Callable[[ContractHeaders], ContractHeaders]) -> Signature:
    try:
        headers = headers_of(signature)
    except ContractValidationError:
        # This signature is refused when it is published. The others must still get their headers.
        return signature
    return with_headers(signature, change(headers))


def inherit_sensitive_keys(signature: Any, keys: Keys) -> Any:
    """Tell the tasks that will get a result which of its keys are sensitive."""
    inherited = Sensitive(inherited=keys)
    return rewrite_first(
        signature,
        lambda task: (
            task
            if task.get("immutable")
            else change_headers(task, lambda headers: headers.with_sensitive(inherited))
        ),
    )


def map_target(kwargs: Mapping[str, Any]) -> Signature:
    """The signature that one of ``MAPS`` calls."""
    target: str | Signature = kwargs["task"]
    if isinstance(target, dict):
        return target
    return {"task": getattr(target, "name", target), "args": (), "kwargs": {}, "options": {}}


def mapped_calls(name: str, kwargs: Mapping[str, Any]) -> list[Any]:
    """The positional arguments of each call that one of ``MAPS`` makes."""
    return [(item,) if name == "celery.map" else item for item in kwargs["it"]]


def rewrite(value: Any, visit: Visitor, supplied: Supplied) -> Any:
    """Replace each task in a signature or a list of them, at any depth, with the result of ``visit``."""
    if isinstance(value, list | tuple):
        return _map_items(value, lambda _, item: rewrite(item, visit, supplied))
    if not is_signature(value):
        return value
    kind = value.get("subtask_type")
    if kind not in CONTAINERS:
        value = visit(value, 0 if value.get("immutable") else supplied)
    else:
        kwargs = value["kwargs"]
        if value.get("args") or value.get("immutable") or kwargs.get("kwargs"):
            supplied = None
        if kind == "chord":
            kwargs = _rewrite_fields(kwargs, {"header": supplied, "body": 1}, visit)
        elif kind == "group":
            kwargs = _rewrite_fields(kwargs, {"tasks": supplied}, visit)
        else:
            steps = _map_items(
                kwargs["tasks"],
                lambda index, step: rewrite(step, visit, _supplied_to_step(kwargs, index, supplied)),
            )
            kwargs = _with_field(kwargs, "tasks", steps)
        value = _with_field(value, "kwargs", kwargs)
    options = value.get("options")
    return _with_field(value, "options", _rewrite_fields(options, LINKS, visit)) if options else value


def _supplied_to_step(chain: Mapping[str, Any], index: int, supplied: Supplied) -> Supplied:
    if index == 0:
        return supplied
    # Celery skips an empty group, so what follows one may be the first step.
    before = chain["tasks"][index - 1]
    return None if before.get("subtask_type") in ("chain", "group") and not before["kwargs"]["tasks"] else 1


def rewrite_embedded(embed: Mapping[str, Any], visit: Visitor) -> Any:
    return _rewrite_fields(embed, EMBEDDED, visit)


def rewrite_first(value: Any, visit: Callable[[Signature], Signature]) -> Any:
    """Replace only the tasks that receive the signature's input."""
    return _rewrite_first_or_last(value, visit, first=True)


def rewrite_last(value: Any, visit: Callable[[Signature], Signature]) -> Any:
    """Replace only the tasks whose results are the signature's."""
    return _rewrite_first_or_last(value, visit, first=False)


def first_tasks(value: Any) -> list[Signature]:
    return _first_or_last(value, first=True)


def last_tasks(value: Any) -> list[Signature]:
    return _first_or_last(value, first=False)


def _first_or_last(value: Any, *, first: bool) -> list[Signature]:
    found = []

    def note(task: Signature) -> Signature:
        found.append(task)
        return task

    _rewrite_first_or_last(value, note, first=first)
    return found


def _rewrite_first_or_last(value: Any, visit: Callable[[Signature], Signature], *, first: bool) -> Any:
    if isinstance(value, list | tuple):
        return _map_items(value, lambda _, item: _rewrite_first_or_last(item, visit, first=first))
    if not is_signature(value):
        return value
    kind = value.get("subtask_type")
    if kind not in CONTAINERS:
        return visit(value)
    kwargs = value["kwargs"]
    field = "tasks" if kind != "chord" else "header" if first else "body"
    inner = kwargs.get(field)
    if kind == "chain":
        filled = [index for index, step in enumerate(inner) if next(tasks_in(step), None) is not None]
        edge = filled[:1] if first else filled[-1:]
        inner = _map_items(
            inner, lambda i, step: _rewrite_first_or_last(step, visit, first=first) if i in edge else step
        )
    else:
        inner = _rewrite_first_or_last(inner, visit, first=first)
    return _with_field(value, "kwargs", _with_field(kwargs, field, inner))


def tasks_in(value: Any) -> Iterator[Signature]:
    """The tasks of a signature or a list of them, without their callbacks."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from tasks_in(item)
    elif is_signature(value) and value.get("subtask_type") in CONTAINERS:
        yield from tasks_in([value["kwargs"].get(field) for field in ("tasks", "header", "body")])
    elif is_signature(value):
        yield value


def _rewrite_fields(holder: Mapping[str, Any], fields: Mapping[str, Supplied], visit: Visitor) -> Any:
    for field, supplied in fields.items():
        value = holder.get(field)
        if value is not None:
            holder = _with_field(holder, field, rewrite(value, visit, supplied))
    return holder


def _with_field(holder: Mapping[str, Any], field: str, value: Any) -> Any:
    return holder if holder.get(field) is value else {**holder, field: value}


def _map_items(items: Any, change: Callable[[int, Any], Any]) -> Any:
    changed = [change(index, item) for index, item in enumerate(items)]
    return items if all(new is old for new, old in zip(changed, items, strict=True)) else changed
