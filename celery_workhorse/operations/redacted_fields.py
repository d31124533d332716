"""What an operator may see of a stored call, result or error. Everything that holds a value passes here."""

import contextlib
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from celery import states

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import BindingError, bind
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import VERSION, ContractHeaders
from celery_workhorse.contracts.pointers import split_pointer
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
    redact_call,
    redact_message,
    redact_signature,
)
from celery_workhorse.contracts.sensitive import Sensitive, as_pointer
from celery_workhorse.db import contracts, history
from celery_workhorse.db.history import Attempt
from celery_workhorse.message import TaskMessage, UndecodableError, decode
from celery_workhorse.operations import decoding
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.decoding import is_id
from celery_workhorse.operations.stored_rows import Content, Result, WithheldErrors
from celery_workhorse.operations.text import as_json, as_written

# Their text is this package's or Celery's own, and quotes no value.
_VALUE_FREE_ERRORS = {
    *("ContractConflictError", "ContractUnavailableError", "ContractValidationError", "MigrationError"),
    *("NotRegistered", "RedactedTaskError", "SizeLimitError", "TimeLimitExceeded", "WorkerLostError"),
    "DecryptionError",
}

# Not the others: an app's own header can hold a token that no contract names.
_HEADERS = ("retries", "eta", "expires", "root_id", "parent_id", "group", "origin")

_FOLLOWERS = {"chain": "chain", "chord": "chord", "callbacks": "callback", "errbacks": "errback"}

# A worker cuts a dead letter's error and traceback to this length.
_STORED_CHARACTERS = 64 * 1024

_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)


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


class Reader:
    """Reads the values of one task. Make a new one for each read: a key may be marked at any time."""

    def __init__(self, admin: Admin, task_id: str) -> None:
        self._admin, self._task_id = admin, task_id
        self._stored = admin.header_resolver()
        # The keys that were found in the task's arguments, of those that its parent's contract has marked.
        self._inherited = Sensitive()

    def call(self, task: str | None, envelope: str, body: bytes) -> Call:
        contract_headers = self._headers_of(task, envelope)
        headers: dict[str, Any] = {}
        try:
            message = TaskMessage.stored(envelope, body)
            headers = {name: value for name in _HEADERS if (value := message.headers.get(name)) is not None}
            if task is None:
                raise UndecodableError("It is not a call of a task.")
            if contract_headers is None:
                raise UndecodableError(
                    "Its contract headers are malformed, so any part of it may be sensitive."
                )
            parts = message.parts
        except UndecodableError as error:
            return Call(
                None, None, _payload_keys(contract_headers), str(error), decoding.showable(headers), []
            )
        self._inherit(message.fields.get("parent_id"), parts[0], parts[1])
        shown = redact_message(task, message.headers, parts, self._resolve)
        followers = [
            _follower(kind, signature)
            for field, kind in _FOLLOWERS.items()
            for signature in _tasks_in(shown["embedded"].get(field), backwards=field == "chain")
        ]
        payload, args = _named(contract_headers, shown["args"], shown["kwargs"])
        hidden = _payload_keys(self._resolve(contract_headers))
        return Call(payload, args, hidden, None, decoding.showable(headers), followers)

    def extended_call(self, result: Result) -> Call | None:
        """The arguments that ``result_extended`` keeps beside a result."""
        with contextlib.suppress(UndecodableError):
            meta = decoding.result_of(result.content_type, result.meta)
            if result.task and (meta.get("args") is not None or meta.get("kwargs") is not None):
                self._inherit(meta.get("parent_id"), meta.get("args"), meta.get("kwargs"))
                return self._bare_call(result.task, None, meta.get("args"), meta.get("kwargs"))
        return None

    def recorded_call(self, attempt: Attempt) -> Call | None:
        """The arguments in the history. They may have keys that were marked a moment ago."""
        with contextlib.suppress(UndecodableError):
            if attempt.arguments:
                args, kwargs = decode(attempt.arguments, "application/json", None, None, None)
                self._inherit(attempt.parent_id, args, kwargs)
                return self._bare_call(attempt.task, {VERSION: attempt.contract_version}, args, kwargs)
        return None

    def unsent_call(self, signature: signatures.Signature) -> Call:
        """A later step's own arguments. They are not named, as a result may yet be put before them."""
        with contextlib.suppress(ContractValidationError, *decoding.MALFORMED):
            shown = redact_signature(signature, self._resolve)
            hidden = _payload_keys(self._resolve(signatures.headers_of(signature)))
            return Call(
                decoding.showable(shown["kwargs"]), decoding.showable(shown["args"]), hidden, None, {}, []
            )
        return Call(None, None, [], "Its signature is malformed, so any part of it may be sensitive.", {}, [])

    def outcome(self, task: str | None, envelope: str | None, result: Result) -> Outcome:
        """Read the call first: an error may quote a key that was found there."""
        return _outcome(result, self._headers_of(task, envelope))

    def failure(self, task: str | None, letter: Content) -> Failure:
        """Read the call first, as for ``outcome``."""
        error, traceback = _failure(letter.error, letter.traceback, self._headers_of(task, letter.envelope))
        error = _marked_if_cut(error)
        return Failure(error and as_written(error), _marked_if_cut(traceback))

    def passed_on(self, outcome: Outcome, failed_tasks: Iterable[str]) -> Outcome:
        """A step that never ran has the error of one before it, which may quote that task's keys."""
        shown = Failure(outcome.error, outcome.traceback)
        for task in failed_tasks:
            if (failure := _failure(*shown, self._headers_of(task, None))) != shown:
                return outcome._replace(**failure._asdict())
        return outcome

    def _resolve(self, contract_headers: ContractHeaders) -> ContractHeaders:
        return self._stored(contract_headers).with_sensitive(self._inherited)

    def _headers_of(self, task: str | None, envelope: str | None) -> ContractHeaders | None:
        """None if there is no telling which keys are sensitive."""
        try:
            headers = TaskMessage.stored(envelope).headers if envelope is not None else None
            return self._resolve(ContractHeaders.read(task or "", headers))
        except (UndecodableError, ContractValidationError):
            return None

    def _bare_call(self, task: str, fields: dict[str, Any] | None, args: Any, kwargs: Any) -> Call:
        contract_headers = self._resolve(ContractHeaders.read(task, fields))
        args, kwargs = redact_call(task, fields, args, kwargs, self._resolve)
        payload, args = _named(contract_headers, list(args), dict(kwargs))
        return Call(payload, args, _payload_keys(contract_headers), None, {}, [])

    def _inherit(self, parent_id: object, args: Any, kwargs: Any) -> None:
        """An argument may be another task's result, with keys that were marked after it was passed on."""
        if not (parent_id and isinstance(args, list | tuple) and isinstance(kwargs, dict)):
            return
        values = decoding.showable([*args, *kwargs.values()])
        # A list may have the results of a chord's members, of which only the last is the parent.
        is_clear = is_id(parent_id) and parent_id != self._task_id and list not in map(type, values)
        parents = history.attempts_of(self._admin.database, str(parent_id), 100) if is_clear else []
        tasks = {attempt.task for attempt in parents}
        if not tasks or any(task.startswith("celery.") for task in tasks):
            tasks = {policy.task for policy in contracts.read_all(self._admin.database)}
        marked = {key for task in tasks for key in self._stored(ContractHeaders(task)).sensitive.result}
        found = (
            key
            for key in marked
            if as_json(Sensitive(inherited=frozenset([key])).redact_call(None, values, {})[0])
            != as_json(values)
        )
        self._inherited = Sensitive(inherited=frozenset(found))


