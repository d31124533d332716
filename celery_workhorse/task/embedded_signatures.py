"""Signatures that are embedded in a message, to be published later and perhaps by another release.

The first publish checks each one and stamps it with its version. A worker then publishes it unchanged.
"""

from collections.abc import Mapping
from typing import Any

from celery.canvas import maybe_signature

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.headers import ENCRYPTED, ContractHeaders
from celery_workhorse.contracts.resolved_contract import Call, ResolvedContract
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.contracts.signatures import MAPS, Signature, Supplied, Visitor
from celery_workhorse.contracts.task_contract import TaskContract
from celery_workhorse.db.database import Database
from celery_workhorse.task.flow_control import refuse_map
from celery_workhorse.task.flow_sending import UNIQUE_KEY, key_in_canvas
from celery_workhorse.task.registry import EMBEDDED_SECONDS, REFUSALS, ContractRegistry
from celery_workhorse.task.requests import sensitive_of


def version_stamper(registry: ContractRegistry, database: Database | None) -> Visitor:
    def stamp_version(signature: Signature, supplied: Supplied) -> Signature:
        args, kwargs = signature.get("args") or (), signature.get("kwargs") or {}
        if (signature.get("options") or {}).get(UNIQUE_KEY) is not None:
            raise key_in_canvas(signature["task"])
        if signature["task"] in MAPS:
            stamped = stamp_map_version(registry, database, signature["task"], kwargs)
            return signature if stamped is kwargs else {**signature, "kwargs": stamped}
        stamped = _stamp_version(
            registry, database, signature, [] if supplied is None else [(args, kwargs, supplied)]
        )
        is_new_and_whole = supplied == 0 and stamped is not signature
        return _in_selected_version(registry, database, stamped) if is_new_and_whole else stamped

    return stamp_version


def _in_selected_version(
    registry: ContractRegistry, database: Database | None, signature: Signature
) -> Signature:
    """Downgraded as a call of its own would be, so that workers without the newer version can run it."""
    headers = signatures.headers_of(signature)
    contract = registry.selection(database, headers.task, EMBEDDED_SECONDS).contract
    if not isinstance(contract, TaskContract) or contract.selected in (headers.version, contract.last):
        return signature
    try:
        call = contract.write(Call(headers, signature.get("args") or (), signature.get("kwargs") or {}))
    except REFUSALS:
        # It is valid in its own version, so it can wait for a worker that has that.
        return signature
    if call.contract_headers.version == headers.version:
        return signature
    written = call.contract_headers.replace(continues=True)
    return signatures.with_call(signature, call._replace(contract_headers=written))


def stamp_map_version(
    registry: ContractRegistry, database: Database | None, name: str, kwargs: Mapping[str, Any]
) -> Mapping[str, Any]:
    target = signatures.map_target(kwargs)
    refuse_map(registry.tasks.get(target["task"]))
    if registry.is_plain(target["task"]):
        return kwargs
    stamped = _stamp_version(
        registry, database, target, [(args, {}, 0) for args in signatures.mapped_calls(name, kwargs)]
    )
    return kwargs if stamped is target else {**kwargs, "task": stamped}


def _stamp_version(
    registry: ContractRegistry,
    database: Database | None,
    signature: Signature,
    calls: list[tuple[Any, Any, int]],
) -> Signature:
    headers = signatures.headers_of(signature)
    if headers.continues or ENCRYPTED in (signature.get("options") or ()):
        return signature

    def check(contract: ResolvedContract | None) -> ContractHeaders:
        if contract is None:
            return headers
        for args, kwargs, supplied in calls:
            contract.check_partial(Call(headers, args, kwargs), supplied)
        return contract.complete(headers)

    checked, _ = registry.check_against_selected(database, headers.task, check, EMBEDDED_SECONDS)
    return (
        signature
        if checked.version is None
        else signatures.with_headers(signature, checked.replace(continues=True))
    )


def prepare_follow_ups(task: Any, request: Any) -> None:
    """Before a task runs, set the contract headers of the signatures that it will publish when it ends."""
    registry = ContractRegistry.of(task.app)

    def mark(signature: Signature, _: Supplied) -> Signature:
        # A signature that its producer did not stamp has no version. It must not get the current one.
        if signature["task"] in MAPS:
            target = signatures.map_target(signature["kwargs"])
            marked = mark(target, 0)
            return (
                signature
                if marked is target
                else {**signature, "kwargs": {**signature["kwargs"], "task": marked}}
            )
        if registry.is_plain(signature["task"]):
            return signature
        return signatures.change_headers(signature, lambda headers: headers.replace(continues=True))

    embedded = {field: getattr(request, field) for field in signatures.EMBEDDED}
    vars(request).update(signatures.rewrite_embedded(embedded, mark))
    sensitive = sensitive_of(task.app, request)
    if sensitive and sensitive.result:
        request.callbacks = signatures.inherit_sensitive_keys(request.callbacks, sensitive.result)
        request.chord = signatures.inherit_sensitive_keys(request.chord, sensitive.result)
        if request.chain:
            request.chain = [
                *request.chain[:-1],
                signatures.inherit_sensitive_keys(request.chain[-1], sensitive.result),
            ]


def replace(original: Any, task: Any, sig: Any) -> Any:
    """Wraps ``Task.replace``. The replacement's result becomes this task's, so it hides the same keys."""
    sensitive = sensitive_of(task.app, task.request)
    if sensitive and sensitive.result:
        hidden = Sensitive(result=sensitive.result)
        sig = signatures.rewrite_last(
            sig, lambda last: signatures.change_headers(last, lambda headers: headers.with_sensitive(hidden))
        )
        sig = maybe_signature(sig, app=task.app)
    return original(task, sig)
