"""Models as arguments and results, case by case. test_generated_models.py covers their combinations."""

import dataclasses
import datetime
import json
import sys
from typing import Annotated, Any

import pytest
from celery import chord, group
from kombu.exceptions import EncodeError
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    SecretStr,
    computed_field,
    create_model,
    field_validator,
    model_validator,
)

from celery_workhorse import ContractValidationError, Version

SECRET = "secret-canary"


class Item(BaseModel):
    size: int = Field(10, alias="pageSize")


class RequiredItem(BaseModel):
    size: int = Field(alias="pageSize")


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")
    net: int
    lines: Json[list[int]]

    @computed_field
    def gross(self) -> int:
        return 2 * self.net


class Hidden(BaseModel):
    masked: Annotated[SecretStr, PlainSerializer(lambda _: "***")]
    excluded: SecretStr = Field(SecretStr("default"), exclude=True)


class Note(BaseModel):
    text: str
    internal: str = Field("", exclude=True)


class Login(BaseModel):
    user: str
    password: SecretStr


class Base(BaseModel):
    name: str


class Derived(Base):
    rank: int


class InText(BaseModel):
    login: Json[Login]


class Untyped(BaseModel):
    data: dict[str, Any]


class InvalidDefault(BaseModel):
    name: str = None


class SharedKey(BaseModel):
    arn: str = Field(alias="id")
    name: str = Field(alias="id")


def returning(result):
    def produce():
        return result

    return produce


def holder(annotation, **options):
    return create_model("Holder", item=(annotation, Field(**options)))


@pytest.fixture
def receiver(eager_app, define):
    """``receiver(model)`` is a task that takes the model. It has what it got in ``received``."""

    def make(model, *, pydantic=True, version=None, name="receiver", **options):
        def receive(item: model):
            task.received.append(item)

        version = version or Version(1, payload=holder(model))
        task = define(eager_app, version, name=name, pydantic=pydantic, **options)(receive)
        task.received = []
        return task

    return make


SAMPLES = [
    Item(pageSize=50),
    RequiredItem(pageSize=50),
    Order(net=2, lines="[1, 2]"),
    Hidden(masked=SECRET, excluded=SECRET),
    Note(text="its excluded field has the default"),
    InText(login=json.dumps({"user": "ann", "password": SECRET})),
    Untyped(data={"at": datetime.datetime(2024, 1, 2)}),
    InvalidDefault(),
    SharedKey(id="a"),
]


@pytest.mark.parametrize("serializer", ["json", "pickle"])
@pytest.mark.parametrize("sent", SAMPLES, ids=lambda sent: type(sent).__name__)
def test_an_instance_of_the_contracts_model_arrives_equal(receiver, sent, serializer):
    task = receiver(type(sent), serializer=serializer)
    task.delay(sent).get()
    group(task.s(), task.s()).delay(sent).get()
    assert task.received == [sent] * 3
    assert SECRET not in repr(task.si(sent))


def test_a_message_has_the_keys_of_the_schema(receiver):
    assert receiver(Item).s(Item(pageSize=50)).args == ({"pageSize": 50},)


def test_without_a_type_for_it_a_model_keeps_the_keys_that_it_writes(receiver):
    task = receiver(Item, pydantic=False, version=Version(1, sensitive_payload_keys=["token"]))
    task.delay(Item(pageSize=50))
    assert task.received == [{"size": 50}]


def test_a_message_that_has_a_fields_name_in_place_of_its_alias_keeps_the_value(receiver):
    task = receiver(Item)
    task.delay({"size": 50})
    assert task.received == [Item(pageSize=50)]


def test_an_instance_may_stand_for_all_the_keyword_arguments(eager_app, define):
    @define(eager_app, Version(1, payload=Order))
    def job(net, lines):
        return Order(net=net, lines=lines).lines

    assert job.apply_async(kwargs=Order(net=1, lines="[3]")).get() == [3]


def test_a_retry_may_pass_an_instance(eager_app, define):
    @define(eager_app, Version(1, payload=holder(RequiredItem)), bind=True, pydantic=True)
    def job(self, item: RequiredItem):
        return item.size if self.request.retries else self.retry(kwargs={"item": RequiredItem(pageSize=2)})

    assert job.delay(item=RequiredItem(pageSize=1)).get() == 2


@pytest.mark.parametrize("pydantic", [True, False])
@pytest.mark.parametrize(
    ("sent", "field"),
    [
        (Note(text="a", internal=SECRET), "item.internal"),
        (holder(Annotated[str, PlainSerializer(lambda _: "***")])(item=SECRET), "item.item"),
        (holder(dict[str, Note])(item={SECRET: Note(text="a", internal="b")}), "item.item.*.internal"),
        (holder(list[Base])(item=[Derived(name="a", rank=1)]), "item.item.*.rank"),
        (holder(dict[SecretStr, int])(item={SECRET: 1}), "item.item"),
        (holder(bytes)(item=b"\xff"), "item.item"),
    ],
)
def test_a_value_that_would_be_lost_is_refused_by_the_name_of_its_field(receiver, sent, field, pydantic):
    task = receiver(type(sent), pydantic=pydantic)
    for enqueue in (task.delay, task.s):
        with pytest.raises(ContractValidationError) as refused:
            enqueue(sent)
        assert f"the field {field!r}" in str(refused.value)
        assert SECRET not in str(refused.value)
        assert refused.value.__context__ is None
    assert task.received == []


def test_a_subclass_is_refused_where_the_handlers_model_would_drop_its_fields(receiver):
    with pytest.raises(ContractValidationError, match=r"'item\.rank'"):
        receiver(Base).delay(Derived(name="a", rank=1))


