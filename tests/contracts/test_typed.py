import dataclasses
import datetime
import decimal
import enum
import json
import subprocess
import sys
import typing
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

import pytest
from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Secret,
    SecretBytes,
    SecretStr,
    Tag,
    computed_field,
    create_model,
)
from pydantic.alias_generators import to_camel
from typing_extensions import NotRequired

from celery_workhorse.contracts import canonical
from celery_workhorse.contracts.definition import Version
from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.json_values import json_view
from celery_workhorse.contracts.redaction.by_key import remove
from celery_workhorse.contracts.schemas.keywords import essence, same_meaning


def accepts(source, value, kind="payload"):
    schema = getattr(Version(1, **{kind: source}), kind)
    return schema.violation(json_view(value)[0]) is None


def document(source):
    return Version(1, payload=source).payload.document


class MailModel(BaseModel):
    to: str
    copies: int = 1


@dataclasses.dataclass
class MailData:
    to: str
    copies: int = 1


class MailDict(typing.TypedDict):
    to: str
    copies: NotRequired[int]


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: SecretStr


class Invoice(BaseModel):
    kind: Literal["invoice"] = "invoice"
    days: int = 30


Method = Annotated[Card | Invoice, Field(discriminator="kind")]


class Folder(BaseModel):
    name: str
    password: SecretStr | None = None
    folders: list["Folder"] = []


@pytest.mark.parametrize("source", [MailModel, MailData, MailDict])
def test_a_model_a_dataclass_and_a_typed_dict_give_one_schema(source):
    assert essence(document(source)) == {
        "type": ["object"],
        "required": ["to"],
        "properties": {"to": {"type": ["string"]}, "copies": {"type": ["integer"]}},
    }
    assert list(document(source)["properties"]) == ["to", "copies"]


def test_typed_dicts_nest_and_may_be_partial():
    class Batch(typing.TypedDict, total=False):
        mails: Annotated[list[MailDict], Field(min_length=1)] | None

    assert accepts(Batch, {})
    assert accepts(Batch, {"mails": [{"to": "a"}]})
    assert not accepts(Batch, {"mails": [{"copies": 1}]})
    assert not accepts(Batch, {"mails": []})


@pytest.mark.parametrize(
    ("value", "valid"),
    [
        ({"kind": "card", "number": "4"}, True),
        ({"kind": "invoice"}, True),
        ({"kind": "card"}, False),
        ({"kind": "cash"}, False),
        ({"days": 3}, False),
    ],
)
def test_a_discriminated_union_needs_its_tag_as_a_field_and_as_the_whole_payload(value, valid):
    class Pay(BaseModel):
        method: Method

    assert accepts(Pay, {"method": value}) is valid
    assert accepts(Method, value) is valid


def test_members_that_a_function_tells_apart_may_overlap():
    members = Annotated[MailModel, Tag("model")] | Annotated[MailData, Tag("data")]
    assert accepts(Annotated[members, Discriminator(lambda _: "model")], {"to": "a"})


def test_python_values_are_checked_as_the_strings_that_they_travel_as():
    class Order(BaseModel):
        at: datetime.datetime
        id: uuid.UUID
        price: decimal.Decimal = Field(max_digits=5, decimal_places=2, ge=0)

    order = {"at": datetime.datetime.now(), "id": uuid.uuid4(), "price": decimal.Decimal("1.10")}
    assert accepts(Order, order)
    assert accepts(Order, {**order, "price": 1.5})
    assert not accepts(Order, {**order, "price": -1})
    assert not accepts(Order, {**order, "price": "dear"})


def test_keys_are_those_that_the_model_writes_and_takes_back():
    class Both(BaseModel):
        model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
        api_key: SecretStr

    class AliasOnly(BaseModel):
        sender: Both = Field(alias="from")

    assert accepts(AliasOnly, {"from": {"api_key": "k"}})
    assert not accepts(AliasOnly, {"sender": {"api_key": "k"}})
    assert accepts(AliasOnly, {"sender": {"api_key": "k"}}, "result")
    assert {"/from/api_key", "/from/apiKey"} <= Version(1, payload=AliasOnly).sensitive_payload_keys


