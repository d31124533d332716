"""A chord member's real result, and the copy of the chord's body, as a result backend stores them."""

import contextlib
from typing import Any

from celery.canvas import maybe_signature

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import ENCRYPTED
from celery_workhorse.contracts.sensitive import Keys
from celery_workhorse.encryption import values
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.encryption.values import EncryptedResult


def inherited_keys(body: Any) -> Keys:
    """The keys that the body knows to be sensitive in the members' results."""
    keys: Keys = frozenset()
    for task in signatures.first_tasks(body):
        # A task with malformed headers is refused when it is sent.
        with contextlib.suppress(ContractValidationError):
            keys |= signatures.headers_of(task).sensitive.inherited
    return keys


def encrypt(app: Any, request: Any, result: Any, keys: Keys = frozenset()) -> EncryptedResult | None:
    """None if the member's result has nothing to encrypt."""
    keyring = Keyring.of(app)
    if not keyring:
        return None
    keys |= inherited_keys(request.chord)
    return values.encrypt_result(keyring, keys, result, str(request.id), app.conf.result_serializer)


def decrypt(app: Any, part: EncryptedResult, task_id: str, body: Any) -> Any:
    """Also marks the part's keys in the body, since a member that replaced another may have brought them."""
    marked = signatures.inherit_sensitive_keys(body, frozenset(part.keys))
    if marked is not body:
        body.update(maybe_signature(marked, app=app))
    return values.decrypt_result(Keyring.of(app), part, task_id)


def read_body(stored: Any) -> Any:
    """In format 2, a body with ciphertexts lies inside a signature that has nothing else."""
    return stored.get(ENCRYPTED, stored)
