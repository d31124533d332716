"""What an observer may see of a message. Runs no validator and no migration, and never raises."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import Parameters
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.contracts.headers import ENCRYPTED, ORIGINAL, ContractHeaders
from celery_workhorse.contracts.pointers import split_pointer
from celery_workhorse.contracts.redaction import by_key, by_name
from celery_workhorse.contracts.redaction.texts import Texts, strings_in
from celery_workhorse.contracts.sensitive import Sensitive, as_pointer, in_each_item
from celery_workhorse.contracts.sensitive_names import names_matching
from celery_workhorse.contracts.stored_contract import Policy

# Adds to a label what the observer knows itself, from its code or from the stored documents.
HeaderResolver = Callable[[ContractHeaders], ContractHeaders]

# The tasks whose arguments hold another task's.
WRAPPER_TASKS = signatures.MAPS | signatures.CONTAINER_TASKS | {"celery.chord_unlock"}

_VALUE_HEADERS = ("argsrepr", "kwargsrepr", ORIGINAL, ENCRYPTED)

# A message can hold anything. Where it is not as expected, nothing of it is shown.
_MALFORMED = (WorkhorseError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class RedactedCall(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def headers_as_sent(contract_headers: ContractHeaders) -> ContractHeaders:
    return contract_headers


def stored_resolver(policies: Callable[[str], Policy | None], renamed: Mapping[str, str]) -> HeaderResolver:
    """Covers messages from producers that wrote no label, and keys that were marked after they were sent.

    ``renamed`` has the task that each previous name stands for.
    """

    def complete(contract_headers: ContractHeaders) -> ContractHeaders:
        if contract_headers.task in renamed and (successor := policies(renamed[contract_headers.task])):
            contract_headers = contract_headers.with_sensitive(successor.sensitive)
        policy = policies(contract_headers.task)
        if policy is None:
            return contract_headers
        if contract_headers.parameters is None:
            if contract_headers.version is None:
                # Which version it counts as is up to the code, so trust only names that all agree on.
                orders = [document["parameters"] or () for document in policy.documents.values()]
                columns = list(zip(*orders, strict=False))
                agreed = next((i for i, names in enumerate(columns) if len(set(names)) > 1), len(columns))
                contract_headers = contract_headers.replace(parameters=tuple(orders[0][:agreed]))
            elif contract_headers.version in policy.documents:
                contract_headers = contract_headers.replace(
                    parameters=tuple(policy.documents[contract_headers.version]["parameters"] or ())
                )
        return contract_headers.with_sensitive(policy.sensitive)

    return complete


def redact_call(
    task: str,
    fields: Mapping[str, Any] | None,
    args: Any,
    kwargs: Any,
    resolve: HeaderResolver = headers_as_sent,
    supplied: signatures.Supplied = 0,
) -> RedactedCall:
    """``fields`` are the message's headers or the signature's options."""
    try:
        contract_headers = resolve(ContractHeaders.read(task, fields))
        if supplied != 0:
            contract_headers = for_own_arguments(contract_headers, len(args or ()), supplied)
    except _MALFORMED:
        return RedactedCall((), {})
    return redact_with_headers(contract_headers, args, kwargs, resolve)


def redact_with_headers(
    contract_headers: ContractHeaders, args: Any, kwargs: Any, resolve: HeaderResolver = headers_as_sent
) -> RedactedCall:
    try:
        return _call(contract_headers, args or (), kwargs or {}, resolve)
    except _MALFORMED:
        return RedactedCall((), {})


def for_own_arguments(
    contract_headers: ContractHeaders, count: int, supplied: signatures.Supplied
) -> ContractHeaders:
    """The headers of a partial signature, with the names of the arguments that it has so far."""
    names = contract_headers.positional_names
    if names and supplied is not None:
        names = names[supplied:] or tuple(name for name in names if name.startswith("*"))
    elif names and (count < len(names) or names[-1].startswith("*")):
        # Each of them may be the one whose name matches.
        matches = filter(names_matching(contract_headers.sensitive.names).match, names)
        names = next(((f"*{name.removeprefix('*')}",) for name in matches), names)
    return contract_headers.replace(
        parameters=_own_parameters(contract_headers, count, supplied), argument_names=names
    )


def _own_parameters(
    contract_headers: ContractHeaders, count: int, supplied: signatures.Supplied
) -> Parameters | None:
    """The names of a partial signature's own arguments. None if a secret could be among them unnoticed."""
    names = contract_headers.parameters or ()
    open_ended = any(name.startswith("*") for name in names)
    if supplied is not None and not open_ended:
        return names[supplied:]
    if count >= len(names) and not open_ended:
        return names
    marked = {split_pointer(as_pointer(key))[0] for key in contract_headers.sensitive.payload}
    return names if marked.isdisjoint({"*", *(name.removeprefix("*") for name in names)}) else None


