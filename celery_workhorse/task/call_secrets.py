"""The secrets of the call that a request is for, and cutting them out of its error and its log lines."""

import contextlib
import logging
import weakref
from collections.abc import Mapping
from typing import Any

from celery.app.task import Context

from celery_workhorse.contracts.errors import ContractValidationError, DecryptionError
from celery_workhorse.contracts.headers import ENCRYPTED, LABEL, ORIGINAL, VERSION, ContractHeaders
from celery_workhorse.contracts.redaction.secrets import NO_SECRETS, Secrets
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.db.endings import DeadLetter
from celery_workhorse.encryption import values
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.task import reprs
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.upstream.running import running_task, running_tasks

# Not on the request itself, which a task may print or serialize.
_noted: weakref.WeakKeyDictionary[Any, Secrets] = weakref.WeakKeyDictionary()


def note_secrets(task: Any, request: Any) -> None:
    """Before the task runs, and so before it can change its arguments."""
    _noted[request] = secrets_in(task.app, vars(request), decrypt=False)


def noted_secrets(request: Any) -> Secrets | None:
    """None unless it is the request of a task that has started in this process."""
    return _noted.get(request) if isinstance(request, Context) else None


def secrets_of(app: Any, request: Any) -> Secrets:
    return noted_secrets(request) or secrets_in(app, getattr(request, "__dict__", {}))


def secrets_in(app: Any, fields: Mapping[str, Any], *, decrypt: bool = True) -> Secrets:
    """For the fields of a request."""
    name, args, kwargs = fields.get("task"), fields.get("args") or (), fields.get("kwargs") or {}
    if not isinstance(name, str):
        return NO_SECRETS
    resolve = ContractRegistry.of(app).resolve
    # Celery makes each header a field of the request, except in eager mode.
    is_eager = fields.get("is_eager") and LABEL not in fields and VERSION not in fields
    try:
        headers = resolve(ContractHeaders.read(name, fields.get("headers") if is_eager else fields))
    except ContractValidationError:
        return Secrets.of_call(resolve(ContractHeaders(name)), args, kwargs, resolve, hidden=True)
    hidden = not fields.get("is_eager") and reprs.are_own(app, fields, headers, args, kwargs)
    if decrypt and fields.get(ENCRYPTED):
        call = Call(headers, args, kwargs, fields.get(ORIGINAL), fields[ENCRYPTED])
        # If this fails, the task has not got the values either, or they have been decrypted in place.
        with contextlib.suppress(DecryptionError):
            _, args, kwargs, *_ = values.decrypt_call(Keyring.of(app), call, str(fields.get("id")))
    return Secrets.of_call(headers, args, kwargs, resolve, hidden=hidden)


def running_secrets() -> Secrets:
    """Also of the tasks around one that is called directly or eagerly."""
    secrets = NO_SECRETS
    for task in running_tasks():
        for request in task.request_stack.stack:
            if (noted := noted_secrets(request)) and (noted.texts or noted.sensitive.inherited):
                secrets = secrets.joined(noted)
    return secrets


def letter_without_secrets(task: Any, fields: Mapping[str, Any], letter: DeadLetter) -> DeadLetter:
    """``fields`` are those of the failed task's request."""
    if task is None or letter.error is None:
        return letter
    secrets = running_secrets() if running_task() else secrets_in(task.app, fields)
    return letter._replace(error=secrets.cut_error(letter.error), traceback=secrets.cut(letter.traceback))


def cut_log_record(record: logging.LogRecord) -> bool:
    """A filter for the lines that report a running task's failure or retry."""
    if not (texts := running_secrets().texts):
        return True
    if isinstance(record.args, dict):
        # In place, because it is also the record's extra data.
        quoting = ("exc", "traceback")
        record.args.update(
            {name: texts.cut(str(record.args[name])) for name in quoting if name in record.args}
        )
    elif texts.found_in(message := record.getMessage()):
        record.msg, record.args = texts.cut(message), ()
    if record.exc_info and texts.found_in(stack := logging.Formatter().formatException(record.exc_info)):
        # A handler that is given the error itself would print it whole.
        record.exc_info, record.exc_text = None, texts.cut(stack)
    return True


def send_event(original: Any, request: Any, type: str, **fields: Any) -> Any:
    """Wraps ``Request.send_event``, by which a worker's main process reports a failure or a retry."""
    if "exception" in fields and (secrets := secrets_in(request.app, vars(request._context))).texts:
        fields.update(
            {name: secrets.cut(fields[name]) for name in ("exception", "traceback") if name in fields}
        )
    return original(request, type, **fields)
