import pytest
from celery import Celery
from pydantic import BaseModel, Field, SecretStr

from celery_workhorse import Contract, ContractDefinitionError, ContractTask, Version, unchanged

CARD = {"properties": {"number": True, "holder": True}}
PAYLOAD = {"properties": {"card": CARD, "cards": {"items": CARD}}}
RESULT = {"anyOf": [{"properties": {"refund_code": True}}, {"items": {"properties": {"session": True}}}]}


def pay(access_token, card=None, cards=(), api_key_id=None, **more): ...


def define(*versions, function=pay):
    with Celery(set_as_current=False) as app:
        return app.task(
            name="pay", base=ContractTask, contract=Contract(*versions), shared=False, lazy=False
        )(function)


@pytest.mark.parametrize(
    ("kind", "key", "advice"),
    [
        ("payload", "acess_token", "Did you mean 'access_token'"),
        ("payload", "accessToken", "Did you mean 'access_token'"),
        ("payload", "card.number", "Did you mean '/card/number'"),
        ("payload", "cards/*/number", r"Did you mean '/cards/\*/number'"),
        ("payload", "/card/nubmer", "Did you mean '/card/number'"),
        ("payload", "/cards/*/Number", r"Did you mean '/cards/\*/number'"),
        ("payload", "/Card/number", "Did you mean '/card/number'"),
        ("payload", "number", "not at the top level"),
        ("result", "refundcode", "Did you mean 'refund_code'"),
        ("result", "session", "not at the top level"),
    ],
)
def test_a_sensitive_key_that_misses_its_place_is_refused(kind, key, advice):
    version = Version(1, payload=PAYLOAD, result=RESULT, **{f"sensitive_{kind}_keys": [key]})
    with pytest.raises(ContractDefinitionError, match=f"Version 1 of pay .* sensitive_{kind}_keys.*{advice}"):
        define(version)


@pytest.mark.parametrize(
    "keys",
    [
        ["password", "api_key"],
        ["accessToken", "access_token"],
        ["number", "/card/number"],
        ["card.number", "card"],
        ["/cards/0/number", "/*/holder", "/card/cvc"],
        ["/access_token/numbers", "/card/cards"],
    ],
)
def test_a_key_is_accepted_if_it_resembles_no_name_or_that_one_is_hidden_too(keys):
    task = define(
        Version(
            1,
            payload=PAYLOAD,
            result=RESULT,
            sensitive_payload_keys=keys,
            sensitive_result_keys=["refund_code"],
        )
    )
    assert task.contract.versions[0].sensitive_payload_keys == set(keys)


def test_the_keys_of_secret_fields_are_no_misspellings_of_their_aliases():
    class Card(BaseModel):
        number: SecretStr = Field(alias="Number")

    class Payment(BaseModel):
        method: Card = Field(alias="card")
        cards: int = 1
        Method: int = 1

    keys = define(Version(1, payload=Payment)).contract.versions[0].sensitive_payload_keys
    assert keys == {"/card/Number", "/method/number"}


def test_a_later_argument_does_not_make_a_deployed_key_a_misspelling():
    def count(tokens): ...

    task = define(Version(1, sensitive_payload_keys=["token"]), Version(2, migrate=unchanged), function=count)
    assert repr(task.si(5)) == "pay(5)"


@pytest.mark.parametrize(
    ("parameters", "shown"), [(None, "pay(note=1)"), (["user", "token"], "pay('ann', note=1)")]
)
def test_positional_arguments_are_hidden_where_a_decorator_has_lost_their_names(parameters, shown):
    def wrapper(*args, **kwargs): ...

    task = define(Version(1, parameters=parameters, sensitive_payload_keys=["token"]), function=wrapper)
    assert repr(task.si("ann", "secret", note=1)) == shown
