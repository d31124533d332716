"""Finding tasks by tag and in any state, and acting on them, from the commands and from ``Operator``."""

import uuid
from datetime import datetime, timedelta, timezone

import pytest

from celery_workhorse import BadRequest, ConfigurationError, NotFound, Operator, Refused
from celery_workhorse.operations import paging, scans
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.tasks import tasks
from tests.support import wait_until
from tests.support.operating import url_only
from tests.system.tags.tasks import MODULE


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.worker(MODULE, "--pool=solo")
    return shared_site


@pytest.fixture(scope="module")
def app(site):
    return site.app(MODULE)


@pytest.fixture
def customer():
    return f"c={uuid.uuid4()}\x1b[31m'"


def fill(site, app, customer):
    """The ids of a task in each state, in the order of a list of all."""
    of = app.tasks
    done = of["charge"].delay(customer, order_id=1, password="s3cr3t-word")
    cut_off = (of["fail"].s(customer) | of["step"].s()).delay()
    retrying = of["flaky"].delay(customer, countdown=3600)
    wait_until(lambda: done.ready() and cut_off.ready() and retrying.state == "RETRY")
    ready = of["charge"].apply_async([customer], queue="unconsumed")
    scheduled = of["charge"].apply_async([customer], countdown=3600)
    of["charge"].apply_async([f"{customer}2"], countdown=3600)
    return [
        (scheduled.id, "scheduled"),
        (ready.id, "ready"),
        (retrying.id, "retrying"),
        (cut_off.parent.id, "failed"),
        (done.id, "succeeded"),
        (cut_off.id, "failed"),
    ]


def states(found):
    return [(task.id, task.state) for task in found]


def test_a_tag_finds_each_of_its_tasks_once_in_any_state(site, app, customer, monkeypatch):
    expected, operator, tags = fill(site, app, customer), Operator(site.url), {"customer": customer}
    monkeypatch.setitem(scans._COUNTED_PAGES, "attempt", -1)

    assert states(operator.tasks(tags=tags, state="any")) == expected
    assert states(operator.tasks(tags=tags)) == expected[2::-1]
    assert states(operator.tasks(tags=tags, state="retrying")) == [expected[2]]
    assert states(operator.tasks(tags=tags, state="any", limit=2)) == expected[:2]
    (task,) = operator.tasks(tags={**tags, "order_id": 1}, state="succeeded")
    assert task.tags == operator.task(task.id).task.tags == {**tags, "order_id": "1"}
    by_value = tasks.page(
        Admin.of(app), tasks.Filter(tag_value=customer, state="any"), paging.Position(limit=5)
    )
    assert (states(by_value.tasks), by_value.total, by_value.total_is_exact) == (expected[:5], 6, True)

    # The dead letter and the result outlast this history.
    site.query("DELETE FROM workhorse.attempt WHERE %s = ANY (tags)", f"customer={customer}")
    assert sorted(states(operator.tasks(tags=tags, state="any"))) == sorted(expected)


def test_the_list_of_any_state_pages_both_ways_and_escapes_a_tag(site, app, customer):
    expected, console = [task_id for task_id, _ in fill(site, app, customer)], url_only(site)
    words = ["tasks", "list", "--state", "any", "--tag", f"customer={customer}", "--limit", 2]

    pages = [console.json(*words)]
    while pages[-1]["next"]:
        pages.append(console.json(*words, "--after", pages[-1]["next"]))
    while pages[-1]["previous"]:
        pages.append(console.json(*words, "--before", pages[-1]["previous"]))

    assert [task["id"] for page in pages for task in page["tasks"]] == expected + expected[2:4] + expected[:2]
    for shown in (
        console(*words),
        console("tasks", "show", expected[3]),
        console("dead", "list", *words[4:]),
    ):
        assert "customer=" + customer.replace("\x1b", "\\x1b") in shown
    assert "not a cursor" in console(*words, "--after", "17", code=2)
    assert "Write NAME=VALUE" in console("tasks", "list", "--tag", "4711", code=2)


def test_a_span_of_time_narrows_a_list(site, app, customer):
    expected, operator = fill(site, app, customer), Operator(app)
    between = operator.task(expected[1][0]).task.enqueued_at
    chosen = {"tags": {"customer": customer}, "state": "any"}

    assert states(operator.tasks(**chosen, since=between)) == expected[:2]
    assert states(operator.tasks(**chosen, since="1h", until=between)) == expected[2:]
    assert operator.tasks(**chosen, since=datetime.now(timezone.utc) + timedelta(hours=1)) == []


def test_an_operator_acts_by_tag_and_is_audited(site, app, customer):
    expected, operator, tags = (
        fill(site, app, customer),
        Operator(site.url, "support"),
        {"customer": customer},
    )
    dead = expected[3][0]

    assert operator.cancel(tags=tags, dry_run=True) == 3
    assert operator.cancel(tags=tags, queue="unconsumed") == 1
    assert operator.redrive(tags=tags).redriven == 1
    wait_until(lambda: len(operator.task(dead).attempts) == 2)
    assert operator.discard(uuid.UUID(dead)) == 1

    assert [task.cancelled for task in operator.tasks(tags=tags)] == [False, True, False]
    assert operator.task(dead).dead_letter is None
    assert site.query(
        "SELECT action, detail -> 'filter' FROM workhorse.audit WHERE actor = 'support' ORDER BY id"
    ) == [
        ("cancel", {"queue": "unconsumed", "tag": f"customer={customer}"}),
        ("redrive", {"tag": f"customer={customer}"}),
        ("discard", None),
    ]


def test_what_an_operator_returns_is_redacted(site, app, customer):
    result = app.tasks["charge"].apply_async([customer, "n"], {"password": "s3cr3t-word"}, countdown=3600)

    detail = Operator(site.url).task(result.id)

    assert detail.call.hidden_keys == ["password"]
    assert "s3cr3t-word" not in repr(detail)


def test_an_operator_refuses_what_could_select_too_much(site, app, customer):
    operator, done = Operator(site.url), app.tasks["charge"].delay(customer)
    done.get(timeout=30)

    for given in ({}, {"task": None}, {"tags": {}}, {"tags": {"customer": None}}, {"task": "t", "all": True}):
        with pytest.raises(BadRequest):
            operator.cancel(**given)
    with pytest.raises(TypeError, match="'tag' is not a filter"):
        operator.discard(tag="a=b")
    with pytest.raises(NotFound):
        operator.task("none")
    with pytest.raises(Refused):
        operator.cancel(done.id)
    with pytest.raises(ConfigurationError):
        Operator("redis://127.0.0.1")
