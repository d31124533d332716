"""The calls that a stored message carries: its own, and those in the signatures inside it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.call_shapes import SHAPE
from celery_workhorse.contracts.errors import ContractValidationError, DecryptionError
from celery_workhorse.contracts.headers import KEY_IDS
from celery_workhorse.contracts.redaction.calls import headers_as_sent
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.encryption import messages, values
from celery_workhorse.message import Accept, TaskMessage, UndecodableError
from celery_workhorse.operations import decoding
from celery_workhorse.operations.stored_rows import StoredMessage
from celery_workhorse.task.decryption import decrypted

_MALFORMED = "A signature in it, or an item of its starmap, is malformed."


class DecodedMessage(NamedTuple):
    stored: TaskMessage
    call: Call
    embed: Mapping[str, Any]


class Embedded(NamedTuple):
    call: Call
    # How many arguments are yet to be put before its own; None if that is not known.
    supplied: signatures.Supplied
    is_errback: bool = False
    # What its producer's function takes.
    stamp: Any = None


def decode_message(row: StoredMessage, accept: Accept) -> DecodedMessage:
    stored = TaskMessage.stored(row.envelope, row.body, accept)
    try:
        call, embed = messages.content_of(row.task, stored)
    except ContractValidationError as error:
        raise UndecodableError(str(error)) from None
    if not (isinstance(call.args, list | tuple) and isinstance(call.kwargs, dict)):
        raise UndecodableError("It is not a call of a task.")
    return DecodedMessage(stored, call, embed)


def decrypt_message(app: Any, message: DecodedMessage) -> tuple[DecodedMessage, list[DecryptionError]]:
    """A call that cannot be decrypted stays as it is, and its error is in the list."""
    errors: list[DecryptionError] = []
    if KEY_IDS not in message.stored.headers:
        return message, errors

    def decrypt(call: Call, task_id: str | None, _: signatures.Supplied) -> Call:
        try:
            if task_id is not None and not call.encrypted:
                values.require_every_ciphertext(call)
            return decrypted(app, call, task_id)
        except DecryptionError as error:
            errors.append(error)
        return call

    content, task_id = messages.Content(message.call, message.embed), str(message.stored.fields.get("id"))
    try:
        return DecodedMessage(
            message.stored, *messages.rewrite_calls(content, task_id, decrypt, headers_as_sent)
        ), errors
    except (ContractValidationError, *decoding.MALFORMED):
        raise UndecodableError("A signature in it is malformed.") from None


def embedded(message: DecodedMessage) -> list[Embedded]:
    try:
        found = _embedded_in(message.embed, signatures.EMBEDDED)
        found += mapped(message.call, message.stored.headers.get(SHAPE))
        if message.call.contract_headers.task == "celery.chord_unlock":
            found += _embedded_in({"chord": message.call.args[1]}, signatures.EMBEDDED)
    except (ContractValidationError, *decoding.MALFORMED):
        raise UndecodableError(_MALFORMED) from None
    if not all(isinstance(one.call.args, Sequence) and isinstance(one.call.kwargs, dict) for one in found):
        raise UndecodableError(_MALFORMED)
    return found


def linked(options: Mapping[str, Any]) -> list[Embedded]:
    """The signatures in the options of a call that has not been sent."""
    return _embedded_in(options, signatures.LINKS)


def in_canvas(canvas: signatures.Signature) -> list[Embedded]:
    """The tasks of a canvas that has not been sent, with their callbacks."""
    return _embedded_in({"canvas": canvas}, {"canvas": 0})


def _embedded_in(holder: Mapping[str, Any], fields: Mapping[str, signatures.Supplied]) -> list[Embedded]:
    found: list[Embedded] = []
    errbacks: set[int] = set()

    def note_errbacks(value: Any) -> None:
        errbacks.update(map(id, value if isinstance(value, list | tuple) else [value]))

    def note(signature: signatures.Signature, supplied: signatures.Supplied) -> signatures.Signature:
        call = signatures.call_of(signature)
        options = signature.get("options") or {}
        is_map, stamp = signature["task"] in signatures.MAPS, options.get(SHAPE)
        found.append(Embedded(call, supplied, id(signature) in errbacks, None if is_map else stamp))
        found.extend(mapped(call, stamp))
        note_errbacks(options.get("link_error"))
        return signature

    for field, supplied in fields.items():
        if value := holder.get(field):
            if supplied is None:
                note_errbacks(value)
            signatures.rewrite(value, note, supplied)
    return found


def mapped(call: Call, stamp: Any = None) -> list[Embedded]:
    """The calls that ``map``, ``starmap`` or ``chunks`` will make."""
    if call.contract_headers.task not in signatures.MAPS:
        return []
    contract_headers = signatures.headers_of(signatures.map_target(call.kwargs))
    return [
        Embedded(Call(contract_headers, args, {}, None, call.encrypted), 0, stamp=stamp)
        for args in signatures.mapped_calls(call.contract_headers.task, call.kwargs)
    ]
