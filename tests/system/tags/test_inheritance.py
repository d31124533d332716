"""A call's tags stay with all that is stored of it, and pass to what follows it."""

import pytest
from celery import chain, chord, group

from celery_workhorse.contracts.tags import from_column
from tests.support import wait_until
from tests.support.operating import url_only
from tests.system.tags.tasks import MODULE

ANN, BOB = {"customer": "ann"}, {"customer": "bob"}


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.worker(MODULE)
    return shared_site


@pytest.fixture(scope="module")
def app(site):
    return site.app(MODULE)


def tags_in(site, table, result):
    statement = f"SELECT tags FROM workhorse.{table} WHERE task_id = %s"
    return [from_column(tags) for (tags,) in site.query(statement, result.id)]


def ended_with(site, result):
    """The tags of its result, which its last attempt must have too."""
    wait_until(lambda: result.ready() and not tags_in(site, "message", result))
    (tags,) = tags_in(site, "result", result)
    assert tags in (tags_in(site, "attempt", result) or [tags])
    return tags


def test_they_stay_with_the_attempt_the_result_the_dead_letter_and_its_redrive(site, app):
    result = app.tasks["fail"].apply_async(["ann"], tags={"ticket": 7})
    tags = {**ANN, "ticket": "7"}
    assert ended_with(site, result) == tags
    assert tags_in(site, "dead_letter", result) == [tags]

    url_only(site)("dead", "redrive", result.id)

    wait_until(lambda: tags_in(site, "attempt", result) == [tags, tags])
    assert tags_in(site, "dead_letter", result) == [tags]


def test_a_retry_keeps_them_unless_its_arguments_change(site, app):
    stated = app.tasks["flaky"].apply_async(["ann"], tags={**BOB, "ticket": 7})
    changed = app.tasks["flaky"].apply_async(["ann"], {"then": "bob"}, tags={"ticket": 8})

    assert ended_with(site, stated) == {**BOB, "ticket": "7"}
    assert tags_in(site, "attempt", stated) == [{**BOB, "ticket": "7"}] * 2
    assert ended_with(site, changed) == {**BOB, "ticket": "8"}


def test_steps_callbacks_and_errbacks_inherit_them(site, app):
    step = app.tasks["step"]
    callback, errback, cut_off = step.s(), app.tasks["alert"].s(), step.s()
    results = [one.freeze() for one in (callback, errback, cut_off)]
    app.tasks["charge"].apply_async(["ann"], link=callback)
    chain(app.tasks["fail"].s("ann").on_error(errback), cut_off).delay()
    last = chain(app.tasks["charge"].s("ann"), group(step.s(), step.s()), step.s()).delay()

    assert [ended_with(site, result) for result in (*results, last, *last.parent)] == [ANN] * 6


def test_a_steps_own_tag_replaces_the_inherited_one_of_its_name(site, app):
    result = (app.tasks["charge"].s("ann", order_id=1) | app.tasks["hand_over"].s("bob")).delay()

    assert ended_with(site, result) == {**BOB, "order_id": "1"}


def test_a_replacement_inherits_them_and_a_task_that_is_only_sent_from_another_does_not(site, app):
    assert ended_with(site, app.tasks["replaced"].delay("ann")) == ANN
    assert ended_with(site, app.AsyncResult(app.tasks["spawn"].delay("ann").get(timeout=30))) == {}


def test_a_chords_body_inherits_what_all_its_members_share(site, app):
    charge, step = app.tasks["charge"], app.tasks["step"]
    same = chord([charge.s("ann", order_id=1), charge.s("ann", order_id=2) | step.s()], step.s()).delay()
    mixed = chord([charge.s("ann"), charge.s("bob")], step.s()).delay()
    failed = chord([app.tasks["fail"].s("ann"), charge.s("bob").set(countdown=0.3)], step.s()).delay()

    assert ended_with(site, same) == ANN
    assert ended_with(site, mixed) == {}
    # Its result quotes that member's error.
    assert ended_with(site, failed) == ANN


def test_a_chord_that_fails_outside_any_task_has_them_too(site, app):
    member = app.tasks["charge"].s("ann").set(exchange="unbound", routing_key="unbound")

    assert ended_with(site, chord([member], app.tasks["step"].s()).delay()) == ANN


def test_the_tags_that_a_canvas_is_sent_with_reach_all_its_tasks(site, app):
    step = app.tasks["step"]
    canvases = [step.s() | step.s(), chord([step.s(), step.s()], step.s())]
    results = [canvas.apply_async(tags=ANN) for canvas in canvases]
    results += group(step.s(), step.s()).apply_async(tags=ANN).results

    assert [ended_with(site, result) for result in results] == [ANN] * 4


def test_a_map_has_the_tags_that_its_items_share(site, app):
    result = app.tasks["charge"].starmap([("ann", "", 1), ("ann", "", 2)]).delay()

    assert ended_with(site, result) == ANN


def test_a_checkpoint_keeps_them(site, app):
    (site.folder / "open").touch()

    assert ended_with(site, app.tasks["slow"].delay("ann", "", "open", "checkpoint")) == ANN


def test_the_worker_adds_those_that_a_producer_without_the_code_could_not_know(site, app):
    step = {"task": "step", "args": [], "kwargs": {}, "options": {"task_id": "next"}}
    result = site.app().send_task("charge", ["ann"], chain=[step])
    ((by_sql,),) = site.query(
        """SELECT workhorse.enqueue('charge', '{"customer": "ann"}', tags => '{"n": 1}')"""
    )

    assert ended_with(site, result) == ended_with(site, app.AsyncResult("next")) == ANN
    assert ended_with(site, app.AsyncResult(by_sql)) == {**ANN, "n": "1"}


def test_a_chord_on_another_result_backend_passes_them_on_too(site, redis_url):
    settings = {"result_backend": redis_url, "task_default_queue": "other"}
    site.worker(MODULE, "--pool=solo", **settings)
    app = site.app(MODULE, **settings)
    charge, step = app.tasks["charge"], app.tasks["step"]
    result = chord([charge.s("ann", order_id=1), charge.s("ann", order_id=2) | step.s()], step.s()).delay()

    assert wait_until(lambda: tags_in(site, "attempt", result)) == [ANN]
