"""Decrypts a task's arguments in the process that runs it, just before it does."""

from collections.abc import Callable, Mapping
from typing import Any

from celery.canvas import maybe_signature
from celery.exceptions import InvalidTaskError

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError, DecryptionError
from celery_workhorse.contracts.headers import ENCRYPTED
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.encryption import values
from celery_workhorse.encryption.keyring import SETTING, Keyring
from celery_workhorse.encryption.messages import Content, content_of
from celery_workhorse.message import TaskMessage, UndecodableError, replaced_body
from celery_workhorse.task import previous_names
from celery_workhorse.task.call_secrets import note_secrets
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.task.requests import call_of
from celery_workhorse.upstream.wrapping import surround


def decrypted(app: Any, call: Call, task_id: str | None) -> Call:
    """The first step with any stored call, for a worker and for the commands that try what it would do."""
    if not call.encrypted:
        return call
    try:
        return values.decrypt_call(Keyring.of(app), call, task_id)
    except DecryptionError:
        # It may have been encrypted before its task was renamed.
        name = call.contract_headers.task
        name = signatures.map_target(call.kwargs)["task"] if name in signatures.MAPS else name
        task: Any = app.tasks.get(name) or previous_names.renamed_tasks(app).get(name)
        if not (names := previous_names.names_of(task)):
            raise
    return values.decrypt_call(Keyring.of(app), call, task_id, [task.name, *names])


def decrypt_before_start(task: Any) -> None:
    """A task without a contract can get another one's sensitive result."""
    surround(type(task), "before_start", _before_start)


def _before_start(before_start: Any, task: Any, args: Any, kwargs: Any) -> Any:
    decrypt_request(task)
    return before_start(*args, **kwargs)


def decrypt_request(task: Any) -> Call | None:
    """Changes the request's list and dict in place, because the tracer calls the function with those.

    Returns the call if it had to be decrypted.
    """
    request = task.request
    if request.contract_key_ids is None and request.contract_encrypted is None:
        return None
    sent, call = call_of(request.task, request), None
    if sent.encrypted:
        call = decrypted(task.app, sent, str(request.id))
        request.args[:], request.contract_original = call.args, call.original
        request.kwargs.update(call.kwargs)
        note_secrets(task, request)
    else:
        values.require_every_ciphertext(sent, ContractRegistry.of(task.app).with_names)
        if not Keyring.of(task.app):
            raise DecryptionError(task.name, f"This worker has no {SETTING} to encrypt what it passes on.")
    request.contract_encrypted = request.contract_key_ids = None
    return call


def with_decrypted_body(app: Any, message: Any, action: Callable[[], Any]) -> Any:
    """For a task class with a strategy of its own, which takes the arguments from the message itself."""
    received = TaskMessage.received(message)
    try:
        call, embedded = content_of(message.headers["task"], received)
        call = decrypted(app, call, str(message.headers["id"]))
    except (ContractValidationError, DecryptionError, UndecodableError) as error:
        raise InvalidTaskError(str(error)) from None
    with replaced_body(message, list(Content(call, embedded).body)):
        return action()


def decrypted_signature(signature: Any) -> Any:
    """For an embedded signature that is run here, and not sent."""
    if ENCRYPTED not in signature.options:
        return signature
    call = decrypted(signature.app, signatures.call_of(signature), None)
    return maybe_signature(signatures.with_values(signature, call), app=signature.app)


def decrypted_arguments(task: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """For ``apply``, as the fields of a signature."""
    signature = {"task": task.name, "args": args, "kwargs": kwargs, "options": options}
    return signatures.with_values(signature, decrypted(task.app, signatures.call_of(signature), None))


def split_chunks(original: Any, chunks: Any) -> Any:
    """Wraps ``chunks.group``, which deals the items out to new messages. Each encrypts its own again."""
    return original(decrypted_signature(chunks))
