"""Unique and debounced tasks, with real producers and workers."""

import collections
import itertools
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chain, chord, group

from celery_workhorse import ConfigurationError, Debounce
from celery_workhorse.db import claims, housekeeping, leases
from celery_workhorse.db.database import Database
from celery_workhorse.encryption.keyring import new_key
from tests.support import wait_until
from tests.system.faults.helpers import wait_until_empty
from tests.system.flow.tasks import MODULE, held_keys, most_at_once, open_gate, runs

HELD = "SELECT FROM workhorse.unique_key k WHERE workhorse.holds_key(k)"

_keys = (f"key{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.worker(MODULE, test_countdown=3600)
    return shared_site.app(MODULE)


@pytest.fixture
def key():
    return next(_keys)


def test_a_repeat_gets_the_first_calls_result_by_every_route(shared_site, app, key):
    unique = app.tasks["unique"]
    first = unique.delay(key, "first", f"gate:{key}")
    wait_until(lambda: runs(shared_site, key=key))
    repeats = [
        unique.delay(label="by keyword", key=key),
        unique.s(key).apply_async(countdown=5, task_id="chosen"),
        app.send_task("unique", [key]),
    ]
    assert [(one.id, one.duplicate) for one in [first, *repeats]] == [(first.id, False)] + [
        (first.id, True)
    ] * 3
    open_gate(shared_site, key)
    assert [one.get(timeout=60) for one in repeats] == ["first"] * 3

    later = unique.delay(key, "later")
    assert (later.duplicate, later.get(timeout=60)) == (False, "later")
    assert [run.label for run in runs(shared_site, key=key)] == ["first", "later"]
    assert shared_site.count("unique_key WHERE task_id IN (%s, %s)", first.id, later.id) == 0


def test_an_explicit_key_is_the_same_in_sql_and_in_a_programs_very_first_call(site):
    first = site.app(MODULE).tasks["plain"].apply_async(unique_key=7)
    by_sql = site.query("SELECT workhorse.enqueue('plain', '{}', unique_key => '7')")
    script = (
        f"from celery import Celery; app = Celery(broker={site.url!r})\n"
        "result = app.send_task('plain', unique_key='7'); print(result.id, result.duplicate)"
    )
    assert (by_sql, site.python(None, script).stdout.split()) == ([(first.id,)], [first.id, "True"])
    assert not site.app().send_task("another task", unique_key=7).duplicate
    assert site.query("SELECT count(*) FROM workhorse.message WHERE envelope !~ 'unique'") == [(2,)]


def test_a_retry_keeps_the_key_and_a_revoke_frees_it(shared_site, app, key):
    unique = app.tasks["unique"]
    first = unique.delay(key, None, "retry")
    wait_until(lambda: first.state == "RETRY")
    assert unique.delay(key).id == first.id
    first.revoke()
    assert unique.delay(key, "new").get(timeout=60) == "new"
    wait_until(lambda: not shared_site.count("unique_key WHERE task_id = %s", first.id))


@pytest.mark.parametrize("how", ["revoked", "expired"])
@pytest.mark.parametrize("is_claimed_first", [False, True])
def test_a_claim_gives_no_key_back_to_a_task_that_will_not_run(site, how, is_claimed_first):
    unique, database, holder = site.app(MODULE).tasks["unique"], Database.at(site.url), str(uuid.uuid4())
    first = unique.apply_async(["key"], expires=3600)
    leases.register(database, holder, "worker", ["celery"], {}, 3600, ())

    def claim():
        (row,) = claims.claim(database, claims.ready(holder, "celery", 1))
        claims.start(database, holder, "worker", row.id, early=True, durable=True)

    def expire():
        site.query("UPDATE workhorse.unique_key SET expires_at = now()")

    end = first.revoke if how == "revoked" else expire
    for step in (claim, end) if is_claimed_first else (end, claim):
        step()
    assert unique.delay("key").duplicate == (is_claimed_first and how == "expired")


@pytest.mark.parametrize("task", ["unique", "kept"])
@pytest.mark.parametrize("how", ["fail", "die"])
def test_a_dead_letter_frees_the_key(shared_site, app, key, task, how):
    first = app.tasks[task].delay(key, None, how)
    wait_until(lambda: shared_site.count("dead_letter WHERE task_id = %s", first.id))
    assert app.tasks[task].delay(key, "new").get(timeout=60) == "new"


def test_seconds_holds_the_key_after_a_success_and_its_row_is_then_pruned(shared_site, app, key):
    kept = app.tasks["kept"]
    first = kept.delay(key, "first")
    first.get(timeout=60)
    repeat = kept.delay(key, "second")
    assert (repeat.id, repeat.duplicate, repeat.get(timeout=60)) == (first.id, True, "first")
    outlives_key = "result WHERE task_id = %s AND expires_at > stored_at + interval '1 day 59 minutes'"
    assert shared_site.count(outlives_key, first.id)

    waiting = app.tasks["unique"].apply_async([key], countdown=3600)
    shared_site.query(
        "UPDATE workhorse.unique_key SET keep_until = keep_until - interval '1 hour', check_at = now()"
    )
    housekeeping.prune_keys(Database.at(shared_site.url))
    assert shared_site.query("SELECT task_id FROM workhorse.unique_key") == [(waiting.id,)]
    assert kept.delay(key, "third").get(timeout=60) == "third"


def test_until_started_gives_a_change_during_the_run_a_run_of_its_own(shared_site, app, key):
    task = app.tasks["until_started"]
    first = task.delay(key, "first", f"gate:{key}")
    wait_until(lambda: runs(shared_site, key=key))
    second = task.apply_async((key, "second"), countdown=3600)
    assert (second.duplicate, task.delay(key).id) == (False, second.id)
    open_gate(shared_site, key)
    first.get(timeout=60)
    assert task.delay(key).id == second.id


def test_a_task_that_will_never_run_does_not_swallow_a_new_call(shared_site, app, key):
    unique = app.tasks["unique"]
    expired = unique.apply_async([key], queue="held back", expires=0.001)
    wait_until(lambda: not shared_site.internal(f"{HELD} AND task_id = %s", expired.id))
    running = unique.apply_async((key, None, f"gate:{key}"), expires=3600)
    wait_until(lambda: runs(shared_site, key=key))
    shared_site.query("UPDATE workhorse.unique_key SET expires_at = now() WHERE task_id = %s", running.id)
    assert unique.delay(key).id == running.id

    running.revoke()
    # As the retry of a task that was revoked while it ran.
    shared_site.query("UPDATE workhorse.unique_key SET expires_at = NULL WHERE task_id = %s", running.id)
    unique.apply_async([key], task_id=running.id, retries=1, countdown=3600)
    new = unique.delay(key, "new")
    wait_until(lambda: shared_site.count("tasks_view WHERE task_id = %s AND deferrals > 0", new.id))
    open_gate(shared_site, key)
    assert new.get(timeout=60) == "new"
    assert most_at_once(runs(shared_site, key=key)) == 1


def test_a_task_that_expires_before_it_is_due_holds_no_key(app, key):
    app.tasks["unique"].apply_async([key], countdown=3600, expires=1800)
    assert app.tasks["unique"].delay(key, "new").get(timeout=60) == "new"


def test_a_repeat_leaves_no_subscription_in_a_redis_backend(site, redis_url):
    app = site.app(MODULE, result_backend=redis_url)
    results = [app.tasks["unique"].delay("key") for _ in range(5)]
    assert app.backend.result_consumer.subscribed_to == {app.backend.get_key_for_task(results[0].id)}


@pytest.mark.parametrize("backend", ["ours", pytest.param("redis", marks=pytest.mark.faults)])
def test_inside_a_canvas_no_call_is_left_out(request, app, key, backend):
    if backend == "redis":
        site = request.getfixturevalue("site")
        site.settings["result_backend"] = request.getfixturevalue("redis_url")
        site.worker(MODULE)
        app = site.app(MODULE)
    unique, body = app.tasks["unique"], app.tasks["unique_body"]
    unique.apply_async([key], countdown=3600)
    body.apply_async(countdown=3600)
    canvases = [
        unique.si(key, 1) | unique.si(key, 2) | unique.si(key, 3),
        unique.si(key) | group(unique.si(key, 4), unique.si(key, 5)),
        chord([unique.s(key, 6), unique.s(key, 6)], body.s()),
        chord([], body.s()),
        chain(unique.si(key, 7), unique.si(key, 8), use_link=True),
    ]
    assert [canvas.delay().get(timeout=60) for canvas in canvases] == [3, [4, 5], [6, 6], [], 8]


def test_an_explicit_key_in_a_canvas_is_refused_and_nothing_is_sent(site):
    plain = site.app(MODULE).tasks["plain"]
    Database.at(site.url).check()
    keyed = plain.si().set(unique_key="key")
    for canvas in [
        keyed.clone() | plain.si(),
        plain.si() | keyed.clone(),
        chain(keyed.clone(), plain.si(), use_link=True),
        plain.si() | group(plain.si(), keyed.clone()),
        chord([plain.si()], keyed.clone()),
        plain.si().set(link=keyed.clone()),
    ]:
        with pytest.raises(ConfigurationError, match="plain has a unique_key, and is a part of a chain"):
            canvas.delay()
    assert site.count("message") == 0


_RACE = """
import json, random, sys, time
from tests.support.app import app
from tests.support import wait_until
from pathlib import Path
folder = Path(app.conf.test_folder)
keys = random.Random({seed}).sample(range({keys}), {keys}) if {seed} % 2 else range({keys})
(folder / "{seed}.waits").touch()
wait_until(lambda: len(list(folder.glob("*.waits"))) == {producers}, 100)
results = {{key: app.tasks["unique"].delay(key) for key in keys}}
print(json.dumps([[key, result.id, result.duplicate] for key, result in results.items()]))
"""


@pytest.mark.parametrize(("producers", "keys"), [(3, 100), pytest.param(16, 1000, marks=pytest.mark.faults)])
def test_producers_that_race_enqueue_each_key_once(site, producers, keys):
    def race(seed):
        return json.loads(site.python(MODULE, _RACE.format(seed=seed, keys=keys, producers=producers)).stdout)

    with ThreadPoolExecutor(producers) as threads:
        calls = [call for some in threads.map(race, range(producers)) for call in some]
    new = collections.Counter(key for key, _, duplicate in calls if not duplicate)
    assert (len(calls), new) == (producers * keys, dict.fromkeys(range(keys), 1))
    stored = [task_id for (task_id,) in site.query("SELECT task_id FROM workhorse.message")]
    assert sorted(stored) == sorted(task_id for _, task_id in {(key, task_id) for key, task_id, _ in calls})


def test_a_purge_frees_the_keys(site):
    app = site.app(MODULE)
    app.tasks["unique"].delay(1)
    app.tasks["debounced"].delay(1)
    assert held_keys(site) == app.control.purge() == 2
    assert site.count("unique_key") == 0


def test_a_debounced_task_runs_once_with_the_last_arguments(shared_site, app, key):
    debounced = app.tasks["debounced"]
    due = "SELECT due_at FROM workhorse.tasks_view WHERE task_id = %s"
    first = debounced.delay(key, 0)
    first_due = shared_site.query(due, first.id)
    repeats = [debounced.delay(key, number, f"gate:{key}") for number in range(1, 5)]
    assert {(one.id, one.duplicate) for one in repeats} == {(first.id, True)}
    assert shared_site.query(due, first.id) > first_due

    shared_site.query("UPDATE workhorse.message SET due_at = now() WHERE task_id = %s", first.id)
    wait_until(lambda: runs(shared_site, key=key))
    during = debounced.delay(key, "during")
    open_gate(shared_site, key)
    assert (first.get(timeout=60), during.duplicate) == (4, False)
    assert debounced.delay(key).id == during.id
    assert [(run.id, run.label) for run in runs(shared_site, key=key)] == [(first.id, 4)]


@pytest.mark.parametrize("newer_comes", ["before the retry is sent", "while the retry waits"])
def test_the_retry_of_an_older_debounced_call_gives_way_to_a_newer_one(shared_site, app, key, newer_comes):
    settling = app.tasks["settling"]
    old = settling.delay(key, "old", "retry" if newer_comes == "while the retry waits" else f"gate:{key}")
    if newer_comes == "while the retry waits":
        wait_until(lambda: old.state == "RETRY")
        new = settling.delay(key, "new")
    else:
        wait_until(lambda: runs(shared_site, key=key))
        new = settling.delay(key, "new")
        wait_until(lambda: shared_site.count("tasks_view WHERE task_id = %s AND deferrals > 0", new.id))
        (shared_site.folder / f"{key}.retry").touch()
        open_gate(shared_site, key)
    assert new.get(timeout=60) == "new"
    wait_until(lambda: old.state == "REVOKED")
    assert shared_site.count("message WHERE task_id = %s", old.id) == 0
    assert [run.label for run in runs(shared_site, key=key)] == ["old", "new"]
    assert most_at_once(runs(shared_site, key=key)) == 1


def test_max_wait_runs_a_task_whose_calls_never_stop(shared_site, app, key):
    began, numbers = time.time(), itertools.count()
    wait_until(lambda: app.tasks["impatient"].delay(key, next(numbers)) and runs(shared_site, key=key))
    (run, *_) = runs(shared_site, key=key)
    assert run.label > 0
    assert run.began > began + 1


def test_keys_survive_a_renamed_argument_and_a_rotation_and_are_keyed(site):
    old, new = new_key(), new_key()
    tasks = [
        site.app(MODULE, workhorse_encryption_keys=keys).tasks["secret"]
        for keys in ([old], [old, new], [new, old], [new], None)
    ]
    first = tasks[0].apply_async(kwargs={"user": 1, "token": "canary"}, contract_version=1)
    assert [task.delay(1, "canary").id for task in tasks[:3]] == [first.id] * 3
    second = tasks[1].delay(2, "canary")
    assert tasks[3].delay(2, token="canary").id == second.id
    assert "canary" not in str(site.query("SELECT m::text, body FROM workhorse.message m"))
    # So the digests depend on the encryption key.
    assert not tasks[4].delay(1, "canary").duplicate


@pytest.mark.faults
def test_a_debounced_call_with_a_secret_and_a_limit_decrypts_under_the_first_id(site):
    site.settings.update(
        workhorse_encryption_keys=[new_key()], test_secret_unique=Debounce(0.5, by=["account"])
    )
    secret = site.app(MODULE).tasks["secret"]
    first = secret.delay(1, "first")
    assert secret.delay(1, "last").id == first.id
    site.worker(MODULE)
    assert first.get(timeout=60) == "last"
    wait_until_empty(site)
    assert site.count("unique_key") == 0
