"""The calls that a stored message carries: its own, and those in the signatures inside it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from celery_workhorse.admin import decoding
from celery_workhorse.admin.context import Admin
from celery_workhorse.admin.dead_letters import Progress
from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import ORIGINAL, ContractHeaders
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.message import Accept, TaskMessage, UndecodableError
from celery_workhorse.store.admin import version_references
from celery_workhorse.store.admin.version_references import StoredMessage, Table


class DecodedMessage(NamedTuple):
    stored: TaskMessage
    call: Call
    embed: dict[str, Any]


class Embedded(NamedTuple):
    call: Call
    # How many arguments are yet to be put before its own; None if that is not known.
    supplied: signatures.Supplied


def rows(
    admin: Admin, table: Table, found: Sequence[tuple[int, int]], progress: Progress = int
) -> Iterator[StoredMessage]:
    for batch in version_references.batches(found):
        yield from version_references.fetch(admin.database, table, batch)
        progress(len(batch))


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
    found: list[Embedded] = []

    def note(signature: signatures.Signature, supplied: signatures.Supplied) -> signatures.Signature:
        call = call_of(signature)
        found.extend([Embedded(call, supplied), *mapped(call)])
        return signature

    try:
        signatures.rewrite_embedded(message.embed, note)
        found += mapped(message.call)
        if message.call.contract_headers.task == "celery.chord_unlock":
            signatures.rewrite(message.call.args[1], note, 1)
    except (ContractValidationError, *decoding.MALFORMED):
        raise UndecodableError("A signature in it is malformed.") from None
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