@pytest.mark.parametrize("release", ["1.10.13", "2.7.0"])
def test_a_pydantic_that_would_hide_no_secret_is_refused(monkeypatch, release):
    monkeypatch.setattr("pydantic.VERSION", release)
    with pytest.raises(ContractDefinitionError, match=rf"2\.7\.4 or later, and this is {release}"):
        Version(1, payload=Card)


def test_a_result_is_what_the_model_writes():
    class Receipt(BaseModel):
        net: int
        internal: str = Field(exclude=True)

        @computed_field
        def gross(self) -> int:
            return 2 * self.net

    assert accepts(list[Receipt], [Receipt(net=1, internal="x")], "result")
    assert not accepts(list[Receipt], [{"net": 1}], "result")


@pytest.mark.parametrize("kind", ["payload", "result"])
def test_secret_fields_are_sensitive_wherever_they_lie(kind):
    class Job(BaseModel):
        name: str
        token: SecretStr = SecretStr("default-canary")
        key: SecretBytes | None
        pin: Secret[int]
        method: Method
        cards: list[Card]
        headers: dict[str, SecretStr]
        login: tuple[str, SecretStr]

    version = Version(1, **{kind: Job, f"sensitive_{kind}_keys": ["listed"]})
    assert getattr(version, f"sensitive_{kind}_keys") == {
        *("token", "key", "pin", "listed"),
        *("/method/number", "/cards/*/number", "/headers/*", "/login/1"),
    }
    schema = getattr(version, kind).document
    assert schema["properties"]["pin"]["type"] == "integer"
    assert "default" not in json.dumps(schema)


def test_a_recursive_type_validates_at_any_depth_and_hides_the_branch_with_secrets():
    assert accepts(Folder, {"name": "a", "folders": [{"name": "b", "folders": [{"name": "c"}]}]})
    assert not accepts(Folder, {"name": "a", "folders": [{"name": "b", "folders": [{}]}]})
    assert Version(1, payload=Folder).sensitive_payload_keys == {"password", "/folders/*"}


@pytest.mark.parametrize("has_secret", [False, True])
def test_the_keys_of_many_types_that_refer_to_each_other_stay_few_and_hide_every_secret(has_secret):
    names = [f"Table{number}" for number in range(12)]
    links = {name.lower(): (f"{name} | None", None) for name in names}
    secret = {"token": (SecretStr, None)} if has_secret else {}
    models = {name: create_model(name, **links, **(secret if name == "Table0" else {})) for name in names}
    for model in models.values():
        model.model_rebuild(_types_namespace=models)

    keys = Version(1, payload=models["Table1"]).sensitive_payload_keys
    assert bool(keys) is has_secret
    assert len(keys) < len(names) ** 3
    value = {"table0": {"token": "secret"}}
    for name in names[2:]:
        assert ("secret" in str(remove(keys, value))) is not has_secret
        value = {name.lower(): value}


def test_names_docstrings_defaults_and_the_order_of_a_union_are_no_change():
    class Colour(enum.Enum):
        RED = "red"
        BLUE = "blue"

    class Before(BaseModel):
        """Old words."""

        mail: MailModel | None
        colour: Colour = Colour.RED
        size: int | str = 1
        folder: Folder

    class Directory(BaseModel):
        name: str
        password: SecretStr | None = None
        folders: list["Directory"] = []

    class After(BaseModel):
        model_config = ConfigDict(title="Renamed", json_schema_extra={"x-team": "mail"})
        mail: MailData | None = Field(description="New words", examples=[None])
        colour: Literal["blue", "red"] = "blue"
        size: str | int = "big"
        folder: Directory

    class Changed(After):
        size: int = 1

    assert same_meaning(document(Before), document(After))
    assert not same_meaning(document(Before), document(Changed))


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ({"const": "a", "enum": ["a"], "type": "string"}, {"const": "a", "type": "string"}),
        ({"const": "a"}, {"const": "a", "type": "string"}),
        ({"type": "object"}, {"type": "object", "additionalProperties": True}),
        ({"type": "object"}, {"type": "object", "propertyNames": {"format": "uuid"}}),
        ({"allOf": [{"$ref": "#/$defs/A"}], "description": "d"}, {"$ref": "#/$defs/A", "description": "d"}),
    ],
)
def test_the_spellings_of_different_pydantic_releases_are_no_change(older, newer):
    def around(field):
        return canonical.form({"properties": {"field": field}, "$defs": {"A": {"type": "integer"}}})

    assert around(older) == around(newer)


