"""What an operator may see of a stored call, result or error. Everything that holds a value passes here."""

import contextlib
import re
from datetime import datetime
from typing import Any, NamedTuple

from celery import states

from celery_workhorse.admin import decoding
from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import BindingError, bind
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import VERSION, ContractHeaders
from celery_workhorse.contracts.redaction import WRAPPER_TASKS, HeaderResolver, redact_call, redact_message
from celery_workhorse.message import TaskMessage, UndecodableError, decode
from celery_workhorse.store.admin.tasks import Result
from celery_workhorse.store.history import Attempt

# Their text is this package's or Celery's own, and quotes no value.
_VALUE_FREE_ERRORS = {
    *("ContractConflictError", "ContractUnavailableError", "ContractValidationError", "MigrationError"),
    *("NotRegistered", "RedactedTaskError", "SizeLimitError", "TimeLimitExceeded", "WorkerLostError"),
    "DecryptionError",
}

# Not the others: an app's own header can hold a token that no contract names.
_HEADERS = ("retries", "eta", "expires", "root_id", "parent_id", "group", "origin")

_FOLLOWERS = {"chain": "chain", "chord": "chord", "callbacks": "callback", "errbacks": "errback"}


class Follower(NamedTuple):
    """A task that the message carries along, to be sent when its own has ended."""

    kind: str
    task: str
    id: Any
    version: Any


class Call(NamedTuple):
    # The arguments by name, and those positional ones that nothing names. None if unreadable.
    payload: dict[str, Any] | None
    args: list[Any] | None
    hidden_keys: list[str]
    unreadable: str | None
    headers: dict[str, Any]
    followers: list[Follower]


class Outcome(NamedTuple):
    state: str
    stored_at: datetime
    value: Any
    hidden_keys: list[str]
    unreadable: str | None
    error: str | None
    traceback: str | None


class Failure(NamedTuple):
    error: str | None
    traceback: str | None


def headers_of(task: str | None, envelope: str | None, resolve: HeaderResolver) -> ContractHeaders | None:
    """None if there is no telling which keys are sensitive."""
    try:
        headers = TaskMessage.stored(envelope).headers if envelope is not None else None
        return resolve(ContractHeaders.read(task or "", headers))
    except (UndecodableError, ContractValidationError):
        return None


def call(task: str | None, envelope: str, body: bytes, resolve: HeaderResolver) -> Call:
    contract_headers = headers_of(task, envelope, resolve)
    headers: dict[str, Any] = {}
    try:
        message = TaskMessage.stored(envelope, body)
        headers = {name: value for name in _HEADERS if (value := message.headers.get(name)) is not None}
        if task is None:
            raise UndecodableError("It is not a call of a task.")
        if contract_headers is None:
            raise UndecodableError("Its contract headers are malformed, so any part of it may be sensitive.")
        parts = message.parts
    except UndecodableError as error:
        return Call(None, None, _payload_keys(contract_headers), str(error), decoding.showable(headers), [])
    shown = redact_message(task, message.headers, parts, resolve)
    followers = [
        _follower(kind, signature)
        for field, kind in _FOLLOWERS.items()
        for signature in _tasks_in(shown["embedded"].get(field), backwards=field == "chain")
    ]
    payload, args = _named(contract_headers, shown["args"], shown["kwargs"])
    return Call(payload, args, _payload_keys(contract_headers), None, decoding.showable(headers), followers)


def extended_call(result: Result, resolve: HeaderResolver) -> Call | None:
    """The arguments that ``result_extended`` keeps beside a result."""
    with contextlib.suppress(UndecodableError):
        meta = decoding.result_of(result.content_type, result.meta)
        if result.task and (meta.get("args") is not None or meta.get("kwargs") is not None):
            return _bare_call(result.task, None, meta.get("args"), meta.get("kwargs"), resolve)
    return None


