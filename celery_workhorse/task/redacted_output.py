"""Removes sensitive keys from logs, events, ``inspect``, signatures' reprs and stored results."""

import functools
from collections.abc import Mapping
from typing import Any

from celery import states
from kombu.utils.functional import reprcall

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import LABEL, VERSION, ContractHeaders
from celery_workhorse.contracts.redaction.calls import WRAPPER_TASKS, redact_call, redact_with_headers
from celery_workhorse.task.registry import DECLARED, ContractRegistry
from celery_workhorse.task.requests import redacted_call, sensitive_of
from celery_workhorse.upstream.observers import set_reprs
from celery_workhorse.upstream.running import running_task
from celery_workhorse.upstream.sending import represent


def fields_of_message(message: Any) -> Mapping[str, Any]:
    """A worker without this package publishes a signature's options as properties."""
    headers: Mapping[str, Any] = message.headers or {}
    if LABEL not in headers and LABEL in (message.properties or ()):
        properties: Mapping[str, Any] = message.properties
        return properties
    return headers


def redact_request(request: Any) -> None:
    """Complete the contract headers in the worker's main process, which has read the stored contract."""
    message = request.message
    name, fields = request.type, fields_of_message(message)
    if not (LABEL in fields or name in WRAPPER_TASKS or getattr(request.task, DECLARED, None)):
        return
    resolve = ContractRegistry.of(request.app).resolve
    try:
        sent = ContractHeaders.read(name, fields)
    except ContractValidationError:
        request.request_dict.update({field: fields.get(field) for field in (VERSION, LABEL)})
        set_reprs(request, "()", "{}")
        return
    contract_headers = resolve(sent)
    if contract_headers.version is not None or contract_headers.sensitive:
        request.request_dict.update(contract_headers.fields)
    redacted_by_producer = fields is message.headers and sent.sensitive.covers(contract_headers.sensitive)
    if name in WRAPPER_TASKS or not redacted_by_producer:
        shown = redact_with_headers(contract_headers, request.args, request.kwargs, resolve)
        set_reprs(request, *represent(request.app, *shown))


def request_info(original: Any, request: Any, safe: bool = False) -> Any:
    """Wraps ``Request.info``, which is what ``inspect`` reports about a task."""
    info = original(request, safe)
    if not safe and (LABEL in request.request_dict or request.type in WRAPPER_TASKS):
        resolve = ContractRegistry.of(request.app).resolve
        args, kwargs = redact_call(request.type, request.request_dict, request.args, request.kwargs, resolve)
        info.update(args=list(args), kwargs=kwargs)
    return info


def result_repr(saferepr: Any, result: Any, maxlen: int | None = None) -> str:
    """The tracer makes one repr of a result, for both its log line and the ``task-succeeded`` event."""
    task = running_task()
    if sensitive := sensitive_of(task.app, task.request):
        result = sensitive.redact_result(result)
    return str(saferepr(result, maxlen))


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
    sensitive = None if getattr(request, "workhorse_redacted", None) else sensitive_of(backend.app, request)
    if sensitive is not None:
        if state == states.SUCCESS:
            result = sensitive.redact_result(result)
        elif not isinstance(result, BaseException):
            result = sensitive.redact_progress(result)
        args, kwargs = redacted_call(backend.app, request)
        fields = vars(request)
        # This copies the request at a tenth of the cost of copy.copy.
        request = object.__new__(type(request))
        vars(request).update(fields, args=args, kwargs=kwargs, workhorse_redacted=True)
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
        if signature["task"] in signatures.MAPS:
            signature = signatures.map_target(signature["kwargs"])
        return bool(_with_declared_contract(app, signatures.headers_of(signature)).sensitive)
    except (ContractValidationError, KeyError):
        return signature["task"] not in signatures.MAPS


def _with_declared_contract(app: Any, contract_headers: ContractHeaders) -> ContractHeaders:
    """Complete the headers of a signature that was made from a name, but never by finalizing the app."""
    contract = (
        ContractRegistry.of(app).declared(contract_headers.task)
        if contract_headers.version is None and app.finalized
        else None
    )
    return contract_headers if contract is None else contract.complete(contract_headers)
