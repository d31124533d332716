"""The sensitive values in one stored row: which keys they are under, and the row under the newest key."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kombu.serialization import registry
from kombu.utils.encoding import ensure_bytes

from celery_workhorse.beat import stored_calls
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.pointers import pointer
from celery_workhorse.contracts.redaction import sensitive_places
from celery_workhorse.contracts.redaction.calls import HeaderResolver, redact_with_headers
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import Keys
from celery_workhorse.contracts.signatures import Supplied
from celery_workhorse.db.finish_records import FinishRecord
from celery_workhorse.encryption import chord_parts, finish_records, messages, values
from celery_workhorse.encryption.keyring import Keyring, key_ids_of
from celery_workhorse.encryption.messages import Encrypter
from celery_workhorse.encryption.values import EncryptedResult
from celery_workhorse.message import (
    NeedsAppError,
    TaskMessage,
    UndecodableError,
    accepted_by,
    decode,
    plain_type,
)
from celery_workhorse.operations import decoding
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.keys.sql import Kind, StoredRow
from celery_workhorse.task import reprs
from celery_workhorse.task.decryption import decrypted
from celery_workhorse.task.registry import ContractRegistry


class Secrets(NamedTuple):
    key_ids: set[str]
    has_plain: bool
    # Gives the row with every value under the newest key. Raises ``DecryptionError``.
    rotated: Callable[[], StoredRow]


class RowReader:
    """Finding the secrets needs no key."""

    def __init__(self, admin: Admin) -> None:
        self._app = admin.app
        self._keyring = Keyring.of(admin.app)
        stored, in_code = admin.header_resolver(), ContractRegistry.of(admin.app).resolve
        self._resolve: HeaderResolver = functools.lru_cache(1024)(lambda one: stored(in_code(one)))
        self._inherited_keys = functools.lru_cache(16)(self._read_inherited_keys)

    def secrets(self, kind: Kind, row: StoredRow) -> Secrets:
        """Raises ``UndecodableError``."""
        readers = {
            "finish_records": self._record,
            "chord_parts": self._part,
            "chord_bodies": self._chord_body,
            "schedules": self._schedule,
        }
        try:
            return readers.get(kind, self._message)(row)
        except (ContractValidationError, *decoding.MALFORMED):
            raise UndecodableError("Its contract headers or its signatures are malformed.") from None

    def _survey(self, rewrite: Callable[[messages.CallVisitor], object]) -> tuple[set[str], bool]:
        key_ids: set[str] = set()
        plain = []

        def note(call: Call, _: str | None, supplied: Supplied) -> Call:
            key_ids.update(key_ids_of((call.encrypted or {}).values()))
            plain.extend(values.plain_places(call, supplied, self._resolve))
            return call

        rewrite(note)
        return key_ids, bool(plain)

    def _decrypt(self, call: Call, task_id: str | None, _: Supplied) -> Call:
        return decrypted(self._app, call, task_id)

    def _content(self, row: StoredRow, message: TaskMessage) -> messages.Content:
        call, embedded = messages.content_of(str(row.task), message)
        return messages.Content(
            call._replace(contract_headers=self._resolve(call.contract_headers)), embedded
        )

    def _message(self, row: StoredRow) -> Secrets:
        task_id, as_the_app = str(row.task_id), TaskMessage.stored(row.description, row.data, self._accept)
        try:
            content = self._content(row, TaskMessage.stored(row.description, row.data))
        except NeedsAppError:
            content = self._content(row, as_the_app)
        key_ids, has_plain = self._survey(
            lambda note: messages.rewrite_calls(content, task_id, note, self._resolve)
        )

        def rotated() -> StoredRow:
            plain = messages.rewrite_calls(
                self._content(row, as_the_app), task_id, self._decrypt, self._resolve
            )
            headers: Mapping[str, Any] = {}
            if has_plain:
                # A producer without this package wrote the reprs from the real values.
                shown = redact_with_headers(*plain.call[:3], self._resolve)
                own = reprs.are_own(self._app, as_the_app.headers, *plain.call[:3])
                headers = reprs.rewritten(self._app, shown, own=own)
            envelope, body = messages.encode(self._keyring, as_the_app, plain, headers, self._resolve)
            return row._replace(description=envelope, data=body)

        return Secrets(key_ids, has_plain, rotated)

    @functools.cached_property
    def _accept(self) -> Any:
        return accepted_by(self._app)

    def _decode(self, data: bytes) -> Any:
        with contextlib.suppress(Exception):
            return self._app.backend.decode(data)
        raise UndecodableError("This app's result_serializer cannot decode it.")

    def _chord_body(self, row: StoredRow) -> Secrets:
        body = chord_parts.read_body(self._decode(row.data))

        def rotated() -> StoredRow:
            plain = messages.rewrite_signature(body, 1, self._decrypt, self._resolve)
            encrypter = Encrypter(self._keyring, self._app.conf.result_serializer, self._resolve)
            stored = encrypter.signature(plain, 1)[0]
            return row._replace(data=ensure_bytes(self._app.backend.encode(dict(stored))))

        return Secrets(
            *self._survey(lambda note: messages.rewrite_signature(body, 1, note, self._resolve)), rotated
        )

    def _schedule(self, row: StoredRow) -> Secrets:
        stored = stored_calls.Encoded(row.description, (row.context or b"").decode(), row.data)
        try:
            signature = stored.signature(None)
        except NeedsAppError:
            signature = stored.signature(self._accept)

        def rotated() -> StoredRow:
            plain = stored_calls.plain(self._app, stored)
            return row._replace(
                data=stored_calls.encode(self._app, plain, stored.serializer, self._resolve).body
            )

        return Secrets(
            *self._survey(lambda note: messages.rewrite_signature(signature, 0, note, self._resolve)), rotated
        )

    def _read_inherited_keys(self, body: bytes | None) -> Keys:
        return chord_parts.inherited_keys(body and chord_parts.read_body(self._decode(body)))

    def _part(self, row: StoredRow) -> Secrets:
        task_id, (result, *encryption) = str(row.task_id), self._decode(row.data)
        stored = EncryptedResult(result, *(encryption or ({}, ())))
        keys = self._inherited_keys(row.context).union(stored.keys)

        def rotated() -> StoredRow:
            plain = values.decrypt_result(self._keyring, stored, task_id)
            part = values.encrypt_result(
                self._keyring, keys, plain, task_id, self._app.conf.result_serializer
            )
            return row._replace(data=ensure_bytes(self._app.backend.encode(list(part or [plain]))))

        return Secrets(*_in_result(stored, keys), rotated)

    def _record(self, row: StoredRow) -> Secrets:
        task_id, content_type = str(row.task_id), plain_type(row.description)
        accept = {*self._accept, self._app.backend.content_type}
        value = decode(row.data, content_type, "binary", None, accept)
        stored = (
            EncryptedResult(value, {}, ()) if content_type == row.description else EncryptedResult(*value)
        )
        headers = TaskMessage.stored((row.context or b"").decode()).headers
        keys = self._resolve(ContractHeaders.read(str(row.task), headers)).sensitive.result.union(stored.keys)

        def rotated() -> StoredRow:
            plain = values.decrypt_result(self._keyring, stored, task_id)
            serializer = registry.type_to_name[content_type]
            record: FinishRecord = finish_records.record_of(self._keyring, keys, plain, task_id, serializer)
            return row._replace(description=record.content_type, data=record.result)

        return Secrets(*_in_result(stored, keys), rotated)


def _in_result(stored: EncryptedResult, keys: Keys) -> tuple[set[str], bool]:
    places = sensitive_places.outermost(sensitive_places.in_result(keys, stored.result))
    has_plain = any(pointer(place) not in stored.ciphertexts for place in places)
    return key_ids_of(stored.ciphertexts.values()), has_plain
