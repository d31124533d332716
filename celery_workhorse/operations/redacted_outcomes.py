"""What an operator may see of a stored result or error, once its sensitive keys are known."""

import re
from datetime import datetime
from typing import Any, NamedTuple

from celery import states

from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.pointers import split_pointer
from celery_workhorse.contracts.redaction import by_key
from celery_workhorse.contracts.redaction.calls import (
    WRAPPER_TASKS,
)
from celery_workhorse.contracts.redaction.secrets import NOTE, Secrets
from celery_workhorse.contracts.sensitive import NOTHING, as_pointer
from celery_workhorse.db import contracts
from celery_workhorse.message import UndecodableError
from celery_workhorse.operations import decoding
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.stored_rows import Result, WithheldErrors
from celery_workhorse.operations.text import as_written

# Their text is this package's or Celery's own, and quotes no value.
_VALUE_FREE_ERRORS = {
    *("ContractConflictError", "ContractUnavailableError", "ContractValidationError", "MigrationError"),
    *("NotRegistered", "RedactedTaskError", "SizeLimitError", "TimeLimitExceeded", "WorkerLostError"),
    "DecryptionError",
}

# A worker cuts a dead letter's error and traceback to this length.
_STORED_CHARACTERS = 64 * 1024

_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)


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


def withheld_errors(admin: Admin) -> WithheldErrors:
    """The rule of ``failure_of``, for a search in the database."""
    policies = [policy for policy in contracts.read_all(admin.database) if policy.sensitive]
    tasks = [policy.task for policy in policies]
    tasks += [name for name, task in contracts.previous_names(admin.database).items() if task in tasks]
    steps = (split_pointer(as_pointer(key)) for policy in policies for key in policy.sensitive.result)
    # A key with no name that a body is sure to spell out, such as /0, is taken to be in every one.
    names = {next((step for step in reversed(key) if _NAME.fullmatch(step)), "") for key in steps}
    return WithheldErrors([*tasks, *WRAPPER_TASKS], sorted(names), sorted(_VALUE_FREE_ERRORS))


def marked_if_cut(text: str | None) -> str | None:
    return (
        text if text is None or len(text) < _STORED_CHARACTERS else f"{text}… (cut: the rest was not stored)"
    )


def blank_outcome(result: Result, contract_headers: ContractHeaders | None) -> Outcome:
    sensitive = contract_headers.sensitive if contract_headers else NOTHING
    hidden = sorted(sensitive.result | sensitive.inherited)
    return Outcome(result.state, result.stored_at, None, hidden, None, None, None)


def outcome_of(
    result: Result, meta: dict[str, Any], contract_headers: ContractHeaders | None, secrets: Secrets
) -> Outcome:
    """A stored result lacks the keys that its contract marked at the time. The rest is still whole."""
    if contract_headers is not None:
        contract_headers = contract_headers.with_sensitive(secrets.sensitive)
        secrets = secrets._replace(sensitive=contract_headers.sensitive)
    blank, value = blank_outcome(result, contract_headers), meta.get("result")
    if result.state in states.EXCEPTION_STATES:
        failure = failure_of(_error_text(value, secrets), meta.get("traceback"), contract_headers)
        error_text, traceback = without_secrets(secrets, *failure)
        return blank._replace(error=error_text and as_written(error_text), traceback=traceback)
    if contract_headers is None:
        return blank._replace(unreadable="There is no telling which of its keys are sensitive.")
    remove = by_key.remove_from_result if result.state == states.SUCCESS else by_key.remove_from_progress
    value = decoding.showable(remove(contract_headers.sensitive, value))
    return blank._replace(value=secrets.redact(value))


def failure_of(error: str | None, traceback: object, contract_headers: ContractHeaders | None) -> Failure:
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


def _error_text(error: Any, secrets: Secrets) -> str | None:
    if not isinstance(error, dict):
        return None
    message = error.get("exc_message")
    parts = list(message) if isinstance(message, list | tuple) else [message]
    kind = str(error.get("exc_type"))
    # The rest is the stack, which the traceback has.
    parts = parts[:1] if kind == "RedactedTaskError" else parts
    return f"{kind}({', '.join(map(repr, secrets.redact(decoding.showable(parts))))})"


def noted_secrets(meta: dict[str, Any]) -> Secrets:
    try:
        return Secrets.from_note(meta.get(NOTE))
    except ValueError:
        raise UndecodableError("There is no telling which of its keys are sensitive.") from None


def without_secrets(secrets: Secrets, error: str | None, traceback: str | None) -> Failure:
    return Failure(error and secrets.cut_error(error), secrets.cut(traceback))
