"""Schemas in files: references, YAML, and the sensitive keys that they declare."""

import json
import socket

import pytest

from celery_workhorse import Contract, ContractDefinitionError, Schema, Version
from celery_workhorse.contracts.binding import Function
from celery_workhorse.contracts.schemas.keywords import same_meaning
from celery_workhorse.contracts.task_contract import TaskContract

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
POSITIVE = {"minimum": 1}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return path

    return write


def compiled(source, **options):
    return Version(1, result=Schema(source, **options)).result


def verdicts(schema, *values):
    return [schema.violation(value) is None for value in values]


def refusal(source, **options):
    with pytest.raises(ContractDefinitionError) as caught:
        compiled(source, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("own_id", "reference", "name", "sibling"),
    [
        (None, "n.json", "a/n.json", POSITIVE),
        (None, "file://n.json", "a/n.json", POSITIVE),
        (None, "../b/my%20n.yaml#/x/0", "b/my n.yaml", {"x": [POSITIVE]}),
        (None, "n.json#it", "a/n.json", {"definitions": {"n": {"$id": "#it", **POSITIVE}}}),
        (None, "number", "a/n.json", {"$id": "number", **POSITIVE}),
        (None, "urn:x:n", "a/n.yml", {"$id": "urn:x:n", **POSITIVE}),
        (
            None,
            "https://x.test/n",
            "a/other.json",
            {"$schema": DRAFT_4, "id": "https://x.test/n#", **POSITIVE},
        ),
        (None, "https://x.test/n", "a/all.json", {"$defs": {"n": {"$id": "https://x.test/n", **POSITIVE}}}),
        ("https://x.test/v1/root", "n.json", "a/n.json", POSITIVE),
        ("https://x.test/v1/root", "https://x.test/v1/n.json", "a/n.json", POSITIVE),
        ("https://x.test/v1/root", "/n", "a/other.json", {"$id": "https://x.test/n", **POSITIVE}),
        ("urn:x:root", "n.json", "a/n.json", POSITIVE),
    ],
)
def test_a_reference_finds_its_file_among_broken_and_unrelated_ones(write, own_id, reference, name, sibling):
    for other, content in {
        "a/0.json": "{",
        "a/1.yaml": "a: [",
        "a/2.json": [1],
        "a/3.json": {"$id": 3},
    }.items():
        write(other, content)
    write(name, sibling)
    root = write("a/root.json", {"$schema": DRAFT_7, "$id": own_id, "items": {"$ref": reference}})
    assert verdicts(compiled(root), [1], [0]) == [True, False]


def test_each_file_follows_its_own_draft_and_may_refer_back(write):
    old = {"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True, "items": {"$ref": "new.json"}}
    write("old.json", old)
    root = write("new.json", {"$ref": "old.json", "maximum": 3})
    assert verdicts(compiled(root), 1, 2, 4, [[2]], [[4]]) == [False, True, False, True, False]


def test_search_finds_a_file_by_id_or_by_the_end_of_its_url(write, tmp_path):
    write("shared/deep/one.json", {"$id": "https://x.test/n", **POSITIVE})
    write("shared/max.json", {"maximum": 3})
    write("shared/address.json", {"$id": "https://x.test/v1/address.json"})
    search = [tmp_path / "shared"]
    root = {"allOf": [{"$ref": "https://x.test/n"}, {"$ref": "https://x.test/v1/max.json"}]}
    assert verdicts(compiled(root, search=search), 0, 1, 4) == [False, True, False]
    assert "no file has" in refusal({"$ref": "https://x.test/v2/address.json"}, search=search)


def test_a_dict_finds_a_file_only_under_search(write, tmp_path):
    write("n.json", POSITIVE)
    assert verdicts(compiled({"$ref": "n.json"}, search=[tmp_path]), 0, 1) == [False, True]
    assert "search=" in refusal({"$ref": "n.json"})


def test_nothing_is_fetched(write):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/n.json"
        message = refusal(write("root.json", {"items": {"$ref": url}}))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert f"root.json at /items/$ref: no file has the path or the $id '{url}'" in message
    assert "search=" in message


@pytest.mark.parametrize(
    ("sibling", "message"),
    [
        ('{"x": ', "b.json: it is not valid JSON"),
        ({"y": {}}, "a.json at /$ref: 'b.json#/x' leads to no subschema in "),
        ({"x": {"items": {"minimum": "1"}}}, "b.json at /x/items/minimum: '1' is not of type 'number'"),
        ({"x": {"pattern": "("}}, "b.json at /x/pattern: "),
        ({"x": {"requierd": []}}, "b.json at /x/requierd: "),
        ({"x": {"$ref": "a.json"}}, "lead back to it without end"),
        ({"$schema": "https://vendor.test/meta", "x": {}}, "b.json at /$schema: "),
    ],
)
def test_an_error_names_the_file_and_the_place(write, sibling, message):
    write("b.json", sibling)
    assert message in refusal(write("a.json", {"$ref": "b.json#/x"}))


def test_two_different_files_with_one_id_are_refused(write):
    write("one.json", {"$id": "urn:x:n", "minimum": 1})
    write("two.json", {"$id": "urn:x:n", "minimum": 2})
    assert "two.json have the id 'urn:x:n'" in refusal(write("root.json", {"$ref": "urn:x:n"}))


OPENAPI = """\ufeff\
openapi: 3.1.0
info: {released: 2024-01-31, limit: .inf}
components:
  schemas:
    Switch: &switch
      required: [on]
      properties:
        on: {enum: [yes, no, 2024-01-31, 12:30, 010, 1e3, true, ~]}
        200: {$ref: "#/components/schemas/Count"}
    Closed:
      <<: *switch
      additionalProperties: false
    Count: {type: integer}
    Unrelated: {$ref: missing.yaml}
"""


def test_a_pointer_picks_a_schema_of_a_yaml_document(write):
    path = write("api.yaml", OPENAPI)
    schema = compiled(f"{path}#/components/schemas/Closed")
    listed = schema.document["properties"]["on"]["enum"]
    assert listed == ["yes", "no", "2024-01-31", "12:30", 10, 1000.0, True, None]
    values = {"on": "no", "200": 1}, {"on": "no", "200": "1"}, {"on": "no", "x": 1}
    assert verdicts(schema, *values) == [True, False, False]
    assert "#/components/schemas/NAME" in refusal(path)
    assert "would allow anything" in refusal(f"{path}#/components/schemas")
    assert "nothing at #/components/schemas/Gone" in refusal(f"{path}#/components/schemas/Gone")


BOMB = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BOMB, "aliases repeat more than 500,000 values"),
        ("items: &a {items: *a}", "contains its own alias"),
        ("[" * 100_000, "nest"),
        ("{items: " * 200 + "{}" + "}" * 200, "nested more than 128 levels"),
        ("type: string\ntype: integer", "the key 'type' twice"),
        ("a: 1\nb: [\n", "not valid YAML: while parsing"),
        ("type: string\n---\ntype: integer", "expected a single document"),
        ("const: !!python/name:os.getcwd ''", "has no meaning in JSON (line 1)"),
        ("? [a]\n: 1", "a key must be text"),
        ("$ref: #/a", "put it in quotes"),
        ("type: [string, null]", "Put it in quotes"),
        ("maximum: .inf", "at /maximum: it holds NaN or an infinity"),
        ("", "one JSON object"),
    ],
    ids=lambda text: text[:20],
)
def test_yaml_that_is_no_schema_is_refused_with_the_cause(write, content, message):
    assert message in refusal(write("bad.yaml", content))


