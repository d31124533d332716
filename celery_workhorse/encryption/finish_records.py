"""The result that ``finish_on`` records, from which another worker may have to continue a chain."""

from typing import Any

from kombu.serialization import dumps

from celery_workhorse.contracts.errors import DecryptionError
from celery_workhorse.contracts.sensitive import Keys
from celery_workhorse.db.finish_records import FinishRecord
from celery_workhorse.encryption import values
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.encryption.values import EncryptedResult
from celery_workhorse.message import ENCRYPTED_TYPE, decode, plain_type


def record_of(keyring: Keyring, keys: Keys, result: Any, task_id: str, serializer: str) -> FinishRecord:
    encrypted = values.encrypt_result(keyring, keys, result, task_id, serializer)
    content_type, encoding, data = dumps(list(encrypted) if encrypted else result, serializer)
    return FinishRecord(
        content_type + (ENCRYPTED_TYPE if encrypted else ""),
        encoding,
        data.encode(encoding) if isinstance(data, str) else data,
    )


def result_in(keyring: Keyring, record: FinishRecord, task_id: str) -> Any:
    content_type = plain_type(record.content_type)
    value = decode(record.result, content_type, record.content_encoding, None, [content_type])
    if content_type == record.content_type:
        return value
    try:
        return values.decrypt_result(keyring, EncryptedResult(*value), task_id)
    except DecryptionError as error:
        reason = f"{error.reason} The task's finish_on has committed, so a redrive would repeat its writes."
        raise DecryptionError(error.task, reason, error.missing_key) from None
