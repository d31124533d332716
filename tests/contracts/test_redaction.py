import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_workhorse import Contract, ContractDefinitionError, Version, WorkhorseError, unchanged
from celery_workhorse.contracts.binding import Function
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.redaction.by_key import remove, remove_from_call
from celery_workhorse.contracts.redaction.calls import (
    redact_call,
    redact_message,
    redact_signature,
    stored_resolver,
)
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.contracts.task_contract import TaskContract
from tests.contracts.strategies import NAMES, VALUES, seeded

LOGIN = ContractHeaders(
    "login", 1, ("user", "token", "site"), sensitive=Sensitive(payload=frozenset(["token"]))
)


def signature(*args, immutable=False, **options):
    return {
        "task": "login",
        "args": args,
        "kwargs": {},
        "immutable": immutable,
        "options": {**LOGIN.fields, **options},
    }


@pytest.mark.parametrize(
    ("keys", "value", "shown"),
    [
        (["a"], {"a": 1, "b": {"a": 2}}, {"b": {"a": 2}}),
        (["a/b"], {"a/b": 1, "a": {"b": 2}}, {"a": {"b": 2}}),
        (["/a~1b/~0"], {"a/b": {"~": 1, "c": 2}}, {"a/b": {"c": 2}}),
        (["/*/t"], {"x": {"t": 1}, "y": {"t": 2, "u": 3}, "z": 4}, {"x": {}, "y": {"u": 3}, "z": 4}),
        (["/a/*/t"], {"a": ({"t": 1}, [1])}, {"a": ({}, [1])}),
        (["/a/1"], {"a": [0, 1, 2]}, {"a": [0, 2]}),
        (["/a/1"], {"a": {1: "by integer key"}}, {"a": {}}),
        (["/a/b/c", "/a"], {"a": {"b": 1}}, {}),
        (["/*/x", "/a/y"], {"a": {"x": 1, "y": 2, "z": 3}}, {"a": {"z": 3}}),
        (["/a/t"], {"a": object(), "b": b"kept"}, {"b": b"kept"}),
        (["t"], "no object", "no object"),
    ],
)
def test_keys_are_removed_and_nothing_else(keys, value, shown):
    assert remove(frozenset(keys), value) == shown


def test_arguments_after_a_removed_one_are_shown_by_name():
    assert remove_from_call(LOGIN.sensitive, LOGIN.parameters, ("ann", "secret", "shop"), {}) == (
        ("ann",),
        {"site": "shop"},
    )


def test_arguments_without_names_are_not_shown():
    assert remove_from_call(LOGIN.sensitive, None, ("secret",), {"site": "shop"}) == ((), {"site": "shop"})
    assert remove_from_call(LOGIN.sensitive, ("user",), ("ann", "secret"), {}) == (("ann",), {})


def test_a_message_is_redacted_by_its_own_labels_with_all_that_it_embeds():
    header = {
        "task": "celery.group",
        "subtask_type": "group",
        "kwargs": {"tasks": [signature("secret", "shop")]},
    }
    chord = {
        "task": "celery.chord",
        "subtask_type": "chord",
        "kwargs": {"header": header, "body": signature("bob", "secret", immutable=True), "kwargs": {}},
    }
    shared = {**chord, "kwargs": {**chord["kwargs"], "kwargs": {"token": "secret"}}}
    embed = {
        "chain": [signature("secret", "shop", link=[signature("secret")]), chord, shared],
        "errbacks": [signature("secret")],
        "contract_original": {"version": 2, "payload": {"token": "secret"}},
    }
    headers = {"task": "login", "argsrepr": "('ann', 'secret')", **LOGIN.fields}
    shown = redact_message("login", headers, [["ann", "secret"], {}, embed])

    assert "secret" not in json.dumps(shown)
    assert shown["args"] == ["ann"]
    step, chord, _ = shown["embedded"]["chain"]
    assert (step["args"], step["kwargs"], chord["kwargs"]["body"]["args"]) == ((), {"site": "shop"}, ("bob",))


def test_a_signature_that_may_be_partial_shows_no_positional_argument():
    assert redact_signature(signature("secret", "shop"))["args"] == ()
    assert redact_signature(signature("ann", "secret", "shop"))["args"] == ("ann",)


