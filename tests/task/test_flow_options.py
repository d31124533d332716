"""The options ``unique`` and ``limits``: what is refused, and which calls have one key."""

import datetime
import decimal
import enum
import uuid

import pytest
from celery import Celery

from celery_workhorse import (
    Concurrency,
    ConfigurationError,
    ContractDefinitionError,
    ContractTask,
    Debounce,
    Rate,
    Unique,
)

_UNSET = object()


def define(app=None, name="orders.ship", base=ContractTask, **options):
    app = app or Celery(broker="workhorse://nobody@127.0.0.1:1/none", set_as_current=False)

    @app.task(name=name, base=base, shared=False, lazy=False, **options)
    def ship(order_id, note="none", *, sentinel=_UNSET): ...

    return ship


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"unique": True}, "option unique of orders.ship must be a Unique"),
        ({"unique": Unique}, "option unique of orders.ship must be a Unique"),
        ({"unique": Concurrency(1)}, "option unique of orders.ship must be a Unique"),
        ({"unique": Unique(by="order_id")}, r"orders.ship has Unique\(.*by must be a list"),
        ({"unique": Unique(by=["order"])}, "does not take 'order'. Did you mean 'order_id'"),
        ({"unique": Unique(by=["/orders/id"])}, "does not take 'orders'"),
        ({"unique": Unique(by=["order_id.shop"])}, "write a JSON Pointer: '/order_id/shop'"),
        ({"unique": Unique(until="done")}, 'until must be "finished" or "started"'),
        ({"unique": Unique(seconds=0)}, "seconds must be a number of seconds"),
        ({"unique": Unique(seconds=datetime.timedelta(1))}, "seconds must be a number of seconds"),
        ({"unique": Debounce(float("nan"))}, r"orders.ship has Debounce\(.*seconds must be"),
        ({"unique": Debounce(5, max_wait=1)}, "max_wait must not be less than seconds"),
        ({"limits": Concurrency(1)}, "option limits of orders.ship must be a list"),
        ({"limits": [Unique()]}, "option limits of orders.ship must be a list"),
        ({"limits": [Concurrency(0)]}, r"orders.ship has Concurrency\(.*limit must be a whole number"),
        ({"limits": [Concurrency(True)]}, "limit must be a whole number"),
        ({"limits": [Rate("10/s")]}, r"orders.ship has Rate\(.*limit must be a whole number"),
        ({"limits": [Rate(1, per=-1)]}, "per must be a number of seconds"),
        ({"limits": [Rate(1, by=None)]}, "by must be a list"),
        ({"limits": [Rate(1, name="")]}, "name must be a text"),
        (
            {"limits": [Rate(1, name="api"), Rate(9, per=60, name="api")]},
            "another rate limit of the task has",
        ),
        ({"limits": [Rate(1)] * 9}, "has 9 limits, and may have 8"),
        ({"unique": Unique(), "base": None}, "orders.ship has the option unique but is no ContractTask"),
        ({"limits": [Rate(1)], "base": None}, "orders.ship has the option limits but is no ContractTask"),
    ],
)
def test_a_bad_option_fails_at_definition_and_names_the_task(options, said):
    with pytest.raises(ContractDefinitionError, match=said):
        define(**options)


def test_tasks_that_share_a_limit_must_agree_on_it():
    app = define(limits=[Rate(5, name="api")]).app
    define(app, "agrees", limits=[Rate(5, name="api")])
    with pytest.raises(ContractDefinitionError, match=r"differs and orders\.ship share the limit 'api'"):
        define(app, "differs", limits=[Rate(5, per=60, name="api")])


@pytest.mark.parametrize("options", [{"unique": Unique()}, {"limits": [Rate(1)]}], ids=str)
def test_another_broker_is_refused_at_definition_or_else_at_the_enqueue(options):
    said = f"orders.ship has the option {next(iter(options))}, which needs a workhorse:// broker"
    with pytest.raises(ConfigurationError, match=said):
        define(Celery(broker="memory://", set_as_current=False), **options)

    task = define(Celery(set_as_current=False), **options)
    task.app.conf.broker_url = "memory://"
    with pytest.raises(ConfigurationError, match=said):
        task.delay(1)
    with pytest.raises(ConfigurationError, match="other has a unique_key, which needs a workhorse://"):
        task.app.send_task("other", unique_key="key")


def test_eager_mode_runs_every_call_on_any_broker():
    app = Celery(broker="memory://", set_as_current=False)
    app.conf.task_always_eager = True
    task = define(app, unique=Unique(), limits=[Rate(1, per=60)])
    results = [task.delay(1), task.apply_async([1], unique_key="key")]
    assert [(result.state, result.duplicate) for result in results] == [("SUCCESS", False)] * 2


class Colour(str, enum.Enum):
    RED = "red"


_ID = uuid.uuid4()
_NOON = datetime.datetime(2026, 6, 1, 12, tzinfo=datetime.timezone.utc)

# The values of one line are the same key, and those of different lines are not.
_ALIKE = [
    [1, 1.0],
    ["1"],
    [True],
    [None],
    [1.5],
    ["red", Colour.RED],
    [_ID, str(_ID)],
    [[1, [2]], (1, (2,))],
    [{"a": 1, "b": 2}, {"b": 2, "a": 1}],
    [{1: 2, "x": 3}, {"1": 2, "x": 3}],
    [_NOON, _NOON.astimezone(datetime.timezone(datetime.timedelta(hours=2)))],
    [_NOON.date()],
    [decimal.Decimal("2.50"), decimal.Decimal("2.5")],
    [b"\xff"],
    ["\ud800\0'; --"],
]


def test_calls_have_one_key_exactly_if_their_values_are_alike(site):
    task = define(site.app(), unique=Unique())
    ids = [{task.delay(value).id for value in values} for values in _ALIKE]
    assert [len(some) for some in ids] == [1] * len(_ALIKE)
    assert len(set().union(*ids)) == len(_ALIKE)
    assert {task.delay(1, "none").id, task.delay(note="none", order_id=1).id} == ids[0]
    assert not task.delay(1, "another note").duplicate


def test_a_pointer_picks_a_part_and_a_missing_part_is_none(site):
    task = define(site.app(), unique=Unique(by=["/order_id/items/0/a~1b"]))
    first, missing = task.delay({"items": [{"a/b": 1}], "other": 1}), task.delay({})
    assert task.delay({"items": [{"a/b": 1}, 2]}).id == first.id != missing.id
    assert {task.delay(value).id for value in (5, {"items": []}, {"items": [{"a/b": None}]})} == {missing.id}


@pytest.mark.parametrize("options", [{"unique": Unique()}, {"limits": [Rate(1, by=["order_id"])]}], ids=str)
def test_a_value_that_has_no_key_is_refused_without_being_shown(site, options):
    task = define(site.app(task_serializer="pickle"), **options)
    with pytest.raises(ConfigurationError, match=r"'order_id' of orders\.ship.* the type complex") as raised:
        task.delay({"canary": 12345j})
    assert "canary" not in str(raised.value)
    task.delay(1)
    assert site.count("message") == 1


@pytest.mark.parametrize("key", ["", True, 1.5, ["a"]])
def test_a_bad_explicit_key_is_refused(site, key):
    with pytest.raises(ConfigurationError, match=r"The unique_key of orders\.ship must be a text"):
        define(site.app()).apply_async([1], unique_key=key)
