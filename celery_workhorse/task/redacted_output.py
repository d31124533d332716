"""Removes sensitive keys from logs, events, ``inspect``, signatures' reprs and stored results."""

import functools
from collections.abc import Mapping
from typing import Any

from celery import states
from kombu.utils.functional import reprcall

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import LABEL, VERSION, ContractHeaders
from celery_workhorse.contracts.redaction import by_key
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
    for_own_arguments,
    named_secrets,
    redact_call,
    redact_with_headers,
)
from celery_workhorse.contracts.redaction.secrets import NOTE
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.db import settings
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.task import reprs
from celery_workhorse.task.call_secrets import noted_secrets, running_secrets, secrets_of
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.task.requests import redacted_call, sensitive_of
from celery_workhorse.upstream.observers import set_reprs
from celery_workhorse.upstream.running import running_task


def fields_of_message(message: Any) -> Mapping[str, Any]:
    """A worker without this package publishes a signature's options as properties."""
    headers: Mapping[str, Any] = message.headers or {}
    if LABEL not in headers and LABEL in (message.properties or ()):
        properties: Mapping[str, Any] = message.properties
        return properties
    return headers


def redact_request(request: Any) -> None:
    """Complete the contract headers in the worker's main process, which has read the stored contract."""
    message, own_fields = request.message, request.request_dict
    name, fields = request.type, fields_of_message(message)
    registry = ContractRegistry.of(request.app)
    try:
        sent = ContractHeaders.read(name, fields)
    except ContractValidationError:
        own_fields.update({field: fields.get(field) for field in (VERSION, LABEL)})
        set_reprs(request, reprs.headers_for(request.app, (), {}))
        return
    completed = registry.with_contract(sent)
    if completed.are_worth_sending:
        own_fields.update(completed.fields)
    seen, args, kwargs = registry.with_names(completed), request.args, request.kwargs
    was_checked = reprs.CHECKSUM in own_fields
    are_own = reprs.are_own(request.app, own_fields, seen, args, kwargs)
    if are_own and was_checked:
        return
    redacted_by_producer = fields is message.headers and sent.sensitive.covers(completed.sensitive)
    if name in WRAPPER_TASKS or not redacted_by_producer or named_secrets(seen, args, kwargs):
        shown = redact_with_headers(seen, args, kwargs, registry.resolve)
        set_reprs(request, reprs.rewritten(request.app, shown, own=are_own))
    elif not was_checked:
        own_fields[reprs.CHECKSUM] = reprs.OWN if are_own else reprs.checksum(own_fields)


def request_info(original: Any, request: Any, safe: bool = False) -> Any:
    """Wraps ``Request.info``, which is what ``inspect`` reports about a task."""
    info = original(request, safe)
    if not safe:
        resolve = ContractRegistry.of(request.app).resolve
        args, kwargs = redact_call(request.type, request.request_dict, request.args, request.kwargs, resolve)
        info.update(args=list(args), kwargs=kwargs)
    return info


def result_repr(saferepr: Any, result: Any, maxlen: int | None = None) -> str:
    """The tracer makes one repr of a result, for both its log line and the ``task-succeeded`` event."""
    task = running_task()
    if sensitive := sensitive_of(task.app, task.request):
        result = by_key.remove_from_result(sensitive, result)
    secrets = secrets_of(task.app, task.request)
    # An object's own repr may quote a secret too.
    return secrets.texts.cut(str(saferepr(secrets.redact(result), maxlen)))


def store_result(
    original: Any,
    backend: Any,
    task_id: str,
    result: Any,
    state: str,
    traceback: Any = None,
    request: Any = None,
    **options: Any,
) -> Any:
    # A subclass's method is wrapped as well as its base's, so the request may have been redacted already.
    if not hasattr(request, "__dict__") or getattr(request, "workhorse_redacted", None):
        return original(backend, task_id, result, state, traceback=traceback, request=request, **options)
    sensitive, secrets = sensitive_of(backend.app, request), secrets_of(backend.app, request)
    if sensitive and state == states.SUCCESS:
        result = by_key.remove_from_result(sensitive, result)
    elif sensitive and not isinstance(result, BaseException):
        result = by_key.remove_from_progress(sensitive, result)
    changes: dict[str, Any] = {}
    is_running = noted_secrets(request) is not None
    if sensitive is not None or secrets.has_match or (not is_running and getattr(request, "task", None)):
        changes.update(redacted_call(backend.app, request)._asdict())
    if secrets.hides_arguments and is_our_backend(backend):
        changes.update(args=(), kwargs={})
    if not is_running:
        # A step that a failure has cut off gets the error of the task that is ending.
        secrets = secrets._replace(texts=secrets.texts | running_secrets().texts)
    if note := secrets.note_on([result, traceback, getattr(result, "args", None) if secrets.texts else None]):
        changes[NOTE] = note
    if changes:
        fields = vars(request)
        # This copies the request at a tenth of the cost of copy.copy.
        request = object.__new__(type(request))
        vars(request).update(fields, **changes, workhorse_redacted=True)
    return original(backend, task_id, result, state, traceback=traceback, request=request, **options)


def signature_repr(original: Any, signature: Any, /, *args: Any, **kwargs: Any) -> str:
    if not hides_arguments(signature.app, signature):
        return str(original(signature, *args, **kwargs))
    if signature.task in signatures.MAPS:
        # Redacting the items would use up a generator.
        return f"{signature.task}({signatures.map_target(signature.kwargs)['task']}, ...)"
    shown = redact_call(
        signature.task,
        signature.options,
        (*args, *signature.args),
        {**signature.kwargs, **kwargs},
        functools.partial(_with_declared_contract, signature.app),
        supplied=0 if signature.immutable else None,
    )
    return str(reprcall(signature.task, *shown))


def hides_arguments(app: Any, signature: signatures.Signature) -> bool:
    """Whether the repr of a task's signature, or of a map, may leave something out."""
    try:
        args, kwargs = signature.get("args") or (), signature.get("kwargs") or {}
        is_map = signature["task"] in signatures.MAPS
        if is_map:
            # Searching the items of a generator would use it up.
            args = [kwargs["it"] if type(kwargs["it"]) in (list, tuple) else None]
            signature, kwargs = signatures.map_target(kwargs), {}
        headers = _with_declared_contract(app, signatures.headers_of(signature))
        own = for_own_arguments(headers, len(args), 0 if signature.get("immutable") and not is_map else None)
        return bool(headers.sensitive or named_secrets(own, args, kwargs))
    except (ContractValidationError, KeyError):
        return signature["task"] not in signatures.MAPS


def _with_declared_contract(app: Any, contract_headers: ContractHeaders) -> ContractHeaders:
    """Complete the headers of a signature that was made from a name, but never by finalizing the app."""
    contract = (
        ContractRegistry.of(app).declared(contract_headers.task)
        if contract_headers.version is None and app.finalized
        else None
    )
    if contract is not None:
        contract_headers = contract.complete(contract_headers)
    if contract_headers.positional_names is None and app.finalized:
        names = ContractRegistry.of(app).parameters_of(contract_headers.task)
        contract_headers = contract_headers.replace(argument_names=names)
    # Not the registry's, which would keep them, and the app may still be changing its settings.
    patterns = settings.sensitive_keys(app.conf if app.configured else {})
    return contract_headers.with_sensitive(Sensitive(names=patterns))
