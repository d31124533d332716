"""Makes a stored call with other arguments, which is checked, versioned and encrypted as a new one is."""

import functools
from typing import Any

from kombu import serialization

from celery_workhorse.contracts.binding import BindingError, Function, Payload, bind
from celery_workhorse.contracts.call_shapes import SHAPE
from celery_workhorse.contracts.errors import MAX_BYTES, ContractValidationError, SizeLimitError
from celery_workhorse.contracts.headers import ARGUMENT_NAMES, CHECKPOINTED, LABEL
from celery_workhorse.contracts.redaction.calls import redact_with_headers
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.db.checkpoints import Checkpoint, StoredCall
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.encryption import messages
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.encryption.messages import Content
from celery_workhorse.message import TaskMessage, accepted_by
from celery_workhorse.task import call_shapes, instances, outgoing_secrets, reprs, sending, size_limits
from celery_workhorse.task.call_secrets import running_secrets, secrets_of
from celery_workhorse.task.decryption import decrypted
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.upstream import models


def check(task: Any, arguments: Payload) -> None:
    """All that can be said of the arguments without the rest of the call."""
    registry = ContractRegistry.of(task.app)
    arguments = _flat_arguments(task, arguments)
    if contract := registry.declared(task.name):
        spec = contract.specs[contract.last]
        others = {*contract.function.names, *spec.names}.difference(arguments)
        contract.refuse(contract.payload_error(spec, arguments, others))
    elif (limit := registry.limits.payload) and (
        error := size_limits.size_error(task.name, "payload", arguments, limit)
    ):
        raise error
    serialization.dumps(arguments, task.serializer)


def with_arguments(task: Any, database: Database, stored: StoredCall, arguments: Payload) -> Checkpoint:
    """The other arguments come from the stored call, because the function may have changed its own."""
    registry, arguments = ContractRegistry.of(task.app), _flat_arguments(task, arguments)
    message, (call, embedded) = _read(task, stored)
    call, before = _replaced(task, call, arguments)
    call, revision = sending.prepare(registry, database, call, {})
    # Serialized, since a tuple comes back as a list. It also raises the error that a new call would.
    is_progress = len({serialization.dumps(one, message.serializer) for one in (before, arguments)}) > 1
    contract_headers = outgoing_secrets.headers_with_secrets(registry, running_secrets(), call)
    version, seen = contract_headers.version, registry.with_names(contract_headers)
    shown = redact_with_headers(seen, call.args, call.kwargs, registry.resolve)
    headers = {
        "task": task.name,
        CHECKPOINTED: True,
        # It has started in time.
        "expires": None,
        **reprs.rewritten(task.app, shown, own=secrets_of(task.app, task.request).hides_arguments),
        **({SHAPE: ""} if SHAPE in message.headers else {}),
        **call_shapes.header(registry.tasks, task.name, version, call.args, call.kwargs),
    }
    if contract_headers.are_worth_sending or LABEL in message.headers:
        headers.update(contract_headers.fields)
    if call.args and seen.argument_names:
        headers[ARGUMENT_NAMES] = ",".join(seen.argument_names)
    content = Content(call._replace(contract_headers=contract_headers), embedded)
    envelope, body = messages.encode(Keyring.of(task.app), message, content, headers, registry.resolve)
    if (size := len(envelope) + len(body)) > MAX_BYTES:
        raise SizeLimitError(task.name, "payload", size, MAX_BYTES)
    new = StoredCall(task.name, None if version is None else str(version), envelope, body)
    return Checkpoint(new, revision, is_progress)


def put_in_request(task: Any, stored: StoredCall) -> None:
    """As if the attempt had begun with this call."""
    request, (message, (call, _)) = task.request, _read(task, stored)
    if not message.headers.get(CHECKPOINTED):
        return
    request.headers = {**(request.headers or {}), CHECKPOINTED: True}
    request.args, request.kwargs, request.expires = list(call.args), call.kwargs, None
    request.contract_original = call.original
    if call.contract_headers.are_worth_sending:
        vars(request).update(call.contract_headers.fields)
    if attempt := request.workhorse_attempt:
        attempt.call = call._replace(contract_headers=attempt.contract.as_sent(call.contract_headers))
        attempt.accepted = attempt.contract.accept(attempt.call)
        request.args, request.kwargs = attempt.accepted.args, attempt.accepted.kwargs


def _read(task: Any, stored: StoredCall) -> tuple[TaskMessage, Content]:
    """Decrypted, and under the task's present name."""
    message = TaskMessage.stored(stored.envelope, stored.body, accepted_by(task.app))
    if message.is_protocol_1:
        raise ConfigurationError(f"{task.name} has called checkpoint, which needs task_protocol = 2.")
    call, embedded = messages.content_of(stored.task, message)
    call = decrypted(task.app, call, str(message.fields["id"]))
    renamed = call._replace(contract_headers=call.contract_headers.replace(task=task.name))
    return message, Content(renamed, embedded)


def _replaced(task: Any, call: Call, arguments: Payload) -> tuple[Call, Payload]:
    """In the shape that the function has. Also returns what these arguments were before."""
    headers = call.contract_headers.replace(continues=False, argument_names=None)
    function, args, kwargs = _function_of(task), call.args, call.kwargs
    if contract := ContractRegistry.of(task.app).declared(task.name):
        args, kwargs, expected = contract.accept(call)
        headers = contract.version_headers[contract.last].with_sensitive(headers.sensitive)
        headers = headers.replace(
            parameters=function.parameters, result_version=None if expected == contract.last else expected
        )
    try:
        payload = bind(function.parameters, args, kwargs)
    except BindingError as error:
        raise _refusal(task, str(error)) from None
    before = {name: payload[name] for name in arguments if name in payload}
    return Call(
        headers, *function.arrange({**payload, **arguments}, function.parameters[: len(args)])
    ), before


def _flat_arguments(task: Any, arguments: Payload) -> Payload:
    """Raises for one that the function does not take, even where a contract is not enforced."""
    function = _function_of(task)
    if unknown := [name for name in arguments if not function.takes(name)]:
        raise _refusal(task, f"the function does not take {unknown[0]!r}")
    if reason := function.call_problem(arguments, (), function.required):
        raise _refusal(task, reason)
    if ContractRegistry.of(task.app).declared(task.name):
        return dict(instances.flat_call(task, (), arguments, {})[1])
    return dict(models.dump_arguments(task, (), arguments)[1])


def _refusal(task: Any, reason: str) -> Exception:
    """Of the class that ``delay`` would raise."""
    if contract := ContractRegistry.of(task.app).declared(task.name):
        return ContractValidationError(task.name, contract.last, "payload", "", reason)
    return TypeError(f"Cannot save this checkpoint of {task.name}: {reason}.")


@functools.lru_cache(maxsize=1024)
def _function_of(task: Any) -> Function:
    contract = ContractRegistry.of(task.app).declared(task.name)
    return contract.function if contract else Function(task.run)
