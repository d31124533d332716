import collections
import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_workhorse import ConfigurationError
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.redaction import sensitive_places
from celery_workhorse.contracts.redaction.calls import headers_as_sent, redact_with_headers
from celery_workhorse.contracts.redaction.texts import Texts
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import Sensitive
from celery_workhorse.contracts.sensitive_names import DEFAULT_PATTERNS, names_matching
from celery_workhorse.db.settings import sensitive_keys

SECRET = "s3cr3t-value"


def headers(*names):
    return ContractHeaders("task", sensitive=Sensitive(names=DEFAULT_PATTERNS), argument_names=names)


def shown(value):
    return redact_with_headers(headers("value"), [value], {}).args[0]


@pytest.mark.parametrize(
    "name",
    [
        "password",
        "PASSWORD",
        "smtpPassword",
        "new_password2",
        "PGPASSWORD",
        "reset_token",
        "csrftoken",
        "X-Api-Key",
        "apikey",
        "APIKey",
        "Authorization",
        "Set-Cookie",
        "private.key",
        "cardNumber",
        "AWS_SECRET_ACCESS_KEY",
        "client_secret",
        "db_pass",
        "cvv",
    ],
)
def test_the_usual_names_match_in_any_style(name):
    assert names_matching(DEFAULT_PATTERNS).match(name)


@pytest.mark.parametrize(
    "name",
    ["max_tokens", "token_count", "tokenizer", "secretary", "bypass", "author", "key", "cache_key", "", 5],
)
def test_other_names_do_not(name):
    assert not names_matching(DEFAULT_PATTERNS).match(name)


@pytest.mark.parametrize(
    ("pattern", "matches", "others"),
    [
        ("taxId", ["tax_id", "TAX-ID", "taxid"], ["tax", "my_tax_id"]),
        ("*_key", ["key", "sortKey"], ["monkey", "key_id"]),
        ("pin_*", ["pin", "pinCode"], ["ping", "spin_count"]),
        ("*_card_*", ["card", "theCardHolder"], ["discard", "cardinal"]),
        ("a*b*c", ["abc", "a_xb_bc"], ["acb", "abcd"]),
        ("code?", ["code_1", "codeA"], ["code", "code12"]),
        ("code[!0-4]", ["code5"], ["code4", "code"]),
        ("*", ["", "anything", "пароль"], []),
        ("Пароль", ["пароль"], ["роль"]),
    ],
)
def test_a_pattern_is_a_glob(pattern, matches, others):
    names = names_matching(sensitive_keys({"workhorse_sensitive_keys": [pattern]}))
    assert list(filter(names.match, matches + others)) == matches


@pytest.mark.parametrize(
    "setting", ["password", {"a": 1}, [""], [None], ["a["], ["[9-0]"], ["/card/number"], ["^token$"], ["__"]]
)
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(ConfigurationError, match="workhorse_sensitive_keys"):
        sensitive_keys({"workhorse_sensitive_keys": setting})


def test_input_that_would_take_a_power_of_its_size_is_done_within_the_time_limit():
    assert not names_matching(frozenset(["b*a*a*a*a*a*a*a"])).match("a" * 100_000)
    rows = [{"token": f"sk_live_{n:08}", "url": f"/?t=sk_live_{n:08}"} for n in range(20_000)]
    assert shown(rows) == [{"url": "/?t=[hidden]"}] * len(rows)
    doubled = {"token": SECRET}
    for _ in range(60):
        doubled = [doubled, doubled]
    assert shown(doubled) is not doubled


def test_arguments_after_a_hidden_one_are_shown_by_name():
    call = redact_with_headers(
        headers("user", "token", "url", "*rest"), ["ann", SECRET, f"?{SECRET}", 1, 2], {}
    )
    assert call == (("ann",), {"url": "?[hidden]", "rest": [1, 2]})


def test_an_object_with_a_secret_is_hidden_whole_and_a_circle_ends():
    login = dataclasses.make_dataclass("Login", ["user", "password"])
    circle = {"token": SECRET}
    circle["self"] = circle
    values = [login("ann", 1), collections.namedtuple("Pair", "user token")(1, 2), circle, {SECRET: 1}]
    assert shown(values) == ["[hidden]", "[hidden]", {"self": "[hidden]"}, {"[hidden]": 1}]


def test_no_code_runs_of_the_objects_that_a_secret_object_refers_to():
    class Lazy:
        def __repr__(self):
            printed.append(self)
            return "lazy"

    class Client:
        def __init__(self):
            self.key, self.pool = SECRET, [Lazy()]

    printed = []
    assert (shown({"credentials": Client(), "url": f"?{SECRET}"}), printed) == ({"url": "?[hidden]"}, [])


@pytest.mark.parametrize("others", [0, 100])
def test_a_short_secret_is_cut_only_as_a_word_and_secrets_may_overlap(others):
    texts = Texts.of(["abc", "0123456", "456789x", "Bearer t0ken-1", *(f"other{n}" for n in range(others))])
    assert texts.cut("abc, abcd 0123456789x t0ken-1 abc") == "[hidden], abcd [hidden] [hidden] [hidden]"


leaves = st.sampled_from([1, None, "plain", f"link?{SECRET}"])
keys = st.sampled_from(["a", "b", "resetToken", SECRET])
values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=8
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(values, values)
def test_encryption_covers_all_that_redaction_removes(first, second):
    call = Call(headers("first", "password"), [first, SECRET], {"second": second})
    places = sensitive_places.in_call(call, 0, headers_as_sent)
    stored = sensitive_places.replace_at(sensitive_places.parts_of(call), places, lambda *_: "x")
    assert SECRET not in json.dumps([stored, places, redact_with_headers(*call[:3])])