def test_the_stored_form_of_a_type_stays_as_it_is():
    """If this fails after an upgrade of pydantic, users' deploys would too. Mend ``canonical``, not this."""

    class Everything(BaseModel):
        model_config = ConfigDict(extra="forbid")
        text: str = Field(min_length=1, pattern="^a")
        price: decimal.Decimal
        at: datetime.datetime
        span: datetime.timedelta
        data: dict[str, Any]
        counts: dict[int, float]
        pair: tuple[int, bytes]
        tags: set[str]
        method: Method

    string, integer = {"type": ["string"]}, {"type": ["integer"]}
    digits = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
    card = {"kind": {"enum": ["card"]}, "number": string}
    assert essence(document(Everything))["properties"] == {
        "text": {**string, "minLength": 1, "pattern": "^a"},
        "price": {"anyOf": [{**string, "pattern": digits}, {"type": ["number"]}]},
        "at": string,
        "span": string,
        "data": {"type": ["object"]},
        "counts": {"type": ["object"], "additionalProperties": {"type": ["number"]}},
        "pair": {"type": ["array"], "prefixItems": [integer, string], "minItems": 2, "maxItems": 2},
        "tags": {"type": ["array"], "items": string, "uniqueItems": True},
        "method": {
            "type": ["object"],
            "required": ["kind"],
            "anyOf": [
                {"type": ["object"], "properties": {"days": integer, "kind": {"enum": ["invoice"]}}},
                {"type": ["object"], "properties": card, "required": ["number"]},
            ],
        },
    }


@dataclasses.dataclass
class WithCallback:
    callback: Callable[[], None]


@dataclasses.dataclass
class Unfinished:
    later: "NotDefinedAnywhere"  # noqa: F821


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"payload": WithCallback}, "CallableSchema"),
        ({"payload": Unfinished}, "not (fully )?defined"),
        ({"payload": type("Plain", (), {})}, "Plain"),
        ({"payload": list[int]}, "its type must be object"),
        ({"payload": MailModel(to="a")}, "a dict, a type or a file's path, not MailModel"),
        ({"result": SecretStr}, "put the secret in a field"),
    ],
)
def test_a_type_that_cannot_be_a_schema_is_refused_with_the_cause(options, cause):
    with pytest.raises(ContractDefinitionError, match=f"^Version 1: .*{cause}"):
        Version(1, **options)


def test_without_pydantic_a_type_names_the_extra_and_a_dict_still_works():
    script = """
import sys; sys.modules["pydantic"] = None
from celery_workhorse.contracts.definition import Version
Version(1, payload={"type": "object"})
Version(2, result=int)
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "Version 2: the result schema is refused as a type: reading types needs pydantic" in errors


def test_a_type_that_doubles_at_each_level_is_refused_before_it_is_written_out():
    model = int
    for level in range(16):
        model = create_model(f"Level{level}", left=(model, ...), right=(model, ...))
    with pytest.raises(ContractDefinitionError, match="more than 50,000 parts"):
        document(model)


SCHEMA = {"type": "object", "properties": {"größe": {"enum": ["groß"]}}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("as_path", [str, lambda path: path])
def test_a_json_file_is_read_as_editors_save_it(tmp_path, encoding, as_path):
    path = tmp_path / "mail.json"
    path.write_text(json.dumps(SCHEMA, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert document(as_path(path)) == SCHEMA


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not valid JSON"),
        (b'{\n"type": "object",\n}', r"not valid JSON.* line \d"),
        (b'{"required": ["a"], "required": []}', "the key 'required' twice"),
        (b'{"title": "gr\xf6\xdfe"}', "utf-8"),
        (b"[]", "one JSON object"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    path = tmp_path / "mail.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ContractDefinitionError, match=f"mail.json: .*{cause}"):
        document(path)
