"""Which tags a call gets as it is sent."""

import enum
import json
import uuid

import psycopg
import pytest
from celery import Celery, group

from celery_workhorse import (
    ConfigurationError,
    Contract,
    ContractDefinitionError,
    Version,
    contract_task,
    publish_on,
)
from celery_workhorse.contracts.tags import from_column
from celery_workhorse.db import tags as stored_tags
from celery_workhorse.db.sql_files import qualify
from tests.system.tags.tasks import ANY, MODULE

ODD = "a\"b\\,{c}=\n\x1b[31m '; --é"


def takes_much(customer=None, n=None, order_id=None, password=None, card=None): ...


class Plan(enum.Enum):
    GOLD = "gold"


@pytest.fixture(scope="module")
def site(shared_site):
    return shared_site


@pytest.fixture
def app(site):
    return site.app(MODULE)


def tags_of(site, result):
    ((tags,),) = site.query(
        "SELECT tags FROM workhorse.message WHERE task_id = %s", getattr(result, "id", result)
    )
    return tags and from_column(tags)


def test_arguments_pointers_defaults_and_the_callers_own_become_tags(site, app):
    @app.task(name="pack", tags=["order_id", "/order/customer", "/order/lines/0/sku", "plan"])
    def pack(order_id, order, plan=Plan.GOLD): ...

    customer = uuid.uuid4()
    result = pack.apply_async([4711, {"customer": customer, "lines": [{"sku": ODD}]}], tags={"ticket": 1.5})

    expected = {"order_id": "4711", "customer": str(customer), "sku": ODD, "plan": "gold", "ticket": "1.5"}
    assert tags_of(site, result) == expected
    assert tags_of(site, app.tasks["step"].delay(1)) is None


def test_every_route_stores_them(site, app):
    charge = app.tasks["charge"]
    results = [*group(charge.s(ODD), charge.s(ODD)).delay(), app.tasks["once"].delay(ODD, "")]
    with (
        psycopg.connect(site.url.replace("workhorse", "postgresql", 1)) as connection,
        publish_on(connection),
    ):
        results += [charge.delay(ODD), *group(charge.s(ODD), charge.s(ODD)).delay()]
    results.append(site.app(MODULE, task_protocol=1).tasks["charge"].delay(ODD))
    results += site.query("SELECT workhorse.enqueue('t', '{}', tags => %s)", json.dumps({"customer": ODD}))[0]

    assert [tags_of(site, result) for result in results] == [{"customer": ODD}] * 8


def test_a_debounced_task_has_the_tags_of_its_last_call(site, app):
    app.tasks["debounced"].delay("ann", "first")

    assert tags_of(site, app.tasks["debounced"].delay("ann", "last")) == {"customer": "ann", "note": "last"}


def test_the_setting_tags_every_task_that_has_such_an_argument_unless_it_is_sensitive(site):
    app = site.app(MODULE, workhorse_tags=["note", "tenant"])

    assert tags_of(site, app.tasks["fail"].delay("ann", "n")) == {"customer": "ann", "note": "n"}
    assert tags_of(site, app.tasks["step"].delay(tenant=3)) == {"tenant": "3"}
    assert tags_of(site, app.send_task("elsewhere", [1], {"tenant": 3})) == {"tenant": "3"}
    assert tags_of(site, app.tasks["mail"].delay("ann", "marked")) == {"customer": "ann"}


def test_a_call_in_an_older_version_has_the_tags_of_todays_arguments(site, app):
    result = app.tasks["mail"].apply_async(kwargs={"client": "ann", "note": ""}, contract_version=1)

    assert tags_of(site, result) == {"customer": "ann"}


@pytest.mark.parametrize("value", [["ann"], True, "é" * 101, "a\0b", "\ud800", 10**300], ids=range(6))
def test_an_argument_that_cannot_be_a_tag_is_left_out_with_one_warning(site, app, caplog, value):
    task = app.task(name=str(uuid.uuid4()), tags=["customer", "n"])(takes_much)

    assert [tags_of(site, task.delay(value, 1)) for _ in range(2)] == [{"n": "1"}] * 2
    assert caplog.text.count("goes without its tag 'customer'") == 1


