"""Each draft's own rules, unknown keywords, patterns, formats and the options of ``Schema``."""

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_workhorse import ContractDefinitionError, Schema, Version
from celery_workhorse.contracts.schemas.keywords import same_meaning
from tests.contracts.strategies import seeded

ORACLES = {
    4: jsonschema.Draft4Validator,
    6: jsonschema.Draft6Validator,
    7: jsonschema.Draft7Validator,
    2019: jsonschema.Draft201909Validator,
    2020: jsonschema.Draft202012Validator,
}


def compiled(source, **options):
    return Version(1, result=Schema(source, **options)).result


def verdicts(schema, *values):
    return [schema.violation(value) is None for value in values]


def refusal(source, **options):
    with pytest.raises(ContractDefinitionError) as caught:
        compiled(source, **options)
    return str(caught.value)


def schemas_of(draft):
    """The keywords whose meaning differs between drafts."""
    bound = st.booleans() if draft == 4 else st.integers(0, 2)
    leaves = st.fixed_dictionaries(
        {"minimum": st.integers(0, 2)},
        optional={
            "type": st.sampled_from(["integer", "array", ["integer", "object"], ["integer", "number"]]),
            "exclusiveMinimum": bound,
            "$ref": st.just("#/definitions/small"),
        },
    )

    def around(inner):
        tuples = st.lists(inner, min_size=1, max_size=2)
        optional = {"not": inner, "items": inner, "properties": st.fixed_dictionaries({"a": inner})}
        if draft == 2020:
            optional["prefixItems"] = tuples
        else:
            optional.update(items=inner | tuples, additionalItems=inner)
        if draft <= 7:
            optional["dependencies"] = st.fixed_dictionaries({"a": st.just(["b"]) | inner})
        return st.fixed_dictionaries({}, optional=optional)

    return st.recursive(leaves, around, max_leaves=4)


NUMBERS = [0, 1, 1.0, 2, 2.5, 3]
VALUES = [*NUMBERS, *([1, n, 0] for n in NUMBERS), *({"a": n} for n in NUMBERS), {"a": 1, "b": 1}, [], "a"]


@pytest.mark.parametrize("draft", ORACLES)
def test_each_draft_judges_as_jsonschema_does(draft):
    seen = set()

    @seeded(60)
    @given(schemas_of(draft))
    def check(schema):
        oracle = ORACLES[draft]
        document = {
            **schema,
            "$schema": oracle.META_SCHEMA["$schema"],
            "definitions": {"small": {"maximum": 2}},
        }
        expected = [oracle(document).is_valid(value) for value in VALUES]
        assert verdicts(compiled(document), *VALUES) == expected
        seen.update(expected)

    check()
    assert seen == {True, False}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("end", ["", "#"])
def test_any_usual_spelling_chooses_the_draft_and_the_option_overrides_it(scheme, end):
    document = {"$schema": f"{scheme}://json-schema.org/draft-04/schema{end}", "type": "integer"}
    assert compiled(document).violation(1.0) == ("/type", "it must meet type: integer")
    assert compiled(document, draft=7).violation(1.0) is None


@pytest.mark.parametrize(
    ("document", "draft"),
    [
        ({"$schema": "https://vendor.example/meta"}, 7),
        ({"definitions": {}}, 7),
        ({"id": "order"}, 4),
        ({"dependencies": {"a": ["b"]}}, 7),
        ({"items": [{}]}, 7),
        ({"minimum": 1, "exclusiveMinimum": True}, 4),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, 6),
    ],
)
def test_a_schema_of_another_draft_is_told_the_option_that_loads_it(document, draft):
    assert f"draft={draft}" in refusal(document)
    compiled(document, draft=draft)


