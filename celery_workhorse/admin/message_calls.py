"""The calls that a stored message carries: its own, and those in the signatures inside it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.admin import decoding
from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import ORIGINAL, ContractHeaders
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.message import Accept, TaskMessage, UndecodableError
from celery_workhorse.store.admin.version_references import StoredMessage

_MALFORMED = "A signature in it, or an item of its starmap, is malformed."


class DecodedMessage(NamedTuple):
    stored: TaskMessage
    call: Call
    embed: dict[str, Any]


class Embedded(NamedTuple):
    call: Call
    # How many arguments are yet to be put before its own; None if that is not known.
    supplied: signatures.Supplied
    is_errback: bool = False


def decode_message(row: StoredMessage, accept: Accept) -> DecodedMessage:
    stored = TaskMessage.stored(row.envelope, row.body, accept)
    args, kwargs, embed = stored.parts
    if not (isinstance(args, list | tuple) and isinstance(kwargs, dict)):
        raise UndecodableError("It is not a call of a task.")
    try:
        contract_headers = ContractHeaders.read(row.task, stored.headers)
    except ContractValidationError as error:
        raise UndecodableError(str(error)) from None
    return DecodedMessage(stored, Call(contract_headers, args, kwargs, embed.get(ORIGINAL)), embed)


def embedded(message: DecodedMessage) -> list[Embedded]:
    try:
        found = _embedded_in(message.embed, signatures.EMBEDDED) + mapped(message.call)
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


def _embedded_in(holder: Mapping[str, Any], fields: Mapping[str, signatures.Supplied]) -> list[Embedded]:
    found: list[Embedded] = []
    errbacks: set[int] = set()

    def note_errbacks(value: Any) -> None:
        errbacks.update(map(id, value if isinstance(value, list | tuple) else [value]))

    def note(signature: signatures.Signature, supplied: signatures.Supplied) -> signatures.Signature:
        call = call_of(signature)
        found.extend([Embedded(call, supplied, id(signature) in errbacks), *mapped(call)])
        note_errbacks((signature.get("options") or {}).get("link_error"))
        return signature

    for field, supplied in fields.items():
        if value := holder.get(field):
            if supplied is None:
                note_errbacks(value)
            signatures.rewrite(value, note, supplied)
    return found


def call_of(signature: signatures.Signature) -> Call:
    original = (signature.get("options") or {}).get(ORIGINAL)
    return Call(
        signatures.headers_of(signature), signature.get("args") or (), signature.get("kwargs") or {}, original
    )


def mapped(call: Call) -> list[Embedded]:
    """The calls that ``map``, ``starmap`` or ``chunks`` will make."""
    if call.contract_headers.task not in signatures.MAPS:
        return []
    contract_headers = signatures.headers_of(signatures.map_target(call.kwargs))
    return [
        Embedded(Call(contract_headers, args, {}), 0)
        for args in signatures.mapped_calls(call.contract_headers.task, call.kwargs)
    ]