def recorded_call(attempt: Attempt, resolve: HeaderResolver) -> Call | None:
    """The arguments in the history. They may have keys that were marked a moment ago."""
    with contextlib.suppress(UndecodableError):
        if attempt.arguments:
            args, kwargs = decode(attempt.arguments, "application/json", None, None, None)
            return _bare_call(attempt.task, {VERSION: attempt.contract_version}, args, kwargs, resolve)
    return None


def _bare_call(
    task: str, fields: dict[str, Any] | None, args: Any, kwargs: Any, resolve: HeaderResolver
) -> Call:
    contract_headers = resolve(ContractHeaders.read(task, fields))
    args, kwargs = redact_call(task, fields, args, kwargs, resolve)
    payload, args = _named(contract_headers, list(args), dict(kwargs))
    return Call(payload, args, _payload_keys(contract_headers), None, {}, [])


def outcome(result: Result, contract_headers: ContractHeaders | None) -> Outcome:
    """Stored results are redacted already, but not of keys that were marked later."""
    hidden = sorted(contract_headers.sensitive.result) if contract_headers else []
    blank = Outcome(result.state, result.stored_at, None, hidden, None, None, None)
    try:
        meta = decoding.result_of(result.content_type, result.meta)
    except UndecodableError as error:
        return blank._replace(unreadable=str(error))
    value = meta.get("result")
    if result.state in states.EXCEPTION_STATES:
        error_text, traceback = failure(_error_text(value), meta.get("traceback"), contract_headers)
        return blank._replace(error=error_text, traceback=traceback)
    if contract_headers is None:
        return blank._replace(unreadable="There is no telling which of its keys are sensitive.")
    redact = (
        contract_headers.sensitive.redact_result
        if result.state == states.SUCCESS
        else contract_headers.sensitive.redact_progress
    )
    return blank._replace(value=decoding.showable(redact(value)))


def failure(error: str | None, traceback: object, contract_headers: ContractHeaders | None) -> Failure:
    """A worker that did not know of a sensitive key, or knew of none yet, stored the error as it was."""
    whole = Failure(error, traceback if isinstance(traceback, str) else None)
    if error is None or (
        contract_headers is not None
        and not contract_headers.sensitive
        and contract_headers.task not in WRAPPER_TASKS
    ):
        return whole
    kind = re.match(r"(\w+)\(", error, re.ASCII)
    if kind and kind[1] in _VALUE_FREE_ERRORS:
        # The traceback of any other may go on to the error that caused it.
        return whole if kind[1] == "RedactedTaskError" else Failure(error, None)
    return Failure(
        f"{kind[1] if kind else 'An error'}; its text is withheld, as it may quote a sensitive key.", None
    )


def _error_text(stored: Any) -> str | None:
    if not isinstance(stored, dict):
        return None
    message = stored.get("exc_message")
    parts = list(message) if isinstance(message, list | tuple) else [message]
    kind = str(stored.get("exc_type"))
    # The rest is the stack, which the traceback has.
    parts = parts[:1] if kind == "RedactedTaskError" else parts
    return f"{kind}({', '.join(map(repr, decoding.showable(parts)))})"


def _payload_keys(contract_headers: ContractHeaders | None) -> list[str]:
    return (
        sorted(contract_headers.sensitive.payload | contract_headers.sensitive.inherited)
        if contract_headers
        else []
    )


def _named(
    contract_headers: ContractHeaders, args: list[Any], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], list[Any]]:
    with contextlib.suppress(BindingError):
        args, kwargs = [], bind(contract_headers.parameters, args, kwargs)
    return decoding.showable(kwargs), decoding.showable(args)


def _tasks_in(value: Any, *, backwards: bool) -> list[signatures.Signature]:
    """Celery stores the rest of a chain with its last step first."""
    return list(signatures.tasks_in(value[::-1] if backwards and isinstance(value, list) else value))


def _follower(kind: str, signature: signatures.Signature) -> Follower:
    options = signature["options"]
    task_id, version = (decoding.showable(options.get(name)) for name in ("task_id", "contract_version"))
    return Follower(kind, signature["task"], task_id, version)
