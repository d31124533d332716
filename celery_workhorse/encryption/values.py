"""Encrypting and decrypting the sensitive values of one call or one result.

Each value is replaced by ``PLACEHOLDER``, and its ciphertext is kept apart, under the JSON Pointer of its
place. So no value that a caller passes is ever taken for a ciphertext.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import DecryptionError
from celery_workhorse.contracts.headers import PLACEHOLDER
from celery_workhorse.contracts.pointers import Steps, pointer, split_pointer
from celery_workhorse.contracts.redaction import sensitive_places
from celery_workhorse.contracts.redaction.calls import HeaderResolver, headers_as_sent
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import Keys
from celery_workhorse.encryption.keyring import Keyring, Owner

Ciphertexts = dict[str, str]

# In place of a task's name, for a result that is stored outside a message.
_RESULT = "a result"


def plain_places(call: Call, supplied: signatures.Supplied, resolve: HeaderResolver) -> list[Steps]:
    """The places of the call's sensitive values that are not encrypted."""
    places = sensitive_places.in_call(call, supplied, resolve)
    if len(places) > 1:
        places = sensitive_places.outermost(places)
    if not call.encrypted:
        return places
    parts = sensitive_places.parts_of(call)
    return [
        place
        for place in places
        if not (pointer(place) in call.encrypted and _is_placeholder(sensitive_places.value_at(parts, place)))
    ]


def encrypt_call(
    keyring: Keyring,
    call: Call,
    task_id: str | None,
    serializer: str,
    supplied: signatures.Supplied = 0,
    resolve: HeaderResolver = headers_as_sent,
) -> Call:
    """What is encrypted already stays as it is, so that only its own task's worker ever decrypts it."""
    if supplied == 0 and not call.encrypted and (whole := sensitive_places.whole_arguments(call)) is not None:
        covered = {place for _, place in whole}
        if covered.issuperset(pointer(place[:2]) for place in sensitive_places.by_names(call, resolve)):
            return _encrypt_arguments(keyring, call, whole, task_id, serializer) if whole else call
    places = plain_places(call, supplied, resolve)
    kept = _not_overridden(call) if call.encrypted else {}
    if not (places or call.encrypted):
        return call
    owner = _owner(call, task_id, ())
    parts = _encrypt(keyring, sensitive_places.parts_of(call), places, owner, serializer, kept)
    # A list, because the worker decrypts into it, and pickle would keep a tuple.
    return Call(call.contract_headers, list(parts["args"]), parts["kwargs"], parts["original"], kept or None)


def decrypt_call(keyring: Keyring, call: Call, task_id: str | None, other_names: Sequence[str] = ()) -> Call:
    """Raises ``DecryptionError``. ``other_names`` are the names that its task has had before."""
    if not call.encrypted:
        return call
    owner = _owner(call, task_id, other_names)
    whole = sensitive_places.whole_arguments(call)
    if whole and type(call.encrypted) is dict and len(whole) == len(call.encrypted):
        try:
            return _decrypt_arguments(keyring, call, whole, owner)
        except LookupError:
            pass
    require_every_ciphertext(call)
    parts = _decrypt(keyring, sensitive_places.parts_of(call), call.encrypted, owner)
    return Call(call.contract_headers, parts["args"], parts["kwargs"], parts["original"])


def require_every_ciphertext(call: Call, resolve: HeaderResolver = headers_as_sent) -> None:
    """For a message that says it is encrypted: no handler may get a placeholder for its value."""
    parts = sensitive_places.parts_of(call)
    if not isinstance(call.encrypted or {}, dict):
        call = call._replace(encrypted=None)
    for place in plain_places(call._replace(contract_headers=resolve(call.contract_headers)), 0, resolve):
        if _is_placeholder(sensitive_places.value_at(parts, place)):
            raise DecryptionError(call.contract_headers.task, "Its ciphertext is missing from the message.")


class EncryptedResult(NamedTuple):
    """A result on its way to another task, as a chord part or a ``finish_on`` record holds it."""

    result: Any
    ciphertexts: Ciphertexts
    # The sensitive keys, which the chord's body may not know of.
    keys: Sequence[str]


