"""Pausing a task or a tag, and run-now, with real workers."""

import itertools
import time
import uuid

import pytest
from celery import chord, group

from celery_workhorse import BadRequest, NotFound, Operator, Refused
from celery_workhorse.dashboard import create_app
from celery_workhorse.db import claims
from celery_workhorse.db.database import Database
from celery_workhorse.testing import Broker
from tests.dashboard.serving import samples_of
from tests.support import wait_until
from tests.support.operating import copy_messages, url_only
from tests.system.flow.tasks import MODULE, labels, open_gate, runs, wait_until_no_slot_is_held

_keys = (f"key{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def app(shared_site):
    # Polling never comes to the rescue. One process, so that the order of the starts is that of the claims.
    shared_site.settings["broker_transport_options"] = {"poll_seconds": 600}
    shared_site.worker(MODULE, "--concurrency=1", "--prefetch-multiplier=8")
    return shared_site.app(MODULE)


@pytest.fixture
def key():
    return next(_keys)


@pytest.fixture
def operator(shared_site, app):
    operator = Operator(shared_site.url, "ada")
    yield operator
    for pause in operator.pauses():
        operator.resume(task=pause.task, tags=pause.tags)


def finish(results):
    return [result.get(timeout=60) for result in results]


def wait_for_paused(site, count):
    wait_until(lambda: site.count("tasks_view WHERE blocked_on = 'paused'") == count, what=f"{count} paused")


def runnable(site):
    return site.query("SELECT sum(runnable) FROM workhorse.queues_view")[0][0]


def test_no_matching_call_starts_by_any_route_and_none_spends_an_attempt(shared_site, app, operator, key):
    tagged, plain = app.tasks["tagged"], app.tasks["plain"]
    (shared_site.folder / f"{key}.retry").touch()
    running = tagged.delay(key, "running", f"gate:{key}")
    wait_until(lambda: labels(shared_site, key))
    prefetched = tagged.delay(key, "prefetched")
    wait_until(lambda: shared_site.count("tasks_view WHERE state = 'claimed'") == 2)

    operator.pause(task="tagged")
    results = [
        prefetched,
        tagged.delay(key, "ready"),
        tagged.apply_async((key, "scheduled"), countdown=0.1),
        (plain.si("other") | tagged.si(key, "step")).delay(),
        chord([plain.si("other")], tagged.si(key, "body")).delay(),
    ]
    open_gate(shared_site, key)
    wait_until(lambda: running.state == "RETRY")
    (shared_site.folder / f"{key}.retry").unlink()
    assert operator.run_now(running.id) == 1
    wait_for_paused(shared_site, 6)
    assert plain.delay("other", "ran").get(timeout=60) == "ran"
    assert labels(shared_site, key) == ["running"]
    wait_until(lambda: runnable(shared_site) == 0)

    assert operator.resume(task="tagged")
    finish([*results, running])
    assert sorted(labels(shared_site, key)) == sorted(
        ["running", "running", "prefetched", "ready", "scheduled", "step", "body"]
    )
    wait_until(lambda: len(operator.task(prefetched.id).attempts) == 1)


def test_a_pause_holds_the_maps_and_chunks_of_its_task(shared_site, app, operator, key):
    plain = app.tasks["plain"]
    operator.pause(task="plain")
    chunks, mapped = plain.chunks([(key, number) for number in range(4)], 2).delay(), plain.map([key]).delay()
    assert app.tasks["gather"].map([1]).delay().get(timeout=60) == [1]
    assert labels(shared_site, key) == []
    wait_for_paused(shared_site, 3)
    assert "paused by ada" in operator.task(mapped.id).task.waiting
    operator.resume(task="plain")
    finish([chunks, mapped])
    assert labels(shared_site, key) == [0, 1, 2, 3, None]


def test_a_tag_is_paused_alone_also_in_calls_whose_producer_lacks_the_code(shared_site, app, operator, key):
    operator.pause(tags={"key": key})
    held = [
        app.tasks["tagged"].delay(key, 1),
        shared_site.app().send_task("tagged", [key, 2]),
        app.tasks["one"].apply_async((key, 3), tags={"key": key, "other": 1}),
    ]
    assert app.tasks["tagged"].delay("another", "ran").get(timeout=60) == "ran"
    wait_for_paused(shared_site, 3)
    # The paused call does not keep its slot.
    assert app.tasks["one"].delay(key, "ran").get(timeout=60) == "ran"
    assert labels(shared_site, key) == ["ran"]
    assert not operator.resume(task="tagged", tags={"key": key})
    assert operator.resume(tags={"key": key})
    assert finish(held) == [1, 2, 3]
    wait_until_no_slot_is_held(shared_site)


@pytest.mark.parametrize("name", ["tagged", "one", "ordered"])
def test_at_the_end_of_its_length_the_calls_start_in_their_old_order(shared_site, app, operator, key, name):
    pause = operator.pause(task=name, duration=1)
    group(app.tasks[name].s(key, number) for number in range(40)).delay()
    wait_until(lambda: len(labels(shared_site, key)) == 40)
    assert labels(shared_site, key) == list(range(40))
    assert runs(shared_site, key=key)[0].began >= pause.until.timestamp()
    wait_until_no_slot_is_held(shared_site)


@pytest.mark.faults
def test_newer_calls_do_not_overtake_a_backlog_that_takes_several_batches(shared_site, app, operator, key):
    tagged = app.tasks["tagged"]
    operator.pause(task="tagged")
    tagged.apply_async((key, "old"), ignore_result=True)
    copy_messages(shared_site, 2100)
    tagged.delay(key, "old")
    wait_for_paused(shared_site, 2102)
    blocker = app.tasks["plain"].delay("other", None, f"gate:{key}")
    group(app.tasks["plain"].s("other") for _ in range(10)).delay()
    last = tagged.delay(key, "new")
    operator.resume(task="tagged")
    open_gate(shared_site, key)
    finish([blocker, last])
    assert labels(shared_site, key) == ["old"] * 2102 + ["new"]


def test_a_paused_call_can_be_cancelled_or_purged(shared_site, app, operator, key):
    operator.pause(task="tagged")
    cancelled, purged = (app.tasks["tagged"].delay(key) for _ in range(2))
    wait_for_paused(shared_site, 2)
    operator.cancel(cancelled.id)
    wait_until(lambda: cancelled.state == "REVOKED")
    assert app.control.purge() == 1
    wait_until(lambda: purged.state == "REVOKED")
    assert labels(shared_site, key) == []


def test_a_pause_is_shown_with_who_set_it_and_since_when(shared_site, app, operator, key):
    console = url_only(shared_site)
    pause = operator.pause(task="tagged", tags={"key": "x'; \x1b[2J"})
    call = app.tasks["tagged"].delay("x'; \x1b[2J")
    wait_for_paused(shared_site, 1)
    since = pause.paused_at.strftime("%Y-%m-%d")
    for shown in (console("status"), console("doctor", code=1), console("tasks", "show", call.id)):
        assert "ada" in shown
        assert since in shown
        assert "\x1b[2J" not in shown
    client = create_app(shared_site.url, password=None).test_client()
    labelled = frozenset({"id": str(pause.id), "task": "tagged", "tags": "key", "paused_by": "ada"}.items())
    metrics = samples_of(client.get("/metrics").text)
    assert metrics["workhorse_tasks_paused_since_timestamp_seconds", labelled] == pytest.approx(
        time.time(), abs=60
    )
    assert shared_site.query("SELECT task, tag_names, paused_by FROM workhorse.pauses_view") == [
        ("tagged", ["key"], "ada")
    ]

    assert "No pause is for exactly" in console("tasks", "resume", "--task=tagged", code=1)
    console("tasks", "resume", "--task=tagged", "--tag=key=x'; \x1b[2J")
    finish([call])
    assert [one["action"] for one in console.json("audit")["actions"][:2]] == ["resume_tasks", "pause_tasks"]
    assert console.json("status")["pauses"] == []


def test_a_task_can_pause_its_own_kind_and_cannot_shorten_a_pause(shared_site, app, operator):
    assert app.tasks["pausing"].delay().get(timeout=60) is None
    (own,) = operator.pauses()
    assert (own.task, own.until is not None) == ("pausing", True)
    assert operator.pause(task="pausing").until is None
    assert Operator(app).pause(task="pausing", duration="1m")[3:] == ("ada", own.paused_at, None)


def test_a_pause_without_a_filter_or_with_an_unknown_name_is_refused(shared_site, operator):
    console = url_only(shared_site)
    assert "Name a task, a tag or both" in console("tasks", "pause", code=2)
    assert "Did you mean 'tagged'?" in console("tasks", "pause", "--task=taged", code=None)
    assert "not a length" in console("tasks", "pause", "--task=tagged", "--for=soon", code=2)
    for bad in (
        {"task": ""},
        {"tags": {}},
        {"task": "", "tags": {"a": 1}},
        {"task": "plain", "duration": -1},
    ):
        with pytest.raises(BadRequest):
            operator.pause(**bad)
    with pytest.raises(NotFound):
        operator.resume(task="taged")
    assert operator.pauses() == []


def test_run_now_starts_the_scheduled_calls_of_a_filter(shared_site, app, operator, key):
    console = url_only(shared_site)
    chosen = [
        app.tasks[name].apply_async((key, name), countdown=3600, tags={"key": key})
        for name in ("tagged", "one")
    ]
    other = app.tasks["tagged"].apply_async(("another",), countdown=3600)
    assert console.json("tasks", "run-now", f"--tag=key={key}", "--dry-run")["made_due"] == 2
    assert labels(shared_site, key) == []
    assert "Made 2 tasks due" in console("tasks", "run-now", f"--tag=key={key}", "--yes")
    assert finish(chosen) == ["tagged", "one"]
    with pytest.raises(Refused, match="not scheduled"):
        operator.run_now(other.id, chosen[0].id)
    assert operator.task(other.id).task.state == "scheduled"
    operator.cancel(other.id)


def test_a_pause_holds_a_renamed_task_under_both_names_also_if_it_was_set_before_the_rename(site):
    stranger, operator = site.app(), Operator(site.url)
    results = [stranger.send_task("original")]
    operator.pause(task="original")
    site.worker(MODULE, "--pool=solo")
    results.append(stranger.send_task("renamed"))
    wait_until(lambda: runs(site) or site.count("tasks_view WHERE blocked_on = 'paused'") == 2)
    assert runs(site) == []
    assert operator.resume(task="renamed")
    finish(results)

    site.query("DELETE FROM workhorse.pause")
    operator.pause(task="renamed")
    stranger.send_task("original")
    wait_for_paused(site, 1)


def test_with_no_worker_paused_calls_ask_for_none(site):
    app, operator = site.app(MODULE), Operator(site.url)
    for name in ("tagged", "tagged", "one", "plain"):
        app.tasks[name].delay("key")
    operator.pause(task="tagged")
    operator.pause(task="one")
    assert runnable(site) == 1
    with Broker(app, site.url) as broker:
        own = Operator(app)
        app.tasks["tagged"].delay("key")
        own.pause(task="tagged")
        assert broker.startable() == broker.drain() == []
        own.resume(task="tagged")
        assert len(broker.drain()) == 1


def test_a_claim_reads_few_pages_however_many_calls_are_still_to_be_resumed(site):
    site.app(MODULE).tasks["tagged"].delay("key")
    copy_messages(site, 5000)
    operator, database, holder = Operator(site.url), Database.at(site.url), str(uuid.uuid4())
    operator.pause(task="tagged")
    while claims.claim(database, claims.ready(holder, "celery", 1)):
        pass
    site.query("VACUUM ANALYZE")
    operator.resume(task="tagged")
    site.internal("SELECT FROM workhorse.peek('{celery}', NULL)")
    claim = claims.ready(holder, "celery", 1)
    explained = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {claim.sql}"
    # The first claim also reads the catalog, and marks the index entries that are dead.
    with database.transaction() as connection:
        plan = [connection.run(explained, *claim.params)[0][0][0]["Plan"] for _ in range(2)][1]
    assert site.count("tasks_view WHERE state = 'claimed'") == 2
    assert plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] < 200


