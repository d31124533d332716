import pickle

import jsonschema
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from celery_workhorse import ContractDefinitionError, Schema, Version
from celery_workhorse.contracts.schemas.compiled import CompiledSchema
from celery_workhorse.contracts.schemas.drafts import DRAFTS
from celery_workhorse.contracts.schemas.keywords import same_meaning
from tests.contracts.strategies import SCHEMAS, VALUES, seeded


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            {"properties": {"a": {"requierd": []}}},
            "/properties/a/requierd: unknown keyword. Did you mean 'required'",
        ),
        ({"$ref": "other.json"}, r"/\$ref: no file has the path or the \$id 'other.json'.*search="),
        ({"items": {"$ref": "#/$defs/gone"}}, r"/items/\$ref: .* leads to no subschema"),
        ({"const": 3, "$ref": "#/const"}, "leads to no subschema"),
        ({"$dynamicRef": "#a"}, "leads to no subschema"),
        ({"$ref": "http://[x/"}, "not a valid reference"),
        ({"$ref": "#a", "not": {"$anchor": "a"}, "items": {"$anchor": "a"}}, "/items: .* the anchor 'a' too"),
        ({"allOf": [{"$ref": "#"}]}, "without end"),
        ({"pattern": "(a"}, "/pattern: '.a' is not a regular expression"),
        ({"patternProperties": {"[b-a]": True}}, r"/patternProperties/\[b-a\]: .* not a regular"),
        ({"properties": {"a": "string"}}, "/properties/a: a schema must be an object"),
        ({"properties": {"a": {"required": True}}}, "/properties/a/required: it must be a list of names"),
        ({"type": ["string", "nul"]}, "/type: 'nul' is not one of"),
        ({"minimum": "3"}, "/minimum: '3' is not of type 'number'"),
        ({"type": "str"}, r"/type: 'str' is not one of \['array', 'boolean'"),
        ({"items": [{}]}, "/items"),
        ({"maximum": float("inf")}, "infinity"),
    ],
)
def test_an_invalid_schema_is_refused_with_its_place(schema, message):
    with pytest.raises(ContractDefinitionError, match=f"Version 1: the result schema .*{message}"):
        Version(1, result=schema)


def test_references_anchors_and_keyword_like_names_are_allowed():
    schema = CompiledSchema.of(
        {
            "$id": "urn:example:tree",
            "$defs": {"a b": {"$anchor": "leaf", "type": "integer"}},
            "properties": {
                "$ref": {"$ref": "#leaf"},
                "requierd": {"$ref": "#/$defs/a%20b"},
                "more": {"$ref": "#"},
            },
        }
    )
    assert schema.violation({"$ref": 1, "more": {"requierd": 2}}) is None
    assert schema.violation({"more": {"requierd": "2"}}).schema_path == "/$defs/a b/type"
    assert pickle.loads(pickle.dumps(schema)).violation({"$ref": "1"}) is not None


@pytest.mark.parametrize("reference", ["#mail", "#/$defs/a%20b"])
def test_top_level_keys_are_found_behind_any_reference(reference):
    mail = {"$anchor": "mail", "properties": {"to": True, "cc": True}}
    assert CompiledSchema.of({"$ref": reference, "$defs": {"a b": mail}}).names_under("properties") == (
        "to",
        "cc",
    )


def test_a_pattern_that_would_backtrack_for_ever_gives_its_verdict():
    assert CompiledSchema.of({"pattern": "^(a+)+$"}).violation("a" * 100_000 + "!").schema_path == "/pattern"


@seeded(400)
@given(SCHEMAS, st.lists(VALUES, min_size=4, max_size=4))
def test_verdicts_agree_with_jsonschema(document, values):
    schema, oracle = CompiledSchema.of(document), jsonschema.Draft202012Validator(document)
    assert [schema.violation(value) is None for value in values] == [
        oracle.is_valid(value) for value in values
    ]


@pytest.mark.parametrize(
    ("document", "value", "valid_here"),
    [
        ({"multipleOf": 0.01}, 19.99, True),
        ({"pattern": "^a$"}, "a\n", False),
        ({"pattern": r"^\d$"}, "٣", False),
        ({"pattern": r"^\w$"}, "é", False),
    ],
)
def test_known_differences_from_jsonschema(document, value, valid_here):
    assert (CompiledSchema.of(document).violation(value) is None) is valid_here
    assert jsonschema.Draft202012Validator(document).is_valid(value) is not valid_here


def test_a_violation_holds_no_key_or_value_of_the_instance():
    checked = []

    @seeded(200)
    @given(SCHEMAS)
    def check(document):
        schema = CompiledSchema.of(document)
        for value in ("secret", ["secret", "secret"], {"secret": "secret", "a": {"secret": ["secret"]}}):
            checked.append(schema.violation(value))
            assert "secret" not in str(checked[-1])

    check()
    assert any(checked)


KEYWORDS = st.sampled_from(
    [
        *("$ref", "$defs", "$anchor", "$id", "$schema", "type", "properties", "items", "allOf", "not"),
        *("pattern", "patternProperties", "required", "enum", "multipleOf", "minLength", "dependentRequired"),
        *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "id", "dependencies", "additionalItems"),
        *("exclusiveMinimum", "nullable", "format", "x-sensitive"),
    ]
)
JUNK = st.sampled_from(
    ["#", "#/", "#/$defs/a", "#/not", "#a", "#%", "#/allOf/00", "(", "[", "\0", "\ud800", "object"]
)
FUZZED = st.recursive(
    VALUES | JUNK | st.sampled_from([10**30, 1e300, -1]),
    lambda inner: st.dictionaries(KEYWORDS | st.just("a"), inner, max_size=3) | st.lists(inner, max_size=2),
    max_leaves=5,
)


def test_any_schema_is_refused_at_definition_or_gives_verdicts():
    checked = []

    @seeded(600)
    @given(
        st.dictionaries(KEYWORDS, FUZZED, min_size=1, max_size=2), VALUES, st.sampled_from([None, *DRAFTS])
    )
    @example({"required": ["a"]}, {}, None)
    def check(document, value, draft):
        try:
            schema = Version(1, payload=Schema(document, draft=draft)).payload
        except ContractDefinitionError:
            return
        violation = schema.violation(value)
        checked.append(violation is None)
        assert violation is None or violation.reason
        assert same_meaning(schema.document, schema.document)

    check()
    assert set(checked) == {True, False}


def test_annotations_and_order_do_not_change_the_meaning():
    plain = {"properties": {"title": {"type": "string"}, "b": {}}, "required": ["title", "b"]}
    described = {
        "description": "A page",
        "required": ["b", "title"],
        "properties": {"b": True, "title": {"type": ["string"], "format": "email", "default": "x"}},
    }
    assert same_meaning(plain, described)
    assert not same_meaning(plain, {**plain, "properties": {"b": {}}})
    assert not same_meaning({"const": 1}, {"const": True})
    assert not same_meaning({"const": {"title": "a"}}, {"const": {"title": "b"}})
