"""Encrypting and decrypting all the calls in a message: its own, and those of its embedded signatures."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.headers import ENCRYPTED, KEY_IDS, ORIGINAL, ContractHeaders
from celery_workhorse.contracts.redaction.calls import WRAPPER_TASKS, HeaderResolver
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.signatures import Signature, Supplied
from celery_workhorse.encryption import shared_arguments, values
from celery_workhorse.encryption.keyring import Keyring, key_ids_of
from celery_workhorse.message import TaskMessage, UndecodableError

# Gets a call, its task's id if it is the message's own call, and how many arguments it is yet to get.
CallVisitor = Callable[[Call, str | None, Supplied], Call]

_UNLOCK = "celery.chord_unlock"


class Content(NamedTuple):
    """A message's body. ``call`` holds the original and the ciphertexts, whatever ``embedded`` says."""

    call: Call
    embedded: Mapping[str, Any]

    @property
    def body(self) -> tuple[Any, Any, Mapping[str, Any]]:
        return self.call.args, self.call.kwargs, signatures.beside_arguments(self.embedded, self.call)


def content_of(task: str, message: TaskMessage) -> Content:
    """Raises ``UndecodableError``, and ``ContractValidationError`` for malformed contract headers."""
    args, kwargs, embedded = message.parts
    headers = ContractHeaders.read(task, message.headers)
    return Content(Call(headers, args, kwargs, embedded.get(ORIGINAL), embedded.get(ENCRYPTED)), embedded)


def rewrite_calls(content: Content, task_id: str, visit: CallVisitor, resolve: HeaderResolver) -> Content:
    call, embedded = content
    if any(map(embedded.get, signatures.EMBEDDED)):
        embedded = shared_arguments.give_to_members(embedded, signatures.EMBEDDED, resolve)
        embedded = signatures.rewrite_embedded(embedded, _signature_visitor(visit, resolve))
    return Content(visit(_rewrite_arguments(call, visit, resolve), task_id, 0), embedded)


def rewrite_signature(signature: Any, supplied: Supplied, visit: CallVisitor, resolve: HeaderResolver) -> Any:
    signature = shared_arguments.give_to_members({"it": signature}, ["it"], resolve)["it"]
    return signatures.rewrite(signature, _signature_visitor(visit, resolve), supplied)


def _signature_visitor(visit: CallVisitor, resolve: HeaderResolver) -> signatures.Visitor:
    def visit_signature(signature: Signature, supplied: Supplied) -> Signature:
        call = signatures.call_of(signature)
        call = call._replace(contract_headers=resolve(call.contract_headers))
        visited = visit(_rewrite_arguments(call, visit, resolve), None, supplied)
        return signature if visited is call else signatures.with_values(signature, visited)

    return visit_signature


def _rewrite_arguments(call: Call, visit: CallVisitor, resolve: HeaderResolver) -> Call:
    """Some of Celery's own tasks take a signature as an argument."""
    name = call.contract_headers.task
    if name == _UNLOCK:
        body = rewrite_signature(call.args[1], 1, visit, resolve)
        return call if body is call.args[1] else call._replace(args=[call.args[0], body, *call.args[2:]])
    if name in signatures.MAPS:
        target = rewrite_signature(call.kwargs["task"], None, visit, resolve)
        # The items may be a generator that Celery has wrapped.
        return call._replace(kwargs={**call.kwargs, "task": target, "it": list(call.kwargs["it"])})
    return call


class Encrypter:
    """Encrypts the calls of one message, and notes what a worker needs in order to take it."""

    def __init__(self, keyring: Keyring, serializer: str, resolve: HeaderResolver) -> None:
        self._keyring = keyring
        self._serializer = serializer
        self._resolve = resolve
        self._key_ids: set[str] = set()
        self._has_sensitive_keys = self._has_ciphertexts = False

    def message(self, content: Content, task_id: str) -> tuple[Content, str | None]:
        """Also returns the header that lists its key ids, or None if any worker may take the message."""
        call, embedded = content
        call = call._replace(contract_headers=self._resolve(call.contract_headers))
        is_one_call = not (any(embedded.values()) or call.contract_headers.task in WRAPPER_TASKS)
        if is_one_call and self._keyring.ids and not call.encrypted:
            # The usual message, which needs no walk.
            call = values.encrypt_call(self._keyring, call, task_id, self._serializer)
            return Content(call, embedded), self._keyring.ids[0] if call.encrypted else None
        content = rewrite_calls(Content(call, embedded), task_id, self._call, self._resolve)
        # Its worker will send the next task, and has to be able to encrypt the result for that.
        passes_on = self._has_sensitive_keys and any(map(content.embedded.get, signatures.EMBEDDED))
        needs_keys = self._has_ciphertexts or (passes_on and self._keyring)
        return content, ",".join(sorted(self._key_ids)) if needs_keys else None

    def signature(self, signature: Any, supplied: Supplied) -> tuple[Any, bool]:
        """Also returns whether it holds any ciphertext."""
        return rewrite_signature(signature, supplied, self._call, self._resolve), self._has_ciphertexts

    def _call(self, call: Call, task_id: str | None, supplied: Supplied) -> Call:
        if self._keyring:
            call = values.encrypt_call(
                self._keyring, call, task_id, self._serializer, supplied, self._resolve
            )
        if call.encrypted:
            self._has_ciphertexts = True
            self._key_ids |= key_ids_of(call.encrypted.values())
        elif call.contract_headers.sensitive:
            self._has_sensitive_keys = True
        return call


def encode(
    keyring: Keyring,
    stored: TaskMessage,
    content: Content,
    headers: Mapping[str, Any],
    resolve: HeaderResolver,
) -> tuple[str, bytes]:
    """The envelope and the body of a stored message with this content, encrypted, and these headers added."""
    if stored.is_protocol_1:
        raise UndecodableError("It is in Celery's first message protocol.")
    encrypter = Encrypter(keyring, stored.serializer, resolve)
    content, key_ids = encrypter.message(content, str(stored.fields.get("id")))
    if key_ids is not None or KEY_IDS in stored.headers:
        headers = {**headers, KEY_IDS: key_ids or ""}
    return stored.envelope_with(headers, encrypted=key_ids is not None), stored.encode_body(*content.body)
