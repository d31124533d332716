"""Signatures that travel inside a message, to be published later and by other code.

At the first publish each is checked, and sealed with its version. A worker then publishes it as it is.
"""

from collections.abc import Mapping
from typing import Any

from celery.canvas import maybe_signature

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import Label
from celery_workhorse.contracts.resolved_contract import Call, KnownContract
from celery_workhorse.contracts.sensitive import Keys, Sensitive
from celery_workhorse.contracts.signatures import MAPS, Signature, Supplied, Visitor
from celery_workhorse.store.database import Database
from celery_workhorse.task.registry import EMBEDDED_SECONDS, Catalog
from celery_workhorse.task.requests import sensitive_of


def sealer(catalog: Catalog, database: Database | None) -> Visitor:
    def seal(signature: Signature, supplied: Supplied) -> Signature:
        args, kwargs = signature.get("args") or (), signature.get("kwargs") or {}
        if signature["task"] in MAPS:
            sealed = seal_map(catalog, database, signature["task"], kwargs)
            return signature if sealed is kwargs else {**signature, "kwargs": sealed}
        return _seal(catalog, database, signature, [] if supplied is None else [(args, kwargs, supplied)])

    return seal


def seal_map(
    catalog: Catalog, database: Database | None, name: str, kwargs: Mapping[str, Any]
) -> Mapping[str, Any]:
    target = signatures.map_target(kwargs)
    if catalog.is_plain(target["task"]):
        return kwargs
    sealed = _seal(
        catalog, database, target, [(args, {}, 0) for args in signatures.mapped_calls(name, kwargs)]
    )
    return kwargs if sealed is target else {**kwargs, "task": sealed}


def _seal(
    catalog: Catalog, database: Database | None, signature: Signature, calls: list[tuple[Any, Any, int]]
) -> Signature:
    label = signatures.label_of(signature)
    if label.continues:
        return signature

    def check(contract: KnownContract | None) -> Label:
        if contract is None:
            return label
        for args, kwargs, supplied in calls:
            contract.check_partial(Call(label, args, kwargs), supplied)
        return contract.complete(label)

    checked, _ = catalog.consult(database, label.task, check, EMBEDDED_SECONDS)
    return (
        signature if checked.version is None else signatures.labelled(signature, checked.but(continues=True))
    )


def hand_on(task: Any, request: Any) -> None:
    """Prepare what a task that is about to run will publish when it ends."""
    catalog = Catalog.of(task.app)

    def mark(signature: Signature, _: Supplied) -> Signature:
        # One that its producer did not seal has no version, and must not pass for a call by today's code.
        if signature["task"] in MAPS:
            target = signatures.map_target(signature["kwargs"])
            marked = mark(target, 0)
            return (
                signature
                if marked is target
                else {**signature, "kwargs": {**signature["kwargs"], "task": marked}}
            )
        if catalog.is_plain(signature["task"]):
            return signature
        return _relabel(signature, lambda label: label.but(continues=True))

    embedded = {field: getattr(request, field) for field in signatures.EMBEDDED}
    vars(request).update(signatures.rewrite_embedded(embedded, mark))
    sensitive = sensitive_of(task.app, request)
    if sensitive and sensitive.result:
        request.callbacks = feed(request.callbacks, sensitive.result)
        request.chord = feed(request.chord, sensitive.result)
        if request.chain:
            request.chain = [*request.chain[:-1], feed(request.chain[-1], sensitive.result)]


def feed(signature: Any, keys: Keys) -> Any:
    """Tell the tasks that will get a result which of its keys are sensitive."""
    inherited = Sensitive(inherited=keys)
    return signatures.rewrite_first(
        signature,
        lambda task: task if task.get("immutable") else _relabel(task, lambda label: label.hiding(inherited)),
    )


def replace(original: Any, task: Any, sig: Any) -> Any:
    """Wraps ``Task.replace``. The replacement's result becomes this task's, so it hides the same keys."""
    sensitive = sensitive_of(task.app, task.request)
    if sensitive and sensitive.result:
        hidden = Sensitive(result=sensitive.result)
        sig = signatures.rewrite_last(sig, lambda last: _relabel(last, lambda label: label.hiding(hidden)))
        sig = maybe_signature(sig, app=task.app)
    return original(task, sig)


def _relabel(signature: Signature, change: Any) -> Signature:
    try:
        label = signatures.label_of(signature)
    except ContractValidationError:
        # It is refused when it is published; the others must still get their labels.
        return signature
    return signatures.labelled(signature, change(label))