def withheld_errors(admin: Admin) -> WithheldErrors:
    """The rule of ``_failure``, for a search in the database."""
    policies = [policy for policy in contracts.read_all(admin.database) if policy.sensitive]
    tasks = [policy.task for policy in policies]
    tasks += [name for name, task in contracts.previous_names(admin.database).items() if task in tasks]
    steps = (split_pointer(as_pointer(key)) for policy in policies for key in policy.sensitive.result)
    # A key with no name that a body is sure to spell out, such as /0, is taken to be in every one.
    names = {next((step for step in reversed(key) if _NAME.fullmatch(step)), "") for key in steps}
    return WithheldErrors([*tasks, *WRAPPER_TASKS], sorted(names), sorted(_VALUE_FREE_ERRORS))


def _marked_if_cut(text: str | None) -> str | None:
    return (
        text if text is None or len(text) < _STORED_CHARACTERS else f"{text}… (cut: the rest was not stored)"
    )


def _outcome(result: Result, contract_headers: ContractHeaders | None) -> Outcome:
    """Stored results are redacted already, but not of keys that were marked later."""
    hidden = sorted(contract_headers.sensitive.result) if contract_headers else []
    blank = Outcome(result.state, result.stored_at, None, hidden, None, None, None)
    try:
        meta = decoding.result_of(result.content_type, result.meta)
    except UndecodableError as error:
        return blank._replace(unreadable=str(error))
    value = meta.get("result")
    if result.state in states.EXCEPTION_STATES:
        error_text, traceback = _failure(_error_text(value), meta.get("traceback"), contract_headers)
        return blank._replace(error=error_text and as_written(error_text), traceback=traceback)
    if contract_headers is None:
        return blank._replace(unreadable="There is no telling which of its keys are sensitive.")
    redact = (
        contract_headers.sensitive.redact_result
        if result.state == states.SUCCESS
        else contract_headers.sensitive.redact_progress
    )
    # A step may return the result that it was given.
    (value,), _ = Sensitive(inherited=contract_headers.sensitive.inherited).redact_call(None, [value], {})
    return blank._replace(value=decoding.showable(redact(value)))


def _failure(error: str | None, traceback: object, contract_headers: ContractHeaders | None) -> Failure:
    """A worker that did not know of a sensitive key, or knew of none yet, stored the error as it was."""
    whole = Failure(error, traceback if isinstance(traceback, str) else None)
    if error is None or (
        contract_headers is not None
        and not contract_headers.sensitive
        and contract_headers.task not in WRAPPER_TASKS
    ):
        return whole
    kind = re.match(r"(\w+)[(;]", error, re.ASCII)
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