def contract(**options):
    def login(user, site, token): ...

    versions = Version(1, parameters=["user", "token"]), Version(2, migrate=unchanged, **options)
    return TaskContract("login", Contract(*versions, on_newer="run"), Function(login))


def test_stored_documents_cover_a_message_that_has_no_label():
    resolve = stored_resolver({"login": contract(sensitive_payload_keys=["token"]).as_policy()}.get, {})

    def shown(args, **headers):
        return redact_message("login", {"task": "login", **headers}, [args, {}, {}], resolve)["args"]

    assert shown(["ann", "shop", "secret"], contract_version=2) == ["ann", "shop"]
    assert shown(["ann", "secret"], contract_version="1") == ["ann"]
    assert shown(["ann", "shop", "secret"]) == ["ann"]
    assert shown(["ann", "secret"], contract_version=9) == []


KEYS = NAMES | st.lists(NAMES | st.sampled_from(["~0", "~1", "-", "1"]), max_size=3).map(
    lambda s: "/" + "/".join(s)
)


def test_any_key_is_refused_at_definition_or_only_ever_removes():
    checked = []

    @seeded(300)
    @given(st.lists(KEYS | VALUES, max_size=3), VALUES)
    def check(keys, value):
        try:
            marked = Version(1, sensitive_payload_keys=keys).sensitive_payload_keys
        except ContractDefinitionError:
            return
        before = copy.deepcopy(value)
        shown = remove(marked, value)
        checked.append(shown != before)
        assert value == before
        assert len(json.dumps(shown)) <= len(json.dumps(value))
        assert not (
            isinstance(shown, dict) and {key for key in marked if not key.startswith("/")} & shown.keys()
        )

    check()
    assert any(checked)


LABEL_FIELDS = st.sampled_from(
    ["version", "parameters", "earlier", "sensitive", "result_version", "continues"]
)
PLAUSIBLE = st.sampled_from(
    [1, 2, 3, "beta", ["user", "*rest"], [2], {"payload": ["/*"]}, {"inherited": ["a"]}]
)
LABELS = st.dictionaries(LABEL_FIELDS, PLAUSIBLE | VALUES, max_size=4).map(
    lambda d: json.dumps({"task": "login", **d})
)
HEADERS = st.fixed_dictionaries(
    {},
    optional={
        "contract_version": PLAUSIBLE | VALUES | st.sampled_from(["9" * 5000, 2**70, "٣"]),
        "contract_label": LABELS | VALUES | st.sampled_from(["[" * 60_000, "{" * 70_000, "9" * 5000]),
    },
)
ORIGINALS = VALUES | st.fixed_dictionaries({"version": PLAUSIBLE | VALUES, "payload": VALUES})
FUZZED = contract(sensitive_payload_keys=["token"])


@seeded(700)
@given(HEADERS, ORIGINALS, st.lists(VALUES, max_size=3), VALUES)
def test_any_headers_end_in_a_call_or_in_one_of_our_errors(headers, original, args, embed):
    resolve = stored_resolver({"login": FUZZED.as_policy()}.get, {})
    body = [args, {"token": "secret"}, {"chain": embed}]
    assert "secret" not in str(redact_message("login", {"task": "login", **headers}, body, resolve))
    try:
        call = Call(ContractHeaders.read("login", headers), args, {"token": "secret"}, original)
        FUZZED.must_wait(call)
        accepted = FUZZED.accept(call)
    except WorkhorseError as error:
        outcome = str(error)
    else:
        outcome = str(accepted.result_version)
        assert len(accepted.args) + len(accepted.kwargs) == 3
    assert "secret" not in outcome


@pytest.mark.parametrize("kind", ["chain", "group", "chord"])
def test_a_whole_canvas_as_one_call_shows_its_tasks_without_their_secrets(kind):
    task = {"task": "login", "args": ["ann", "secret"], "options": dict(LOGIN.fields), "immutable": True}
    parts = {"header": [task], "body": task} if kind == "chord" else {"tasks": [task]}
    shown = str(redact_call(f"celery.{kind}", {}, ["secret"], parts))
    assert "ann" in shown
    assert "secret" not in shown
