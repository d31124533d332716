"""Values on their way through a real worker."""

import datetime
import decimal
import math
import uuid

import celery
import pytest

from celery_workhorse import ContractValidationError, SizeLimitError
from tests.support import wait_until
from tests.system.contracts.journal import noted
from tests.system.contracts.values_app import MODULE, Order, Sku


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.settings.update(workhorse_max_result_bytes=1000, accept_content=["json", "pickle"])
    shared_site.worker(MODULE)
    return shared_site.app(MODULE)


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_rich_values_are_validated_as_strings_and_arrive_as_plain_celery_gives_them(
    app, shared_site, serializer
):
    zone = datetime.timezone(datetime.timedelta(hours=2))
    values = (
        datetime.datetime(2030, 1, 2, tzinfo=zone),
        decimal.Decimal("1.10"),
        uuid.uuid4(),
        b"\xff",
        "\0\ud800",
    )
    for name in ("strings", "plain"):
        sent = app.tasks[name].apply_async([(*values, Sku("a"))], serializer=serializer)
        assert sent.get(30) == [*values, Sku("a")]
    assert repr(noted(shared_site, "strings")[-1]) == repr(noted(shared_site, "plain")[-1])


def test_nan_is_refused_with_a_contract_and_passes_without(app):
    with pytest.raises(ContractValidationError, match="NaN"):
        app.tasks["strings"].delay([math.nan])
    assert math.isnan(app.tasks["plain"].delay(math.nan).get(30))


def test_migration_comes_before_pydantic_parses(app):
    assert app.tasks["double"].apply_async([{"euros": 2}], contract_version=1).get(30) == {"cents": 400}


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery itself cannot send a model before 5.7")
def test_a_pydantic_model_can_be_passed_and_returned(app):
    assert app.tasks["double"].delay(Order(cents=2)).get(30) == {"cents": 4}


def test_a_bad_result_is_a_failed_attempt(app, shared_site):
    assert app.tasks["second_try"].delay([1, "good"]).get(30) == "good"
    failed = app.tasks["second_try"].delay([1, 2])
    with pytest.raises(ContractValidationError) as caught:
        failed.get(30)
    assert (caught.value.task, caught.value.kind, caught.value.schema_path) == (
        "second_try",
        "result",
        "/type",
    )
    wait_until(lambda: shared_site.count("dead_letter WHERE task_id = %s", failed.id))


def test_the_result_setting_covers_plain_tasks(app, shared_site):
    assert len(app.tasks["repeat"].delay(998).get(30)) == 998
    with pytest.raises(SizeLimitError) as caught:
        app.tasks["repeat"].delay(999).get(30)
    assert (caught.value.actual_bytes, caught.value.max_bytes) == (1001, 1000)
    assert noted(shared_site, "repeat") == [998, 999, 999]


def test_a_step_that_its_parents_result_does_not_fit_fails_and_the_parent_does_not(app):
    step = (app.tasks["plain"].s([1]) | app.tasks["strings"].s()).delay()
    with pytest.raises(ContractValidationError, match="payload of strings"):
        step.get(30)
    assert step.parent.get(30) == [1]


def test_a_replacement_is_checked_as_a_new_call(app):
    assert app.tasks["hand_over"].delay(["a"]).get(30) == ["a"]
    with pytest.raises(ContractValidationError, match="payload of strings"):
        app.tasks["hand_over"].delay([1]).get(30)


@pytest.mark.parametrize(
    "headers", [{"contract_version": [1]}, {"contract_label": "{"}, {"contract_label": 1}]
)
def test_a_malformed_header_fails_only_its_own_task(app, headers):
    result = app.AsyncResult(str(uuid.uuid4()))
    message = app.amqp.as_task_v2(result.id, "strings", [["a"]])
    with app.producer_or_acquire() as producer:
        producer.publish(message.body, headers={**message.headers, **headers}, routing_key="celery")
    with pytest.raises(ContractValidationError, match="malformed"):
        result.get(30)


def test_a_message_of_celerys_first_protocol_counts_as_unversioned(app):
    result = app.AsyncResult(str(uuid.uuid4()))
    with app.producer_or_acquire() as producer:
        producer.publish(app.amqp.as_task_v1(result.id, "double", [{"euros": 1}]).body, routing_key="celery")
    assert result.get(30) == {"cents": 200}