def redact_signature(
    signature: Any, resolve: HeaderResolver = headers_as_sent, supplied: signatures.Supplied = None
) -> Any:
    """A signature, or a list of them, with every task in it redacted."""

    def visit(task: signatures.Signature, supplied: signatures.Supplied) -> signatures.Signature:
        shown = redact_call(
            task["task"], task.get("options"), task.get("args"), task.get("kwargs"), resolve, supplied
        )
        return {**task, **shown._asdict()}

    try:
        return _without_shared_arguments(signatures.rewrite(signature, visit, supplied))
    except _MALFORMED:
        return None


def redact_message(
    task: str,
    headers: Mapping[str, Any],
    parts: tuple[Any, Any, Mapping[str, Any]],
    resolve: HeaderResolver = headers_as_sent,
) -> dict[str, Any]:
    """The ``headers``, ``args``, ``kwargs`` and ``embedded`` signatures of a decoded message."""
    args, kwargs = redact_call(task, headers, parts[0], parts[1], resolve)
    embed = parts[2]
    return {
        # A producer without this package wrote the reprs from the real values.
        "headers": {key: value for key, value in headers.items() if key not in _VALUE_HEADERS},
        "args": list(args),
        "kwargs": dict(kwargs),
        "embedded": {
            field: redact_signature(embed[field], resolve, supplied)
            for field, supplied in signatures.EMBEDDED.items()
            if embed.get(field)
        },
    }


def result_keys(contract_headers: ContractHeaders, kwargs: Any, resolve: HeaderResolver) -> frozenset[str]:
    """The sensitive keys of a task's result, also for Celery's own tasks that pass on others' results."""
    keys = contract_headers.sensitive.result
    if contract_headers.task in signatures.MAPS and "task" in kwargs:
        return keys | in_each_item(
            resolve(signatures.headers_of(signatures.map_target(kwargs))).sensitive.result
        )
    if contract_headers.task == "celery.accumulate":
        passed = contract_headers.sensitive.inherited
        return keys | passed | in_each_item(passed) | in_each_item(in_each_item(passed))
    return keys


def named_secrets(
    contract_headers: ContractHeaders, args: Any, kwargs: Any, resolve: HeaderResolver = headers_as_sent
) -> list[Any]:
    """The values in a call that are secret by their names."""
    task, patterns = contract_headers.task, contract_headers.sensitive.names
    if not (patterns and isinstance(args, list | tuple) and isinstance(kwargs, Mapping)):
        return []
    if task not in WRAPPER_TASKS:
        return by_name.secrets_in_call(
            names_matching(patterns), contract_headers.positional_names, args, kwargs
        )
    with contextlib.suppress(*_MALFORMED):
        if task in signatures.MAPS:
            target = map_target_headers(contract_headers, kwargs, resolve)
            calls = signatures.mapped_calls(task, kwargs)
            return [secret for call in calls for secret in named_secrets(target, call, {})]
    return []


def map_target_headers(
    contract_headers: ContractHeaders, kwargs: Any, resolve: HeaderResolver
) -> ContractHeaders:
    target = resolve(signatures.headers_of(signatures.map_target(kwargs)))
    if target.positional_names is None:
        # A map has no positional arguments of its own, so its message names those of its task.
        target = target.replace(argument_names=contract_headers.argument_names)
    return target.with_sensitive(Sensitive(names=contract_headers.sensitive.names))


def remover_of(contract_headers: ContractHeaders, secrets: list[Any]) -> by_name.Remover:
    return by_name.Remover(names_matching(contract_headers.sensitive.names), Texts.of(strings_in(secrets)))


def _call(contract_headers: ContractHeaders, args: Any, kwargs: Any, resolve: HeaderResolver) -> RedactedCall:
    if not (isinstance(args, list | tuple) and isinstance(kwargs, Mapping)):
        return RedactedCall((), {})
    if contract_headers.task in signatures.MAPS:
        target = map_target_headers(contract_headers, kwargs, resolve)
        if target.sensitive or named_secrets(contract_headers, args, kwargs, resolve):
            calls = signatures.mapped_calls(contract_headers.task, kwargs)
            items = [list(_call(target, call, {}, resolve)) for call in calls]
            return RedactedCall(
                (), {**kwargs, "task": redact_signature(kwargs["task"], resolve), "it": items}
            )
    elif contract_headers.task in signatures.CONTAINER_TASKS:
        # A failed chain stores a result for each later step, and a step may be a whole group or chord.
        kind = contract_headers.task.removeprefix("celery.")
        canvas = {"task": contract_headers.task, "subtask_type": kind, "args": args, "kwargs": kwargs}
        return RedactedCall((), redact_signature(canvas, resolve)["kwargs"])
    elif contract_headers.task == "celery.chord_unlock":
        args = (args[0], redact_signature(args[1], resolve, 1), *args[2:])
    shown = by_key.remove_from_call(contract_headers.sensitive, contract_headers.parameters, args, kwargs)
    if secrets := named_secrets(contract_headers, args, kwargs, resolve):
        shown = remover_of(contract_headers, secrets).call(contract_headers.positional_names, *shown)
    return RedactedCall(*shown)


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
