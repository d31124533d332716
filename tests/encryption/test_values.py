"""Encryption takes exactly what redaction hides, and gives back what the serializer alone would have."""

import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu.serialization import dumps, loads

from celery_workhorse import DecryptionError
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.redaction.by_key import remove_from_call
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.encryption import values
from celery_workhorse.encryption.keyring import Keyring
from tests.contracts.strategies import seeded
from tests.support.site import build_app
from tests.system.encryption.tasks import NEW_KEY, OLD_KEY, TYPED, keys

ACCEPT = {"accept_content": ["json", "msgpack", "pickle", "yaml"]}
KEYRING = Keyring.of(build_app(None, {**keys(NEW_KEY), **ACCEPT}))

NAMES = st.sampled_from(["a", "b", "0", "*", "x/y~"])
TREES = st.recursive(
    st.sampled_from(["leaf", "leaf", '{"a": "leaf"}', None, 1]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES | st.just(1), inner, max_size=3),
    max_leaves=8,
)
POINTERS = st.lists(st.sampled_from(["/a", "/b", "/0", "/1", "/*", "/x~1y~0"]), min_size=1, max_size=3)
KEYS = st.frozensets(POINTERS.map("".join) | st.sampled_from(["a", "b"]), max_size=2)
PARAMETERS = st.sampled_from([None, ("a",), ("b", "a"), ("b", "*a"), ("*a",)])


def numbered(value, numbers):
    if isinstance(value, dict):
        return {key: numbered(item, numbers) for key, item in value.items()}
    if isinstance(value, list):
        return [numbered(item, numbers) for item in value]
    return value.replace("leaf", f"leaf{next(numbers)}") if isinstance(value, str) else value


def leaves(value):
    return set(re.findall(r"leaf\d+", repr(value)))


def transmitted(value, serializer="json"):
    content_type, encoding, data = dumps(value, serializer)
    return loads(data, content_type, encoding, accept=[content_type])


def call_of(args=(), kwargs=None, payload=("token",), parameters=("user", "token"), task="login"):
    headers = ContractHeaders(task, 1, parameters, sensitive=Sensitive(frozenset(payload)))
    return Call(headers, args, kwargs or {})


def encrypted(call, serializer="json", task_id="id"):
    call = values.encrypt_call(KEYRING, call, task_id, serializer)
    return Call(call.contract_headers, *transmitted(call[1:], serializer))


@seeded(300)
@given(st.lists(TREES, max_size=3), st.dictionaries(NAMES, TREES, max_size=2), KEYS, KEYS, PARAMETERS)
def test_what_redaction_hides_is_encrypted_and_comes_back(args, kwargs, payload, inherited, parameters):
    args, kwargs = numbered([args, kwargs], itertools.count())
    sensitive = Sensitive(payload, inherited=inherited)
    call = Call(ContractHeaders("task", 1, parameters, sensitive=sensitive), args, kwargs)
    before = repr(call)
    stored = encrypted(call)

    assert repr(call) == before
    assert list(values.decrypt_call(KEYRING, stored, "id")[1:3]) == transmitted([args, kwargs])
    shown = leaves(remove_from_call(Sensitive(payload), parameters, args, {})) | leaves(
        remove_from_call(Sensitive(payload), parameters, (), kwargs)
    )
    shown &= leaves(remove_from_call(Sensitive(inherited=inherited), parameters, args, kwargs))
    assert leaves(stored) <= shown
    # A dict with a key that is no string is encrypted whole, if any of it is.
    if "1: " not in before:
        assert leaves(stored) == shown


@pytest.mark.parametrize("serializer", ["json", "msgpack", "pickle", "yaml"])
@pytest.mark.parametrize(
    "value",
    ["", "päss\n\0", "<encrypted>", "v1:00000000:id:AAAA", None, 0, 1.5, [1, (2,)], {"a": {}}, b"\xff"],
    ids=lambda value: repr(value)[:20],
)
def test_a_value_arrives_as_it_would_without_encryption(serializer, value):
    stored = encrypted(call_of(("ann", value)), serializer)
    assert stored.args == ["ann", "<encrypted>"]
    arrived = values.decrypt_call(KEYRING, stored, "id").args[1]
    assert repr(arrived) == repr(transmitted([value], serializer)[0])


@pytest.mark.parametrize("value", [TYPED, "\ud800", "\ud83d\ude00"], ids=["types", "half", "pair"])
def test_json_keeps_what_kombu_keeps(value):
    stored = encrypted(call_of(kwargs={"token": value}))
    assert values.decrypt_call(KEYRING, stored, "id").kwargs == transmitted({"token": value})


def test_equal_values_have_different_ciphertexts():
    texts = [encrypted(call_of(("ann", "same"))).encrypted["/args/-1"] for _ in range(100)]
    assert len(set(texts)) == 100


def test_a_ciphertext_is_not_decoded_by_a_serializer_that_the_app_refuses():
    stored = encrypted(call_of(("ann", [1])), "pickle")
    with pytest.raises(DecryptionError, match="cannot decode it as application/x-python-serialize"):
        values.decrypt_call(Keyring.of(build_app(None, keys(NEW_KEY))), stored, "id")


def test_every_change_of_one_character_is_refused_or_changes_nothing():
    stored = encrypted(call_of(("ann", "secret")))
    text, refused = stored.encrypted["/args/-1"], 0
    for index, character in itertools.product(range(len(text)), "A0:\0é"):
        changed = stored._replace(encrypted={"/args/-1": text[:index] + character + text[index + 1 :]})
        try:
            assert values.decrypt_call(KEYRING, changed, "id").args == ["ann", "secret"]
        except DecryptionError:
            refused += 1
    assert refused > 4.5 * len(text)


@pytest.mark.parametrize(
    "ciphertexts",
    [
        "text",
        ["text"],
        {1: "text"},
        {"/args/-1": 5},
        {"/args/-9": ""},
        {"/args/x": ""},
        {"": ""},
        {"/a" * 5000: ""},
    ],
    ids=lambda value: json.dumps(value)[:20],
)
def test_malformed_ciphertexts_are_a_decryption_error(ciphertexts):
    with pytest.raises(DecryptionError):
        values.decrypt_call(KEYRING, call_of(["ann", "<encrypted>"])._replace(encrypted=ciphertexts), "id")


def test_an_error_names_the_key_that_is_missing():
    with pytest.raises(DecryptionError) as caught:
        values.decrypt_call(Keyring.of(build_app(None, keys(OLD_KEY))), encrypted(call_of(("a", "b"))), "id")
    assert caught.value.missing_key == KEYRING.ids[0]


def test_a_signature_keeps_its_ciphertexts_when_it_gets_more_arguments():
    signature = values.encrypt_call(KEYRING, call_of(("own",), {"pin": 1}, ["token", "pin"]), None, "json", 1)
    applied = signature._replace(args=["ann", *signature.args], kwargs={"pin": 2})
    sent = encrypted(applied)
    assert sent.encrypted["/args/-1"] == signature.encrypted["/args/-1"]
    assert values.decrypt_call(KEYRING, sent, "id")[1:3] == (["ann", "own"], {"pin": 2})


def test_a_key_that_is_marked_later_may_enclose_a_ciphertext():
    inner = values.encrypt_call(
        KEYRING, call_of(("ann", {"pin": 1, "b": 2}), None, ["/token/pin"]), None, "json"
    )
    sent = encrypted(inner._replace(contract_headers=call_of().contract_headers))
    assert sent.args == ["ann", "<encrypted>"]
    assert values.decrypt_call(KEYRING, sent, "id").args == ["ann", {"pin": 1, "b": 2}]
