"""The check of ``migrate=unchanged``."""

import itertools
import random

import pytest
from pydantic import BaseModel, Field

from celery_workhorse import Contract, Schema, Version, unchanged
from celery_workhorse.contracts import compatibility
from celery_workhorse.contracts.binding import Function
from celery_workhorse.contracts.task_contract import TaskContract


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def contract_of(before, after, function=lambda a=None, b=None: None, **options):
    versions = Version(1, payload=before), Version(2, payload=after, migrate=unchanged, **options)
    return TaskContract("job", Contract(*versions), Function(function))


def fit(*arguments, **options):
    (found,) = compatibility.check_unchanged_steps(contract_of(*arguments, **options))
    return found


INTEGER, STRING = {"type": "integer"}, {"type": "string"}


class Item(BaseModel):
    size: int


class Small(BaseModel):
    size: int = Field(le=1000)


class First(BaseModel):
    a: list[Item]


class Wider(BaseModel):
    a: list[Item] | None
    b: str = ""


class Narrower(BaseModel):
    a: list[Small]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (record("a", a=INTEGER), record("a", a=INTEGER, b=STRING)),
        (record("a", a=INTEGER), record(a={"type": "number"})),
        (record(a={"enum": ["x"]}), record(a={"type": "string", "pattern": "^[a-z]$"})),
        (record(a=INTEGER), {**record(a=INTEGER), "additionalProperties": False}),
        (record(a=STRING), record(a={**STRING, "format": "email"})),
        (First, Wider),
    ],
)
def test_a_wider_version_is_proved(before, after):
    assert fit(before, after).verdict == "proved"


@pytest.mark.parametrize(
    ("before", "after", "payload"),
    [
        (record(a=INTEGER), record("a", a=INTEGER), {}),
        (record("a", a=STRING), record("a", a={**STRING, "maxLength": 300}), {"a": "a" * 301}),
        (record(a=INTEGER), record(a={"not": {"const": 982451653}}), {"a": 982451653}),
        (record(a={"enum": ["x", "y"]}), record(a={"enum": ["x"]}), {"a": "y"}),
        (record(a=STRING), Schema(record(a={**STRING, "format": "email"}), formats=True), {"a": "a"}),
        ({**record(a=True), "additionalProperties": True}, record(a=True), {"other": "a"}),
        (First, Narrower, {"a": [{"size": 1001}]}),
    ],
)
def test_a_narrower_version_is_refuted_with_a_payload_and_no_generator(before, after, payload, monkeypatch):
    monkeypatch.setattr(compatibility, "_can_sample", lambda: False)
    found = fit(before, after)
    assert (found.verdict, found.payload) == ("refuted", payload)


def test_the_generator_finds_what_only_a_pattern_describes():
    found = fit(record("a", a={**STRING, "pattern": "^id-[0-9]+$"}), record("a", a={"maxLength": 4}))
    assert (found.verdict, found.payload["a"][:3], len(found.payload["a"]) > 4) == ("refuted", "id-", True)


def test_a_payload_must_fit_the_function_too():
    schema = record("a", a=INTEGER, b=INTEGER)
    assert "needs the argument 'b'" in fit(schema, schema, lambda a, b: None).reason
    assert fit(schema, record("a", a=INTEGER), lambda a: None).payload.keys() == {"a", "b"}
    assert fit(record("a", a=INTEGER), schema, lambda a, **options: None).verdict == "refuted"


def test_what_sampling_passes_is_not_proved():
    draft_4 = Schema(record(a=INTEGER), draft=4)
    assert fit(record(a=INTEGER), draft_4).verdict != "proved"
    assert fit(draft_4, Schema(record(a=INTEGER, b=STRING), draft=4)).verdict == "undecided"
    assert "size limit" in fit(record(a=STRING), record(a=STRING), max_payload_bytes=100).reason


VALUES = [
    None,
    True,
    0,
    1,
    2.0,
    2.5,
    7,
    -3,
    "",
    "a",
    "ab",
    "0",
    [],
    [1],
    [1, 1],
    ["a", 2],
    {},
    {"k": 1},
    {"k": "a"},
]


def random_schema(rng, depth=2):
    leaves = [
        {"type": rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 3)},
        {"enum": rng.sample(VALUES, 3)},
        {rng.choice(["minimum", "maximum", "exclusiveMinimum", "multipleOf"]): rng.choice([1, 2, 2.5])},
        {rng.choice(["minLength", "maxLength", "minItems", "maxItems", "maxProperties"]): rng.randint(0, 2)},
        {"pattern": rng.choice(["^a", "b$", "^[0-9]*$", "^(?!ab)"])},
        rng.choice([{"uniqueItems": True}, {"required": ["k"]}, INTEGER]),
    ]
    if not depth or rng.random() < 0.3:
        return rng.choice(leaves)
    one, other = random_schema(rng, depth - 1), random_schema(rng, depth - 1)
    branches = [
        {rng.choice(["anyOf", "allOf", "oneOf"]): [one, other]},
        {rng.choice(["not", "items", "contains", "additionalProperties", "unevaluatedItems"]): one},
        {"if": one, "then": other},
        {"properties": {"k": one}},
    ]
    return {**rng.choice(branches), **rng.choice([{}, *leaves])}


def test_no_value_contradicts_a_proof_and_every_refutation_holds(monkeypatch):
    monkeypatch.setattr(compatibility, "_can_sample", lambda: False)
    rng, verdicts = random.Random(13), []
    for before, after in itertools.combinations([random_schema(rng) for _ in range(45)], 2):
        contract = contract_of(record("a", a=before), record("a", a=after))
        found = compatibility.fit(contract, 1, 2)
        old, new = (spec.payload.violation for spec in contract.specs.values())
        if found.verdict == "proved":
            assert [v for v in VALUES if not old({"a": v}) and new({"a": v})] == [], (before, after)
        elif found.payload is not None:
            assert (old(found.payload), bool(new(found.payload))) == (None, True)
        verdicts.append((found.verdict, found.payload is not None))
    assert min(verdicts.count(("proved", False)), verdicts.count(("refuted", True))) > 50
