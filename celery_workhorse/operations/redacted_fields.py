"""What an operator may see of a stored call, result or error. Everything that holds a value passes here."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from celery import states

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import BindingError, bind
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import ARGUMENT_NAMES, IMPORTED, LABEL, VERSION, ContractHeaders
from celery_workhorse.contracts.pointers import split_pointer
from celery_workhorse.contracts.redaction import by_key, by_name
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
    for_own_arguments,
    redact_call,
    redact_message,
    redact_signature,
)
from celery_workhorse.contracts.redaction.secrets import NO_SECRETS, Secrets
from celery_workhorse.contracts.redaction.texts import NO_TEXTS
from celery_workhorse.contracts.sensitive import Sensitive, as_pointer
from celery_workhorse.contracts.sensitive_names import names_matching
from celery_workhorse.db import contracts, history
from celery_workhorse.db.history import RecordedAttempt
from celery_workhorse.message import TaskMessage, UndecodableError, decode
from celery_workhorse.operations import decoding
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.decoding import is_id
from celery_workhorse.operations.redacted_outcomes import (
    Failure,
    Outcome,
    blank_outcome,
    failure_of,
    marked_if_cut,
    noted_secrets,
    outcome_of,
    without_secrets,
)
from celery_workhorse.operations.stored_rows import Content, Result
from celery_workhorse.operations.text import as_json, as_written
from celery_workhorse.task import reprs
from celery_workhorse.task.registry import ContractRegistry

# Not the others: an app's own header can hold a token that no contract names.
_HEADERS = ("retries", "eta", "expires", "root_id", "parent_id", "group", "origin")

_FOLLOWERS = {"chain": "chain", "chord": "chord", "callbacks": "callback", "errbacks": "errback"}

_HIDDEN_BY_APP = "The app hides them, with reprs of its own."
_NO_WORKER_YET = "It was imported, and no worker has said yet which keys of its task are sensitive."

_UNNAMED = "unnamed arguments"
_HIDE_UNNAMED = Sensitive(names=frozenset([_UNNAMED]))

_MOST_HIDDEN_NAMES = 20

_FAILED_MEMBER = re.compile(r"\AChordError\(.Dependency (\S+) raised ")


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


class Reader:
    """Reads the values of one task. Make a new one for each read: a key may be marked at any time."""

    def __init__(self, admin: Admin, task_id: str, read_result: Callable[[str], Result | None]) -> None:
        self._admin, self._task_id, self._read_result = admin, task_id, read_result
        self._stored = admin.header_resolver()
        # The keys that were found in the task's arguments, of those that its parent's contract has marked.
        self._inherited = Sensitive()
        # What the call that has been read hides in the task's result and error.
        self._secrets = NO_SECRETS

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
        why_hidden = self._why_hidden(contract_headers, message)
        seen = self._resolve(contract_headers)
        self._secrets = Secrets.of_call(seen, *parts[:2], self._resolve, hidden=bool(why_hidden))
        shown = redact_message(task, message.headers, parts, self._resolve)
        followers = [
            _follower(kind, signature)
            for field, kind in _FOLLOWERS.items()
            for signature in _tasks_in(shown["embedded"].get(field), backwards=field == "chain")
        ]
        if why_hidden:
            return Call(None, None, _payload_keys(seen), why_hidden, decoding.showable(headers), followers)
        payload, args = _named(contract_headers, shown["args"], shown["kwargs"])
        return Call(
            payload, args, _hidden_keys(seen, *parts[:2]), None, decoding.showable(headers), followers
        )

    def _why_hidden(self, contract_headers: ContractHeaders, message: TaskMessage) -> str | None:
        """The reason why none of the call's arguments may be shown."""
        admin, task = self._admin, contract_headers.task
        if reprs.are_own(admin.app, message.headers, contract_headers, *message.parts[:2]):
            return _HIDDEN_BY_APP
        properties = message.envelope.get("properties")
        if not (isinstance(properties, dict) and properties.get(IMPORTED)) or LABEL in message.headers:
            return None
        is_known = (
            ARGUMENT_NAMES in message.headers
            or (task in ContractRegistry.of(admin.app).tasks and task not in WRAPPER_TASKS)
            or contracts.read(admin.database, task)
            or history.has_worker_for(admin.database, task)
        )
        return None if is_known else _NO_WORKER_YET

    def extended_call(self, result: Result) -> Call | None:
        """The arguments that ``result_extended`` keeps beside a result."""
        with contextlib.suppress(UndecodableError):
            meta = decoding.result_of(result.content_type, result.meta)
            if result.task and (meta.get("args") is not None or meta.get("kwargs") is not None):
                self._inherit(meta.get("parent_id"), meta.get("args"), meta.get("kwargs"))
                self._secrets = noted_secrets(meta)
                if self._secrets.hides_arguments:
                    return Call(None, None, [], _HIDDEN_BY_APP, {}, [])
                fields = {ARGUMENT_NAMES: meta.get(ARGUMENT_NAMES)}
                return self._bare_call(result.task, fields, meta.get("args"), meta.get("kwargs"))
        return None

    def recorded_call(self, attempt: RecordedAttempt) -> Call | None:
        """The arguments in the history. They may have keys that were marked a moment ago."""
        with contextlib.suppress(UndecodableError):
            if attempt.arguments:
                args, kwargs = decode(attempt.arguments, "application/json", None, None, None)
                self._inherit(attempt.parent_id, args, kwargs)
                return self._bare_call(attempt.task, {VERSION: attempt.contract_version}, args, kwargs)
        return None

    def unsent_call(self, signature: signatures.Signature, supplied: signatures.Supplied = None) -> Call:
        """A signature's own arguments. They are named only if no result is yet to be put before them."""
        with contextlib.suppress(ContractValidationError, *decoding.MALFORMED):
            shown = redact_signature(signature, self._resolve, supplied)
            call = signatures.call_of(signature)
            own = for_own_arguments(self._resolve(call.contract_headers), len(call.args), supplied)
            hidden = _hidden_keys(own, call.args, call.kwargs)
            if any((signature.get("options") or {}).get(field) is not None for field in reprs.FIELDS):
                return Call(None, None, [], _HIDDEN_BY_APP, {}, [])
            if supplied == 0:
                named = _named(own, list(shown["args"]), dict(shown["kwargs"]))
                return Call(*named, hidden, None, {}, [])
            return Call(
                decoding.showable(shown["kwargs"]), decoding.showable(shown["args"]), hidden, None, {}, []
            )
        return Call(None, None, [], "Its signature is malformed, so any part of it may be sensitive.", {}, [])

    def outcome(self, task: str | None, envelope: str | None, result: Result) -> Outcome:
        """Read the call first: an error may quote a key that was found there."""
        try:
            meta = decoding.result_of(result.content_type, result.meta)
            secrets = self._secrets.joined(noted_secrets(meta))
        except UndecodableError as error:
            return blank_outcome(result, self._headers_of(task, envelope))._replace(unreadable=str(error))
        if not self._inherited and result.state not in states.EXCEPTION_STATES:
            # A step may return what it was given, and the history may not have kept that.
            self._inherit(meta.get("parent_id"), [meta.get("result")], {})
        outcome = outcome_of(result, meta, self._headers_of(task, envelope), secrets)
        if member := _FAILED_MEMBER.search(outcome.error or ""):
            return self._as_of_member(outcome, member[1])
        return outcome

    def _as_of_member(self, outcome: Outcome, member_id: str) -> Outcome:
        """A chord's error quotes its member's, and only the member's own result says what to cut out."""
        if member := self._read_result(member_id):
            with contextlib.suppress(UndecodableError):
                secrets = noted_secrets(decoding.result_of(member.content_type, member.meta))
                return outcome._replace(
                    error=secrets.cut(outcome.error), traceback=secrets.cut(outcome.traceback)
                )
        return outcome._replace(error=f"ChordError; its member {member_id} has failed.", traceback=None)

    def failure(self, task: str | None, letter: Content) -> Failure:
        """Read the call first, as for ``outcome``."""
        error, traceback = failure_of(letter.error, letter.traceback, self._headers_of(task, letter.envelope))
        error, traceback = without_secrets(self._secrets, marked_if_cut(error), marked_if_cut(traceback))
        return Failure(error and as_written(error), traceback)

    def passed_on(self, outcome: Outcome, failed_tasks: Iterable[str]) -> Outcome:
        """A step that never ran has the error of one before it, which may quote that task's keys."""
        shown = Failure(outcome.error, outcome.traceback)
        for task in failed_tasks:
            if (failure := failure_of(*shown, self._headers_of(task, None))) != shown:
                return outcome._replace(**failure._asdict())
        return outcome

    def _resolve(self, contract_headers: ContractHeaders) -> ContractHeaders:
        resolved = self._stored(contract_headers).with_sensitive(self._inherited)
        names = resolved.positional_names or ()
        if (
            not resolved.sensitive.names
            or resolved.task in WRAPPER_TASKS
            or (names and names[-1].startswith("*"))
        ):
            return resolved
        # An argument that nothing names could have any name.
        return resolved.replace(argument_names=(*names, f"*{_UNNAMED}")).with_sensitive(_HIDE_UNNAMED)

    def _headers_of(self, task: str | None, envelope: str | None) -> ContractHeaders | None:
        """None if there is no telling which keys are sensitive."""
        try:
            headers = TaskMessage.stored(envelope).headers if envelope is not None else None
            return self._resolve(ContractHeaders.read(task or "", headers))
        except (UndecodableError, ContractValidationError):
            return None

    def _bare_call(self, task: str, fields: dict[str, Any] | None, args: Any, kwargs: Any) -> Call:
        contract_headers = self._resolve(ContractHeaders.read(task, fields))
        args, kwargs = args or (), kwargs or {}
        self._secrets = self._secrets.joined(Secrets.of_call(contract_headers, args, kwargs, self._resolve))
        hidden = _hidden_keys(contract_headers, args, kwargs)
        args, kwargs = redact_call(task, fields, args, kwargs, self._resolve)
        payload, args = _named(contract_headers, list(args), dict(kwargs))
        return Call(payload, args, hidden, None, {}, [])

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
            if as_json(by_key.remove_inherited(frozenset([key]), values)) != as_json(values)
        )
        self._inherited = Sensitive(inherited=frozenset(found))


def _payload_keys(contract_headers: ContractHeaders | None) -> list[str]:
    return (
        sorted(contract_headers.sensitive.payload | contract_headers.sensitive.inherited)
        if contract_headers
        else []
    )


def _hidden_keys(contract_headers: ContractHeaders, args: Any, kwargs: Any) -> list[str]:
    """Those that a contract marks, and the arguments that are hidden by their own names or by one inside."""
    hidden = set(_payload_keys(contract_headers))
    if (
        contract_headers.task not in WRAPPER_TASKS
        and isinstance(args, list | tuple)
        and isinstance(kwargs, dict)
    ):
        names = names_matching(contract_headers.sensitive.names)
        marked = {split_pointer(as_pointer(key))[-1] for key in hidden}
        found = set()
        for name, value in (
            *by_name.named_arguments(contract_headers.positional_names, args),
            *kwargs.items(),
        ):
            for _, nearest in by_name.Remover(names, NO_TEXTS).places(name, value, ()):
                # The key of a dict may be data itself.
                found.add(str(nearest if str(nearest).replace("-", "_").isidentifier() else name))
        hidden.update(sorted(found - marked)[:_MOST_HIDDEN_NAMES])
    return sorted(hidden)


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
