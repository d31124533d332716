"""What a result backend keeps of a chord: a copy of its body, and on Redis the members' real results."""

import functools
from contextvars import ContextVar
from typing import Any

from celery import states
from celery.canvas import maybe_signature

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.headers import ENCRYPTED
from celery_workhorse.encryption import chord_parts
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.encryption.messages import Encrypter
from celery_workhorse.encryption.values import EncryptedResult
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.task.embedded_signatures import version_stamper
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.task.requests import sensitive_of
from celery_workhorse.upstream import results

# The body of the chord whose part is being returned. Celery passes it no further than its own method.
_body: ContextVar[Any] = ContextVar("chord_body", default=None)


def apply_chord(original: Any, backend: Any, header: Any, body: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Backend.apply_chord``. Celery's own backends keep no body, or send it in a message."""
    app = backend.app
    keyring = Keyring.of(app)
    if keyring and is_our_backend(backend) and ENCRYPTED not in body:
        registry = ContractRegistry.of(app)
        # Its callbacks and the rest of its chain have been added since it was stamped.
        stamped = signatures.rewrite(body, version_stamper(registry, registry.database), 1)
        encrypter = Encrypter(keyring, app.conf.result_serializer, registry.resolve)
        body = encrypter.signature(stamped, 1)[0]
    return original(backend, header, body, *args, **kwargs)


def on_chord_part_return(
    original: Any, backend: Any, request: Any, state: Any, result: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps that method for Celery's Redis backend, which keeps each part until the last has returned."""
    if not (results.keeps_chord_parts(backend) and request.id and request.chord):
        return original(backend, request, state, result, *args, **kwargs)
    results.read_chord_parts_with(backend, functools.partial(_read_part, backend.app))
    if not Keyring.of(backend.app):
        return original(backend, request, state, result, *args, **kwargs)
    sensitive = sensitive_of(backend.app, request)
    if state == states.SUCCESS and (
        part := chord_parts.encrypt(
            backend.app, request, result, sensitive.result if sensitive else frozenset()
        )
    ):
        # As a failure, so that a worker that cannot decrypt it fails the chord, and does not run the body.
        state, result = states.FAILURE, {**_UNREADABLE, ENCRYPTED: list(part)}
    body = maybe_signature(request.chord, app=backend.app)
    with_body = object.__new__(type(request))
    vars(with_body).update(vars(request), chord=body)
    token = _body.set(body)
    try:
        return original(backend, with_body, state, result, *args, **kwargs)
    finally:
        _body.reset(token)


_UNREADABLE = {
    "exc_module": "builtins",
    "exc_type": "RuntimeError",
    "exc_message": ["The member's result is encrypted, and this worker cannot decrypt it."],
}


def _read_part(app: Any, task_id: str, state: str, value: Any) -> tuple[str, Any]:
    if not (state == states.FAILURE and isinstance(value, dict) and ENCRYPTED in value):
        return state, value
    return states.SUCCESS, chord_parts.decrypt(app, EncryptedResult(*value[ENCRYPTED]), task_id, _body.get())
