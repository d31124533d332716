"""One secret, a mixed workload, and every observer."""

import contextlib
import threading

import pytest
import redis
from celery import chain, chord, group
from celery.exceptions import ChordError

from celery_workhorse import ConfigurationError, MigrationError, RedactedTaskError
from tests.support import wait_until
from tests.system.contracts.journal import noted
from tests.system.contracts.secrets_app import CANARY, MODULE

FAILURES = (
    "autoretry",
    "exhausts",
    "expected",
    "dies",
    "stores its error",
    "bad result",
    "retry with cause",
    "chained",
)

RECEIVERS = {
    *FAILURES,
    *(
        "position",
        "keyword",
        "nested",
        "by name",
        "unlabelled",
        "beat",
        "mapped",
        "hold",
        "migration",
        "hook",
        "is cancelled",
        "rejects",
    ),
    *("first", "child", "child's own", "plain child", "callback", "member", "chord body"),
}


@contextlib.contextmanager
def events_of(app):
    events = []
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        thread = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        thread.start()
        try:
            yield events
        finally:
            receiver.should_stop = True
            thread.join()


def run_workload(site, marked):
    """Everything that each observer saw, as text."""
    site.settings.update(
        test_marked=marked,
        result_extended=True,
        task_send_sent_event=True,
        beat_schedule={"often": {"task": "login", "schedule": 0.5, "args": ("beat", CANARY)}},
    )
    app = site.app(MODULE)
    login, raises, child, plain = (app.tasks[name] for name in ("login", "raises", "child", "plain"))
    worker = site.worker(MODULE, "--loglevel=DEBUG", "--task-events", "--heartbeat-interval=1")
    beat = site.beat(MODULE, "--loglevel=DEBUG")
    with events_of(app) as events:
        wait_until(lambda: events)
        wait_until(lambda: ("beat", CANARY) in noted(site, "got"))
        beat.kill()
        results = [
            login.delay("position", CANARY),
            login.delay(token=CANARY, user="keyword"),
            login.delay("nested", None, [{"token": CANARY}]),
            site.app().send_task("login", ["by name", CANARY]),
            publish_unlabelled(app, "login", ["unlabelled", CANARY]),
            login.starmap([("mapped", CANARY)]).delay(),
            chain(login.s("first", CANARY), child.s(CANARY)).delay(),
            chain(login.s("first", CANARY), plain.s("plain child")).delay(),
            login.apply_async(("first", CANARY), link=plain.s("callback")),
            chord([login.s("member", CANARY), login.s("member", CANARY)], plain.s("chord body")).delay(),
            chord([raises.s("chained", CANARY), login.s("member", CANARY)], child.s(CANARY)).delay(),
            chain(raises.s("chained", CANARY), child.s(CANARY)).delay(),
            *(raises.delay(how, CANARY) for how in FAILURES),
            app.tasks["migrates"].apply_async([CANARY], contract_version=1),
            app.tasks["hooked"].delay(CANARY),
            *(app.tasks["replaced"].delay(CANARY, many) for many in (False, True)),
        ]
        # Not waited for: Celery gives these no final result, at least on some brokers and in some releases.
        raises.delay("rejects", CANARY)
        raises.delay("is cancelled", CANARY)
        unreached = [login.si("never", CANARY) for _ in range(5)]
        (raises.s("chained", CANARY) | chord(unreached[:2], unreached[2])).delay()
        (raises.s("chained", CANARY) | group(unreached[3:])).delay()
        wait_until(lambda: noted(site, "got").count(("chained", CANARY)) == 5, 60)
        wait_until(lambda: all(result.ready() for result in results), 60)
        publish_unlabelled(app, "nobody.has.this", [CANARY])
        worker.wait_for_log("nobody.has.this")

        # Two occupy the pool, and the third is reserved.
        held = [app.tasks["hold"].delay(CANARY) for _ in range(3)]
        inspect = app.control.inspect(timeout=10, limit=1)
        wait_until(
            lambda: len(inspect.active()[worker.hostname]) == 2 and inspect.reserved()[worker.hostname]
        )
        replies = {
            "active": inspect.active(),
            "reserved": inspect.reserved(),
            "query": inspect.query_task(held[0].id),
            "conf": inspect.conf(),
        }
        (site.folder / "release").touch()
        wait_until(
            lambda: {(e["type"], e.get("uuid")) for e in events} >= {("task-succeeded", r.id) for r in held}
        )
    wait_until(lambda: {name for name, _ in noted(site, "got")} == RECEIVERS)
    assert {token for _, token in noted(site, "got")} == {CANARY}
    seen = {
        "worker log": worker.log,
        "beat log": beat.log,
        "lookups": [app.backend.get_task_meta(result.id, cache=False) for result in results],
        "stored results": stored_results(site),
        **{f"inspect {name}": reply for name, reply in replies.items()},
    }
    for kind in ("sent", "received", "succeeded", "failed", "retried", "progress"):
        seen[f"{kind} events"] = [event for event in events if event["type"] == f"task-{kind}"]
    return {observer: str(saw) for observer, saw in seen.items()}


def publish_unlabelled(app, name, args):
    """As plain Celery would, with the real values in ``argsrepr``."""
    result = app.AsyncResult(f"unlabelled-{name}")
    message = app.amqp.as_task_v2(result.id, name, args)
    with app.producer_or_acquire() as producer:
        producer.publish(message.body, headers=message.headers, routing_key="celery")
    return result