def test_a_file_past_the_limit_is_refused(write):
    path = write("large.json", "")
    with path.open("wb") as file:
        file.truncate(2**30)
    assert "larger than 32 MiB" in refusal(path)


def test_a_bundle_is_compiled_once(write):
    write("n.json", POSITIVE)
    assert compiled(write("a.json", {"$ref": "n.json"})) is compiled(write("b.json", {"$ref": "n.json"}))


def test_where_a_rule_is_defined_does_not_change_the_meaning(write):
    inline = {"properties": {"n": POSITIVE, "next": {"$ref": "#"}}}
    root = write(
        "a.json", {"$schema": DRAFT_7, "properties": {"n": {"$ref": "n.json"}, "next": {"$ref": "#"}}}
    )
    write("n.json", {**POSITIVE, "title": "Count"})
    assert same_meaning(inline, compiled(root).document)
    write("n.json", {"minimum": 2})
    assert not same_meaning(inline, compiled(root).document)


SECRET = {"x-sensitive": True}


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        ({"properties": {"a": {"$ref": "pin.json"}, "b": {"$ref": "pin.json"}, "c": {}}}, {"a", "b"}),
        ({"properties": {"a": {"$ref": "open.json", **SECRET}, "b": {"$ref": "open.json"}}}, {"a"}),
        ({"properties": {"a": {"items": {"anyOf": [{"properties": {"b/c": SECRET}}]}}}}, {"/a/*/b~1c"}),
        ({"if": {}, "then": {"properties": {"a": {"items": [{}, SECRET]}}}}, {"/a/1"}),
        ({"properties": {"a": {"additionalProperties": SECRET}}}, {"/a/*"}),
        ({"properties": {"a": SECRET, "next": {"$ref": "#"}}}, {"a", "next"}),
        ({"properties": {"a": {"format": "password", "writeOnly": True}}}, set()),
    ],
)
def test_x_sensitive_marks_each_key_that_it_applies_to(write, schema, keys):
    write("pin.json", SECRET)
    write("open.json", {})
    assert Version(1, payload=write("a.json", {"$schema": DRAFT_7, **schema})).sensitive_payload_keys == keys


def test_a_mark_that_can_hide_nothing_is_refused():
    assert "only a key can be hidden" in refusal(SECRET)
    assert "true or false" in refusal({"items": {"x-sensitive": "yes"}})
    beside = {"$ref": "#/definitions/a", "definitions": {"a": {}}, "properties": {"pin": SECRET}}
    assert "at /properties: draft 7 ignores the rules beside a $ref" in refusal(beside, draft=7)


def test_binding_and_the_spelling_check_see_through_references(write):
    write("card.json", {"properties": {"number": {}}})
    write("base.json", {"properties": {"user": {}, "card": {"$ref": "card.json"}}})
    root = write("a.json", {"$schema": DRAFT_7, "allOf": [{"$ref": "base.json"}]})

    def contract(key):
        versions = Version(1, payload=root, sensitive_payload_keys=[key]), Version(2, migrate=dict)
        return TaskContract("pay", Contract(*versions), Function(lambda card, user: None))

    contract("/card/number").check_sensitive_keys()
    assert contract("/card/number").specs[1].parameters == ("user", "card")
    with pytest.raises(ContractDefinitionError, match="Did you mean '/card/number'"):
        contract("/card/nubmer").check_sensitive_keys()