def test_validators_run_in_the_caller_only_for_a_handler_that_would_run_them(receiver):
    class Doubled(BaseModel):
        size: int

        @field_validator("size")
        def double(cls, size):
            return 2 * size

    plain = receiver(Doubled, pydantic=False, name="plain")
    plain.delay(Doubled(size=1))
    assert plain.received == [{"size": 2}]
    with pytest.raises(ContractValidationError, match=r"'item\.size'"):
        receiver(Doubled).delay(Doubled(size=1))


def test_a_validator_that_changes_its_input_does_not_change_the_message(receiver):
    class Consuming(BaseModel):
        size: int

        @model_validator(mode="before")
        def take(cls, data):
            return {"size": data.pop("size")}

    assert receiver(Consuming).s(Consuming(size=1)).args == ({"size": 1},)


def test_a_secret_field_that_is_not_sensitive_is_named_and_not_unwrapped(receiver):
    with pytest.raises(EncodeError, match=r"'item\.password' holds a SecretStr"):
        receiver(Login, version=Version(1)).delay(Login(user="ann", password=SECRET))


def test_a_contract_that_is_not_enforced_logs_the_loss(receiver, caplog):
    task = receiver(Note, contract_options={"enforce": False})
    task.delay(Note(text="a", internal="b"))
    assert task.received == [Note(text="a")]
    assert "'item.internal'" in caplog.text


def test_a_secret_may_be_among_the_rest_of_the_arguments(eager_app, define):
    @define(eager_app, Version(1, payload=create_model("Logins", logins=(list[Login], ...))))
    def job(*logins):
        return [login["password"] == SECRET for login in logins]

    assert job.delay(*[Login(user="ann", password=SECRET)] * 2).get() == [True, True]


def test_a_value_that_holds_itself_twice_is_refused_without_being_walked_for_ever(receiver):
    endless = []
    endless += [endless, endless]
    with pytest.raises(ContractValidationError, match="nested more than"):
        receiver(list, pydantic=False).delay(endless)


@pytest.mark.parametrize("sent", [Item(pageSize=50), RequiredItem(pageSize=50), Order(net=1, lines="[1]")])
def test_a_caller_gets_what_a_model_writes_and_the_next_step_gets_the_model(
    eager_app, define, receiver, sent
):
    produce = define(eager_app, Version(1, result=type(sent)))(returning(sent))
    task = receiver(type(sent))
    assert (produce.s() | task.s()).delay().parent.get() == sent.model_dump()
    assert task.received == [sent]


@pytest.mark.parametrize("sent", [Note(text="a", internal="b"), Hidden(masked=SECRET, excluded=SECRET)])
def test_a_result_that_loses_a_value_fails_only_if_a_task_would_get_it(eager_app, define, receiver, sent):
    produce = define(eager_app, Version(1, result=type(sent)))(returning(sent))
    task = receiver(Any, pydantic=False)
    assert produce.delay().get().items() <= sent.model_dump().items()
    (produce.s() | task.si(None)).delay().get()
    for canvas in (produce.s() | task.s(), chord([produce.s()], task.s()), produce.s().set(link=task.s())):
        with pytest.raises(ContractValidationError, match=r"result of job .*'(internal|excluded)'"):
            canvas.delay().get()
    assert task.received == [None]


def test_a_result_fails_if_a_next_step_without_a_contract_would_take_a_default(eager_app, define):
    produce = define(eager_app, Version(1, result=Item))(returning(Item(pageSize=50)))

    @eager_app.task(pydantic=True, shared=False)
    def plain(item: Item): ...

    with pytest.raises(ContractValidationError, match="'size'"):
        (produce.s() | plain.s()).delay().get()


@pytest.mark.parametrize(
    ("alias", "given"),
    [
        (AliasChoices("pw", "pass"), {"pass": SECRET}),
        (AliasPath("auth", 1), {"auth": ["ann", SECRET]}),
        (AliasChoices("pw", AliasPath("auth", "pw")), {"auth": {"pw": SECRET}}),
    ],
)
@pytest.mark.parametrize("marked_by", ["its type", "a listed key", "a listed key, with no payload type"])
def test_a_sensitive_field_is_hidden_under_every_key_that_it_is_read_from(receiver, alias, given, marked_by):
    field = SecretStr if marked_by == "its type" else str
    model = create_model("Account", word=(field, Field("", validation_alias=alias)))
    options = {} if field is SecretStr else {"sensitive_payload_keys": ["/item/word"]}
    payload = True if marked_by.endswith("no payload type") else holder(model)
    task = receiver(model, version=Version(1, payload=payload, **options))
    for sent in (given, model(**given)):
        assert SECRET in str(task.si(sent).args)
        assert SECRET not in repr(task.si(sent))


@dataclasses.dataclass
class Scalars:
    name: str
    count: int


@pytest.mark.parametrize("payload", [Scalars, {"type": "object"}])
def test_a_call_with_only_scalars_runs_none_of_the_code_for_models(eager_app, define, payload):
    eager_app.conf.task_always_eager = False

    @define(eager_app, Version(1, payload=payload))
    def job(name, count): ...

    job.delay("warm", 1)
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    try:
        job.delay("ann", count=1)
    finally:
        sys.setprofile(None)
    ours = [code for code in called if "celery_workhorse" in code.co_filename]
    for_models = ("instances.py", "model_", "task_models.py", "eager")
    assert [code.co_name for code in ours if any(part in code.co_filename for part in for_models)] == [
        "only_scalars"
    ]