def stored_results(site):
    url = site.settings["result_backend"]
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            return client.mget(client.keys("celery-task-meta-*"))
    tables = site.query(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'workhorse' "
        "AND tablename NOT IN ('message', 'dead_letter', 'chord', 'chord_part')"
    )
    rows = [site.query(f"SELECT * FROM workhorse.{table}") for (table,) in tables]
    # Like a dead letter's payload, the parts of its chord are kept for a redrive.
    kept = "SELECT group_id FROM workhorse.chord_failure JOIN workhorse.dead_letter USING (task_id)"
    for table in ("chord", "chord_part"):
        rows.append(site.query(f"SELECT * FROM workhorse.{table} WHERE group_id NOT IN ({kept})"))
    return [rows, site.query("SELECT error, traceback FROM workhorse.dead_letter")]


def excerpts(seen):
    found = {observer: text.find(CANARY) for observer, text in seen.items()}
    return {observer: seen[observer][max(0, at - 400) : at + 50] for observer, at in found.items() if at >= 0}


def test_no_observer_sees_the_secret_that_every_handler_gets(site):
    leaks = excerpts(run_workload(site, marked=True))
    assert not leaks, "\n\n".join(f"{observer}: {text}" for observer, text in leaks.items())


def test_every_observer_sees_the_secret_once_its_keys_are_unmarked(site):
    site.settings.update(workhorse_sensitive_keys=[])
    seen = run_workload(site, marked=False)
    assert excerpts(seen).keys() == seen.keys()


def test_on_redis_only_a_producer_without_the_task_shows_the_secret(redis_site):
    seen = run_workload(redis_site, marked=True)
    assert excerpts(seen).keys() == {"sent events"}
    assert seen["sent events"].count(CANARY) == 1


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.worker(MODULE, "--pool=threads")
    return shared_site.app(MODULE)


def test_a_lookup_gives_the_result_without_its_sensitive_keys(app):
    login = app.tasks["login"]
    assert login.delay("ann", CANARY).get(30) == {"user": "ann"}
    assert group(login.s("ann", CANARY), login.s("bob", CANARY)).delay().get(30) == [
        {"user": "ann"},
        {"user": "bob"},
    ]
    assert login.starmap([("cy", CANARY)]).delay().get(30) == [{"user": "cy"}]
    assert app.tasks["replaced"].delay(CANARY, False).get(30) == {"user": "issued"}


def test_a_caller_gets_the_class_name_and_the_stack_of_a_redacted_error(app):
    with pytest.raises(RedactedTaskError) as caught:
        app.tasks["raises"].delay("chained", CANARY).get(30)
    assert caught.value.error_type == "RuntimeError"
    assert "secrets_app.py" in caught.value.stack[-1]
    assert caught.value.stack[-1].endswith("in raises")


def test_autoretry_and_throws_match_the_original_error(app, shared_site):
    retried, expected = (app.tasks["raises"].delay(how, CANARY) for how in ("autoretry", "expected"))
    assert [result.get(30, propagate=False).error_type for result in (retried, expected)] == [
        "KeyError",
        "ValueError",
    ]
    assert noted(shared_site, "got").count(("autoretry", CANARY)) == 2
    shared_site.processes[0].wait_for_log(f"[{expected.id}] raised expected")
    shared_site.processes[0].wait_for_log(f"[{retried.id}] raised unexpected")


def test_a_failed_migration_and_a_failed_chord_keep_their_class(app):
    with pytest.raises(MigrationError, match="It raised LookupError") as caught:
        app.tasks["migrates"].apply_async([CANARY], contract_version=1).get(30)
    assert (caught.value.task, caught.value.from_version, caught.value.to_version) == ("migrates", 1, 2)
    body = chord([app.tasks["raises"].s("chained", CANARY)], app.tasks["plain"].s("never")).delay()
    with pytest.raises(ChordError, match="RedactedTaskError"):
        app.AsyncResult(body.id).get(30)


def test_a_backend_that_joins_chords_from_stored_results_redacts_them_and_refuses_such_a_chord(site):
    site.settings["result_backend"] = f"file://{site.folder}"
    app = site.app(MODULE)
    login = app.tasks["login"]
    with pytest.raises(
        ConfigurationError, match="FilesystemBackend would give the body its result without them"
    ):
        chord([login.s("ann", CANARY)], app.tasks["plain"].s("body")).delay()
    assert site.count("message WHERE task IS NOT NULL") == 0

    site.worker(MODULE, "--pool=solo")
    assert login.delay("ann", CANARY).get(30, interval=0.05) == {"user": "ann"}


def test_redis_refuses_only_a_chord_whose_header_is_nested(redis_site):
    app = redis_site.app(MODULE)
    login, issue = app.tasks["login"], app.tasks["issue"]
    nested = issue.si() | group(issue.si(), issue.si())
    with pytest.raises(ConfigurationError, match="ends in a group"):
        chord([login.s("ann", CANARY), nested], app.tasks["plain"].s("body")).delay()


def test_a_worker_that_would_replay_redacted_results_does_not_start(site):
    worker = site.worker(
        MODULE, "--pool=solo", wait=False, task_acks_late=True, worker_deduplicate_successful_tasks=True
    )
    assert worker.popen.wait(60) != 0
    assert "Turn that setting off" in worker.log