def test_a_pause_does_not_run_out_the_wait_for_another_worker(site):
    site.worker(
        MODULE, "--pool=solo", workhorse_defer_seconds=1, broker_transport_options={"poll_seconds": 0.1}
    )
    app, operator = site.app(), Operator(site.url)
    operator.pause(tags={"new": 1})
    held, other = app.send_task("new", tags={"new": 1}), app.send_task("new")
    wait_until(other.failed)
    assert (held.state, site.count("dead_letter")) == ("PENDING", 1)


@pytest.mark.parametrize(("strategy", "expected"), [("priority", "bbbaaa"), ("sorted", "aaabbb")])
def test_a_worker_can_take_its_queues_in_the_order_given(site, strategy, expected):
    plain = site.app(MODULE).tasks["plain"]
    results = [plain.apply_async(("key", queue), queue=queue) for queue in "ababab"]
    options = {"queue_order_strategy": strategy}
    site.worker(MODULE, "--concurrency=1", "--queues=b,a", broker_transport_options=options)
    finish(results)
    assert "".join(labels(site, "key")) == expected


@pytest.mark.faults
def test_on_four_busy_workers_no_call_starts_a_second_after_the_pause(site):
    for pool in ("prefork", "prefork", "threads", "gevent"):
        site.worker(MODULE, f"--pool={pool}", "--prefetch-multiplier=50")
    app, operator = site.app(MODULE), Operator(site.url)
    names = itertools.cycle(["tagged", "plain", "plain"])
    group(app.tasks[next(names)].s("key", number, 0.05) for number in range(1500)).delay()
    wait_until(lambda: len(runs(site)) >= 100)
    url_only(site)("tasks", "pause", "--task=tagged")
    paused_at = time.time()
    wait_until(lambda: len(runs(site, "plain")) == 1000, 120)
    assert time.time() > paused_at + 3
    assert runs(site, "tagged")[-1].began < paused_at + 1
    operator.resume(task="tagged")
    wait_until(lambda: not site.count("tasks_view"), 120)
    assert sorted(run.label for run in runs(site, "tagged")) == list(range(0, 1500, 3))