def test_a_value_that_holds_a_secret_is_no_tag(site, app):
    result = app.tasks["charge"].delay("ann", order_id="link?s3cr3t-word", password="s3cr3t-word")

    assert tags_of(site, result) == {"customer": "ann"}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (["a"], "must be a dict"),
        ({"a": None}, "the NoneType given for 'a' is no value"),
        ({"a": "x" * 201}, "1 to 200 bytes"),
        ({"a=b": 1}, "is no name"),
        ({"api_token": 1}, "is sensitive"),
        ({"note": 1}, "is sensitive"),
        (dict.fromkeys("abcdefghi", 1), "may have 8"),
    ],
)
def test_bad_tags_from_the_caller_refuse_the_call(site, app, given, problem):
    app.tasks["step"].delay()
    mail, before = app.tasks["mail"], site.count("message")
    for send in (
        lambda: mail.apply_async(["ann", ""], tags=given),
        lambda: mail.apply(["ann", ""], tags=given),
        (app.tasks["step"].s() | mail.si("ann", "").set(tags=given)).delay,
    ):
        with pytest.raises(ConfigurationError, match=problem):
            send()
    assert site.count("message") == before


@pytest.mark.parametrize(
    "given",
    [
        "[]",
        '{"a": true}',
        '{"a": ""}',
        '{"a=b": 1}',
        '{"note": 1}',
        json.dumps(dict.fromkeys("abcdefghi", 1)),
    ],
)
def test_enqueue_refuses_bad_tags(site, app, given):
    app.tasks["mail"].delay("ann", "")

    with pytest.raises(psycopg.errors.InvalidParameterValue, match="tag"):
        site.query("SELECT workhorse.enqueue('mail', '{}', '2', tags => %s)", given)


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        (["order"], "does not take. Did you mean 'order_id'"),
        ("order_id", "must be a list"),
        (["password"], "is sensitive"),
        (["/card/api_key/id"], "is sensitive"),
        (["/card/id", "/order_id/id"], "two tags called 'id'"),
    ],
)
def test_a_bad_option_is_refused_where_its_task_is_defined(app, option, problem):
    with pytest.raises(ContractDefinitionError, match=problem):
        app.task(name="bad", tags=option, lazy=False)(takes_much)


def test_a_key_that_the_contract_marks_is_refused_as_a_tag(app):
    contract = Contract(Version(1, payload=ANY, sensitive_payload_keys=["card"]))

    with pytest.raises(ContractDefinitionError, match="is sensitive"):
        contract_task(app, name="bad", contract=contract, tags=["/card/id"], lazy=False)(takes_much)


def test_another_broker_is_refused():
    with Celery(broker="memory://", set_as_current=False) as app:
        define = contract_task(app, name="plain", shared=False, lazy=False)
        with pytest.raises(ConfigurationError, match="needs a workhorse:// broker"):
            define(takes_much).apply_async(tags={"a": 1})
        with pytest.raises(ConfigurationError, match="needs a workhorse:// broker"):
            contract_task(app, name="tagged", tags=["n"], shared=False, lazy=False)(takes_much)


@pytest.mark.parametrize(
    ("condition", "value"),
    [(stored_tags.HAS_TAGS, "'{customer=a=b}'::text[]"), (stored_tags.HAS_VALUE, "'a=b'")],
)
def test_the_index_serves_a_search(site, app, condition, value):
    result = app.tasks["charge"].delay("a=b")
    search = qualify(
        f"SELECT task_id FROM workhorse.message WHERE {condition.replace('?', value)}", "workhorse"
    )

    with psycopg.connect(site.url.replace("workhorse", "postgresql", 1)) as connection:
        connection.execute("SET enable_seqscan = off")
        assert (result.id,) in connection.execute(search).fetchall()
        assert "Index Cond: (workhorse.tag_buckets" in str(
            connection.execute(b"EXPLAIN " + search).fetchall()
        )
