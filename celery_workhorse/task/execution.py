"""Running a contracted task: migration before it, and the check of its result after it.

These surround the methods of each task's own class, so they hold whatever its bases override.
"""

import functools
from collections.abc import Callable
from typing import Any

from celery import Task, current_task
from celery.exceptions import Retry
from kombu import serialization

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError, MigrationError, SizeLimitError
from celery_workhorse.contracts.headers import LABEL
from celery_workhorse.contracts.redaction.by_key import remove_from_result
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.task_contract import MigratedCall, TaskContract
from celery_workhorse.task import previous_names
from celery_workhorse.task.decryption import decrypt_request, decrypted_signature
from celery_workhorse.task.instances import flat_result
from celery_workhorse.task.registry import DECLARED, ContractRegistry
from celery_workhorse.task.requests import ContractCall, call_of
from celery_workhorse.task.task_errors import retry_attempt, with_redacted_errors
from celery_workhorse.upstream.wrapping import surround

# For each hook, the position of ``args`` among its arguments; ``kwargs`` comes next.
_HOOKS = {"on_success": 2, "on_retry": 2, "on_failure": 2, "after_return": 3}

# The key under which a request keeps the error of ``before_start`` until the task is called.
_START_ERROR = "_start_error"


def enforce_on(cls: Any) -> None:
    surround(cls, "before_start", _before_start)
    surround(cls, "__call__", _call)
    for name, position in _HOOKS.items():
        if getattr(cls, name) is not getattr(Task, name):
            surround(cls, name, functools.partial(_hook, position))


def contract_of(task: Any) -> TaskContract:
    contract: TaskContract = ContractRegistry.of(task.app).declared(task.name) or getattr(task, DECLARED)
    return contract


def _redacting_errors(task: Any, call: Call, action: Callable[[], Any]) -> Any:
    return with_redacted_errors(task, action) if call.contract_headers.sensitive else action()


def _before_start(before_start: Any, task: Any, args: Any, kwargs: Any) -> Any:
    request = task.request
    if request.called_directly or request.workhorse_attempt is not None:
        return before_start(*args, **kwargs)
    try:
        _start(before_start, task, request)
    except Exception as error:
        # Sentry and its like watch only the call that comes next. Celery treats an error from either alike.
        vars(request)[_START_ERROR] = error
    return None


def _start(before_start: Any, task: Any, request: Any) -> None:
    sent, contract = decrypt_request(task), contract_of(task)
    if sent is None or sent.contract_headers.task != task.name:
        sent = call_of(task.name, request)
    call = Call(contract.as_sent(sent.contract_headers), sent.args, sent.kwargs, sent.original)

    def start() -> None:
        accepted = contract.accept(call)
        attempt = request.workhorse_attempt = ContractCall(contract, call, accepted, request.is_eager)
        request.args, request.kwargs = accepted.args, accepted.kwargs
        before_start(request.id, accepted.args, accepted.kwargs)
        attempt.due = True

    _redacting_errors(task, call, start)


def _hook(position: int, hook: Any, task: Any, args: Any, kwargs: Any) -> Any:
    attempt: ContractCall | None = task.request.workhorse_attempt
    if attempt is not None and len(args) > position + 1:
        args = (*args[:position], attempt.accepted.args, attempt.accepted.kwargs, *args[position + 2 :])
    if (attempt.call.contract_headers if attempt else contract_of(task)).sensitive:
        return with_redacted_errors(task, lambda: hook(*args, **kwargs))
    return hook(*args, **kwargs)


def _call(function: Any, task: Any, args: Any, kwargs: Any) -> Any:
    attempt: ContractCall | None = task.request.workhorse_attempt
    if attempt is not None and attempt.due:
        attempt.due = False
        return _redacting_errors(task, attempt.call, lambda: _attempt(function, task, attempt))
    if _START_ERROR in vars(task.request):
        raise vars(task.request).pop(_START_ERROR)
    if current_task and current_task.name in signatures.MAPS and not current_task.request.workhorse_mapping:
        return _call_for_map(function, task, current_task.request, args)
    return function(*args, **kwargs)


def _result_of(function: Any, task: Any, contract: TaskContract, accepted: MigratedCall) -> Any:
    args, kwargs = contract.arguments_for(accepted)
    return flat_result(task, contract, function(*args, **kwargs))


def _attempt(function: Any, task: Any, attempt: ContractCall) -> Any:
    accepted = attempt.accepted
    result = _result_of(function, task, attempt.contract, accepted)
    if isinstance(result, Retry):
        raise result
    try:
        result = attempt.contract.deliver(result, accepted.result_version, attempt.call.contract_headers)
    except (ContractValidationError, MigrationError, SizeLimitError) as error:
        failure = error
    else:
        if attempt.is_eager and not task.request.ignore_result and task.app.conf.result_backend:
            # Raises what a worker's result backend would.
            stored = remove_from_result(attempt.call.contract_headers.sensitive, result)
            serialization.dumps(stored, task.app.conf.result_serializer)
        return result
    if attempt.retry is not None:
        # After retry(throw=False) the next attempt is on its way already.
        raise attempt.retry
    return retry_attempt(task, failure)


def checked_result(task: Any, result: Any) -> Any:
    """The result of the running task as its caller is to get it. Raises if its contract refuses it."""
    attempt: ContractCall | None = task.request.workhorse_attempt
    if attempt is None:
        return result
    flat = flat_result(task, attempt.contract, result)
    return attempt.contract.deliver(flat, attempt.accepted.result_version, attempt.call.contract_headers)


def _call_for_map(function: Any, task: Any, map_request: Any, args: Any) -> Any:
    """``map``, ``starmap`` and ``chunks`` call their task directly, with the arguments of its version."""
    target = signatures.map_target(map_request.kwargs)
    if target["task"] != task.name and target["task"] not in previous_names.names_of(task):
        return function(*args)
    map_request.workhorse_mapping = True
    try:
        return _call_directly(function, task, Call(signatures.headers_of(target), args, {}))
    finally:
        map_request.workhorse_mapping = False


def call_signature(original: Any, signature: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Signature.__call__``, by which Celery runs an errback that takes the request and the error."""
    signature = decrypted_signature(signature)
    if LABEL in signature.options and getattr(signature.type, DECLARED, None) is not None:
        headers = signatures.headers_of(signature)
        if headers.continues:
            args, kwargs = ((), {}) if signature.immutable else (args, kwargs)
            call = Call(headers, (*args, *signature.args), {**signature.kwargs, **kwargs})
            return _call_directly(signature.type, signature.type, call, len(args))
    return original(signature, *args, **kwargs)


def _call_directly(function: Any, task: Any, call: Call, supplied: int = 0) -> Any:
    is_eager = task.app.conf.task_always_eager or (current_task and current_task.request.is_eager)
    if call.contract_headers.parameters is None and not is_eager:
        # Only a worker's main process has read the stored order, and this call did not pass through it.
        registry = ContractRegistry.of(task.app)
        registry.selection(registry.database, task.name)
    contract = contract_of(task)
    call = call._replace(contract_headers=contract.as_sent(call.contract_headers))

    def run() -> Any:
        accepted = contract.accept(call, supplied)
        result = _result_of(function, task, contract, accepted)
        return contract.deliver(result, accepted.result_version, call.contract_headers)

    return _redacting_errors(task, call, run)