def encrypt_result(
    keyring: Keyring, keys: Keys, result: Any, task_id: str, serializer: str
) -> EncryptedResult | None:
    """None if there is nothing to encrypt, or no key."""
    places = sensitive_places.outermost(sensitive_places.in_result(keys, result)) if keyring else []
    if not places:
        return None
    ciphertexts: Ciphertexts = {}
    parts = _encrypt(keyring, {"result": result}, places, ([_RESULT], task_id), serializer, ciphertexts)
    return EncryptedResult(parts["result"], ciphertexts, sorted(keys))


def decrypt_result(keyring: Keyring, stored: EncryptedResult, task_id: str) -> Any:
    return _decrypt(keyring, {"result": stored.result}, stored.ciphertexts, ([_RESULT], task_id))["result"]


def _owner(call: Call, task_id: str | None, other_names: Sequence[str]) -> Owner:
    name = call.contract_headers.task
    if name not in signatures.MAPS:
        return (name, *other_names), task_id
    target = signatures.map_target(call.kwargs)["task"]
    return [f"{name} of {one}" for one in (target, *other_names)], task_id


def _is_placeholder(value: Any) -> bool:
    return type(value) is str and value == PLACEHOLDER


def _not_overridden(call: Call) -> Ciphertexts:
    """Applying a signature can give one of its keyword arguments another value."""

    def is_overridden(place: Steps) -> bool:
        if len(place) < 2 or place[0] != "kwargs" or place[1] not in call.kwargs:
            return False
        value = call.kwargs
        with contextlib.suppress(LookupError):
            for step in place[1:]:
                if _is_placeholder(value := sensitive_places.value_at(value, (step,))):
                    return False
        return True

    return {place: text for place, text in call.encrypted.items() if not is_overridden(split_pointer(place))}


def _encrypt_arguments(
    keyring: Keyring, call: Call, places: list[tuple[Any, str]], task_id: str | None, serializer: str
) -> Call:
    args, kwargs, ciphertexts = list(call.args), dict(call.kwargs), {}
    owner = (call.contract_headers.task,), task_id
    for index, place in places:
        holder: Any = args if type(index) is int else kwargs
        ciphertexts[place] = keyring.encrypt(holder[index], serializer, owner, place)
        holder[index] = PLACEHOLDER
    return Call(call.contract_headers, args, kwargs, None, ciphertexts)


def _decrypt_arguments(keyring: Keyring, call: Call, places: list[tuple[Any, str]], owner: Owner) -> Call:
    args, kwargs = list(call.args), dict(call.kwargs)
    for index, place in places:
        holder: Any = args if type(index) is int else kwargs
        if holder[index] != PLACEHOLDER:
            raise LookupError
        holder[index] = keyring.decrypt(call.encrypted[place], owner, place)
    return Call(call.contract_headers, args, kwargs)


def _encrypt(
    keyring: Keyring, parts: Any, places: list[Steps], owner: Owner, serializer: str, into: Ciphertexts
) -> Any:
    def encrypt(steps: Steps, value: Any) -> str:
        place = pointer(steps)
        into[place] = keyring.encrypt(value, serializer, owner, place)
        return PLACEHOLDER

    return sensitive_places.replace_at(parts, places, encrypt)


def _decrypt(keyring: Keyring, parts: Any, ciphertexts: Any, owner: Owner) -> Any:
    def decrypt(steps: Steps, value: Any) -> Any:
        if not _is_placeholder(value):
            raise LookupError
        return keyring.decrypt(ciphertexts[places[steps]], owner, places[steps])

    if isinstance(ciphertexts, Mapping) and all(isinstance(place, str) for place in ciphertexts):
        places = {split_pointer(place): place for place in ciphertexts}
        try:
            return sensitive_places.replace_at(parts, list(places), decrypt)
        except (LookupError, RecursionError):
            pass
    raise DecryptionError(owner[0][0], "It does not fit the arguments that it is stored with.")