@pytest.mark.parametrize(
    ("draft", "anchor", "reference"),
    [
        (2020, {"$dynamicAnchor": "node"}, {"$dynamicRef": "#node"}),
        (2019, {"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
    ],
)
def test_a_dynamic_reference_leads_to_the_schema_that_extends_it(draft, anchor, reference):
    tree = {"$id": "tree", **anchor, "properties": {"child": reference}}
    strict = {"$id": "strict", **anchor, "$ref": "tree", "unevaluatedProperties": False}
    document = {
        "$id": "https://example.com/both",
        "$defs": {"tree": tree, "strict": strict},
        "properties": {"open": {"$ref": "tree"}, "closed": {"$ref": "strict"}},
    }
    odd = {"child": {"other": 1}}
    values = {"open": odd}, {"closed": odd}, {"closed": {"child": {}}}
    assert verdicts(compiled(document, draft=draft), *values) == [True, False, True]


def test_a_reference_to_a_metaschema_needs_no_file():
    schema = compiled({"$ref": "https://json-schema.org/draft/2020-12/schema"})
    assert verdicts(schema, {"items": {"type": "string"}}, {"items": {"type": "str"}}) == [True, False]


@pytest.mark.parametrize("keyword", ["example", "x-required", "note", "tsType", "@type", "enumNames", "xml"])
def test_an_unknown_keyword_is_an_annotation(keyword):
    assert compiled({"type": "string", keyword: ["a"]}).document == {"type": "string"}


@pytest.mark.parametrize(
    "keyword", ["requierd", "require", "tpye", "min_length", "Items", "ref", "nullable", "sensitive", "min"]
)
def test_a_keyword_that_was_meant_as_a_rule_is_refused_with_the_cure(keyword):
    document = {"properties": {"a": {keyword: True}}}
    assert f"at /properties/a/{keyword}: " in refusal(document)
    assert f'ignore=["{keyword}"]' in refusal(document)
    assert compiled(document, ignore=[keyword]).document == {"properties": {"a": {}}}


def test_the_cure_names_every_keyword_and_cannot_switch_off_a_rule():
    document = {"requierd": [], "enums": [], "items": {"maxLenght": 1}, "type": "array"}
    assert 'ignore=["enums", "requierd", "maxLenght"]' in refusal(document, ignore=["enums"])
    assert compiled(document, ignore=["enums", "requierd", "maxLenght", "type"]).violation(1)


def test_keys_that_are_not_under_properties_are_refused():
    assert 'put it under "properties"' in refusal({"to": {"type": "string"}})


def test_nullable_is_a_rule_of_openapi_3_0():
    document = {"type": "string", "nullable": True}
    assert 'draft="openapi-3.0"' in refusal(document)
    assert verdicts(compiled(document, draft="openapi-3.0"), "a", None, 1) == [True, True, False]


def test_an_annotation_of_the_wrong_type_is_left_out():
    assert compiled({"title": 5, "examples": "a", "minimum": 1}).document == {"minimum": 1}


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?=.*\d)(?!x)", "a1", "x1"),
        (r"(?<!a)b", "cb", "ab"),
        (r"^(.)\1$", "aa", "ab"),
        (r"^[\w-.]+$", "a-.", "a,"),
        (r"^{\d{2}}\Z", "{12}", "{1}"),
    ],
)
def test_patterns_as_other_validators_take_them(pattern, good, bad):
    assert verdicts(compiled({"pattern": pattern}), good, bad) == [True, False]


ENDLESS = r"^(?=a)(a|aa)+\1$"


@pytest.mark.parametrize("document", [{"pattern": ENDLESS}, {"not": {"pattern": ENDLESS}}])
def test_passing_the_backtracking_limit_is_a_violation(document):
    assert "10,000 backtracking steps" in compiled(document).violation("a" * 200 + "!").reason


def test_format_is_a_rule_only_on_request_and_then_part_of_the_version():
    day, time = {"format": "date"}, {"format": "time"}
    assert verdicts(compiled(day), "2024-02-30") == [True]
    assert verdicts(compiled(day, formats=True), "2024-02-29", "2024-02-30") == [True, False]
    assert same_meaning(compiled(day).document, compiled(time).document)
    assert not same_meaning(compiled(day).document, compiled(day, formats=True).document)
    assert not same_meaning(compiled(day, formats=True).document, compiled(time, formats=True).document)
    assert "Did you mean 'date-time'" in refusal({"format": "datetime"}, formats=True)
    assert verdicts(compiled({"format": "int32"}, formats=True), 2**40) == [True]


@pytest.mark.parametrize(
    "options",
    [{"draft": 5}, {"draft": [7]}, {"search": "schemas"}, {"search": ["no such folder"]}, {"ignore": "a"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ContractDefinitionError, match=f"Schema's {next(iter(options))}"):
        Schema({}, **options)


def test_a_type_can_have_options():
    version = Version(1, payload=Schema(dict[str, int], formats=True))
    assert (version.has_types, version.payload_type) == (True, dict[str, int])
    assert verdicts(version.payload, {"a": 1}, {"a": "1"}) == [True, False]


def chain(length, link):
    links = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"x-sensitive": True}}}


@pytest.mark.parametrize(
    ("length", "link", "message"),
    [
        (101, lambda reference: reference, "more than 100 deep"),
        (40, lambda reference: {"allOf": [reference, reference]}, "1,000,000 subschemas to one value"),
        (10_001, lambda reference: {"items": reference}, "more than 10,000 subschemas"),
        (40, lambda reference: {"properties": {"a": reference, "b": reference}}, "more than 1,000 places"),
    ],
)
def test_a_schema_past_a_limit_is_refused(length, link, message):
    assert message in refusal(chain(length, link))


def test_the_longest_chain_validates_the_deepest_value():
    document = chain(97, lambda reference: {**reference, "minItems": 1})
    document["$defs"]["97"] = {"type": "array", "items": {"$ref": "#"}}
    value = 1
    for _ in range(127):
        value = [value]
    assert compiled(document).violation(value).schema_path == "/$defs/97/type"
