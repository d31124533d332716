"""A canary: two customers have tasks in every state and canvas, and one of them is erased."""

import concurrent.futures
import json

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError

from celery_workhorse import BadRequest, Operator
from celery_workhorse.beat import set_schedule
from celery_workhorse.operations.erasure import sql as erasure_sql
from tests.support import wait_until
from tests.support.operating import Console, copy_messages, url_only
from tests.system.tags.tasks import MODULE

# Each note has its customer's name in it, so one search finds the tag, arguments, results and errors.
ANN, BOB = "ann-3f9c", "bob-77d1"
TAG = f"customer={ANN}"
LATER = {"countdown": 3600}


def rows_with(site, text):
    """Every row of every table that has the text in any column, as text or as bytes."""
    tables = site.query("SELECT tablename FROM pg_tables WHERE schemaname = 'workhorse'")
    searches = (
        f"SELECT '{table}', t::text FROM workhorse.{table} t "
        f"WHERE strpos(t::text, '{text}') > 0 OR strpos(t::text, '{text.encode().hex()}') > 0"
        for (table,) in tables
    )
    return sorted(site.query(" UNION ALL ".join(searches)))


def tables_with(site, text):
    return {table for table, _ in rows_with(site, text)}


def fill(site, app, name):
    """Returns the results that have ended, and those that wait."""
    of, note = app.tasks, f"note of {name}"
    charge, fail, step = of["charge"].s(name, note), of["fail"].s(name, note), of["step"].s(extra=note)

    def each(*signatures):
        return [one.clone() for one in signatures]

    def later():
        return charge.clone().set(**LATER)

    saved = group(each(charge, charge)).delay()
    saved.save()
    ended = [
        saved,
        of["charge"].apply_async([name, note], {"password": note + " secret"}, task_id=f"order-of-{name}"),
        *(
            of[task].delay(name, note)
            for task in ("mail", "ship", "once", "limited", "flaky", "replaced", "ordered")
        ),
        of["charge"].starmap([(name, note)]).delay(),
        (charge | step.clone()).delay(),
        (fail.clone().on_error(of["alert"].s()) | step.clone()).delay(),
        chord(each(charge, charge), step.clone()).delay(),
        chord(each(charge, fail), step.clone()).delay(),
    ]
    waiting = [
        of["limited"].delay(name, note),
        of["ordered"].delay(name, note),
        of["debounced"].delay(name, "soon"),
        of["flaky"].delay(name, note, **LATER),
        of["mail"].apply_async([name, note], queue="unconsumed"),
        app.send_task("unknown", [note], tags={"customer": name}),
        (later() | group(each(step, step)) | step.clone()).delay(),
        chord([charge.clone(), later() | step.clone()], step.clone()).delay(),
        chord([chord([charge.clone(), later()], step.clone()), fail.clone()], step.clone()).delay(),
    ]
    site.query(
        "SELECT workhorse.enqueue('step', %s, queue => 'unconsumed', tags => %s)",
        *map(json.dumps, ({"note": note}, {"customer": name})),
    )
    set_schedule(f"{name} weekly", charge.clone(), "0 9 * * 1")
    Console(app)("schedules", "pause", f"{name} weekly")
    operator = Operator(site.url, "support")
    of["charge"].apply_async([name, note], queue="cancelled", task_id=f"cancelled-{name}")
    operator.cancel(tags={"customer": name}, queue="cancelled")
    operator.pause(task="hand_over", tags={"customer": name})
    waiting.append(of["hand_over"].delay(note, name))
    return ended, waiting


def wait_until_idle(site):
    busy = "message WHERE queue = 'celery' AND (due_at IS NULL OR due_at < now())"
    wait_until(lambda: not site.count(busy))


@pytest.mark.parametrize(
    "settings",
    [
        {"workhorse_history": "full", "result_extended": True},
        {"workhorse_history": "off", "workhorse_encryption_keys": ["A" * 43]},
        pytest.param({}, marks=pytest.mark.faults),
        pytest.param({"workhorse_history": "no_arguments"}, marks=pytest.mark.faults),
        pytest.param({"workhorse_history": "off"}, marks=pytest.mark.faults),
        pytest.param(
            {"workhorse_history": "full", "workhorse_encryption_keys": ["A" * 43]}, marks=pytest.mark.faults
        ),
        pytest.param(
            {"task_serializer": "pickle", "accept_content": ["pickle", "json"]}, marks=pytest.mark.faults
        ),
    ],
    ids=lambda settings: "-".join(str(value)[:12] for value in settings.values()),
)
def test_no_table_holds_the_erased_customer_and_the_others_rows_are_untouched(site, settings):
    site.settings.update(settings)
    worker, app = site.worker(MODULE, "--pool=solo"), site.app(MODULE)
    (ended, waiting), _ = (fill(site, app, name) for name in (ANN, BOB))
    wait_until(lambda: all(result.ready() for result in ended))
    wait_until_idle(site)
    worker.stop()
    # With the history off, it must work from the URL alone too.
    console = url_only(site) if settings.get("workhorse_history") == "off" else Console(app)
    others, attempts = (
        rows_with(site, BOB),
        site.query("SELECT sum(attempts) FROM workhorse.stats_view")[0][0],
    )
    expected = {
        "message",
        "dead_letter",
        "result",
        "chord",
        "chord_part",
        "audit",
        "revocation",
        "schedule",
        "pause",
    }
    assert tables_with(site, ANN) >= expected

    planned = console.json("erase", "--tag", TAG, "--dry-run")
    assert "Add --yes" in console("erase", "--tag", TAG, code=2)
    done = console.json("erase", "--tag", TAG, "--yes")

    assert rows_with(site, ANN) == []
    assert rows_with(site, BOB) == others
    assert {**done, "dry_run": True} == planned
    assert site.query("SELECT subject, detail FROM workhorse.audit WHERE action = 'erase'") == [
        ("customer", {name: count for name, count in done.items() if name != "dry_run"})
    ]
    assert site.query("SELECT sum(attempts) FROM workhorse.stats_view") == [(attempts + done["waiting"],)]
    assert {table for result in ended + waiting for table in tables_with(site, result.id)} == set()
    # What is left of keys and limits is the other customer's.
    assert site.count("unique_key") == 2
    for table, column in (("limit_backlog", "limit_keys"), ("ordered_call", "key")):
        assert not site.count(
            f"{table} WHERE {column} NOT IN (SELECT unnest(blocked_value) FROM workhorse.message)"
        )
    assert site.count("ordered_call") == 2
    assert site.count("limit_slot WHERE per IS NOT NULL") == (1 if console.app is app else 2)
    assert "Erased nothing" in console("erase", "--tag", TAG)


def test_every_table_with_tags_is_erased(site):
    site.app(MODULE).tasks["step"].delay()
    tables = site.query(
        "SELECT table_name FROM information_schema.columns JOIN pg_tables ON tablename = table_name "
        "AND schemaname = table_schema WHERE table_schema = 'workhorse' AND column_name = 'tags'"
    )
    known = (*erasure_sql.OF_TASKS, *erasure_sql.OF_THE_TAG, erasure_sql.MESSAGES, erasure_sql.CHORD_PARTS)

    assert {name for (name,) in tables} == {table.name for table in known}


def test_a_running_task_is_cancelled_and_its_ending_stores_nothing(site):
    site.worker(MODULE, "--pool=threads", "--concurrency=4")
    app, console, note = site.app(MODULE), url_only(site), f"note of {ANN}"
    slow, step = app.tasks["slow"], app.tasks["step"]
    results = [
        slow.delay(ANN, note, "gate"),
        (slow.s(ANN, note, "gate", "checkpoint") | step.s()).delay(),
        slow.apply_async([ANN, note, "gate", "retry"]),
        chord([slow.s(ANN, note, "gate", "raise")], step.s(extra=note)).delay(),
    ]
    wait_until(lambda: site.count("result WHERE state = 'PROGRESS'") == 4)
    prefetched = slow.delay(ANN, note, "gate")
    wait_until(lambda: site.count("message WHERE task_id = %s AND consumer IS NOT NULL", prefetched.id))

    assert "Erased 1 waiting task, 4 results.\nStill running: 4 tasks" in console(
        "erase", "--tag", TAG, "--yes", code=1
    )
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        errors = [pool.submit(lambda one=one: app.AsyncResult(one.id).get(30, False)) for one in results]
        wait_until(lambda: site.count("result WHERE waiters <> '{}'") == 4)
        (site.folder / "gate").touch()
        assert [type(error.result()) for error in errors] == [TaskRevokedError] * 3 + [ChordError]

    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
    assert rows_with(site, ANN) == []
    assert [site.count(table) for table in ("attempt", "dead_letter", "revocation", "chord_part")] == [0] * 4
    console("erase", "--tag", TAG, "--yes")

    # A chord of two customers ends for the other one too.
    charge = app.tasks["charge"]
    members = [charge.s(ANN, note), charge.s(ANN, note).set(**LATER), slow.s(BOB, "", "second gate")]
    shared = chord(members, step.s()).delay()
    wait_until(lambda: site.count("chord_part"))
    console("erase", "--tag", TAG, "--yes")
    assert rows_with(site, ANN) == []
    (site.folder / "second gate").touch()
    with pytest.raises(ChordError, match="erased"):
        app.AsyncResult(shared.id).get(timeout=30)


def test_results_in_another_database_are_erased_too(site, results_site):
    site.worker(MODULE, "--pool=threads", "--concurrency=4", result_extended=True)
    app, note = site.app(MODULE, result_extended=True), f"note of {ANN}"
    console, slow, step = Console(app), app.tasks["slow"], app.tasks["step"]
    (ended, waiting), _ = (fill(site, app, name) for name in (ANN, BOB))
    wait_until(lambda: all(result.ready() for result in ended))
    wait_until_idle(site)
    running = [
        slow.delay(ANN, note, "gate"),
        (slow.s(ANN, note, "gate") | step.s()).delay(),
        chord([slow.s(ANN, note, "gate", "raise")], step.s(extra=note)).delay(),
    ]
    wait_until(lambda: results_site.count("result WHERE state = 'PROGRESS'") == 3)
    others = [rows_with(one, BOB) for one in (site, results_site)]
    assert tables_with(results_site, ANN) >= {"result", "chord", "chord_part"}

    console("erase", "--tag", TAG, "--yes", code=1)
    (site.folder / "gate").touch()
    wait_until_idle(site)
    console("erase", "--tag", TAG, "--yes")

    for one, before in zip((site, results_site), others, strict=True):
        assert rows_with(one, ANN) == []
        assert rows_with(one, BOB) == before
        assert [row for result in ended + waiting + running for row in rows_with(one, result.id)] == []
    for result in (waiting[0], running[0], running[1]):
        with pytest.raises(TaskRevokedError):
            app.AsyncResult(result.id).get(timeout=10)


@pytest.mark.parametrize("notify", [True, False])
def test_whoever_waits_for_an_erased_task_is_told(site, notify):
    app = site.app(MODULE, result_extended=True, broker_transport_options={"notify": notify})
    charge, step = app.tasks["charge"], app.tasks["step"]
    results = [charge.delay(ANN), charge.delay(ANN, "large" * 2000), (charge.s(ANN) | step.s()).delay()]
    other = charge.delay(BOB)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        errors = [pool.submit(lambda one=one: app.AsyncResult(one.id).get(10, False)) for one in results]
        wait_until(lambda: not notify or site.count("result WHERE waiters <> '{}'") == 3)
        Operator(app).erase({"customer": ANN})
        assert [type(error.result()) for error in errors] == [TaskRevokedError] * 3
    assert other.state == "PENDING"
    assert charge.apply_async([BOB], task_id=results[0].id).state == "PENDING"


def test_the_app_finds_the_calls_of_a_producer_without_its_code(site):
    site.settings.update(result_extended=True, workhorse_history="full")
    app, stranger = site.app(MODULE), site.app()
    for name in (ANN, BOB):
        (stranger.signature("charge", [name]) | stranger.signature("step", [name])).delay()
        stranger.signature("celery.starmap", kwargs={"task": "charge", "it": [[name]]}).delay()
        site.query("SELECT workhorse.enqueue('charge', %s)", json.dumps({"customer": name}))
    stranger.send_task("charge", ["too", "many", "arguments", "for", "it"])
    others, operator = rows_with(site, BOB), Operator(app)

    assert operator.erase({"customer": ANN}, dry_run=True).waiting == 3
    assert operator.erase({"customer": ANN}).waiting == 3

    assert rows_with(site, ANN) == []
    assert rows_with(site, BOB) == others
    assert (site.count("message"), site.count("result")) == (4, 0)


def test_a_strangers_call_that_ends_without_starting_is_found_and_erased_with_only_the_url(site):
    site.settings.update(result_extended=True, workhorse_history="full")
    stranger, operator = site.app(), Operator(site.url)
    cancelled = stranger.send_task("charge", [ANN], **LATER)
    expired = stranger.send_task("charge", [ANN], expires=0.01)
    operator.cancel(cancelled.id)
    site.worker(MODULE, "--pool=solo")
    wait_until(lambda: site.count("attempt") == 2)

    found = operator.tasks(tags={"customer": ANN}, state="any")
    assert {task.id for task in found} == {cancelled.id, expired.id}
    assert rows_with(site, ANN) != []
    operator.erase({"customer": ANN})
    assert rows_with(site, ANN) == []


def test_an_erasure_that_is_interrupted_can_be_repeated(site):
    app, operator = site.app(MODULE), Operator(site.url)
    app.tasks["charge"].delay(ANN)
    copy_messages(site, 600)

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        operator.erase({"customer": ANN}, progress=interrupt)
    assert site.count("message") == 101
    assert operator.erase({"customer": ANN}).waiting == 101

    assert rows_with(site, ANN) == []
    assert site.query("SELECT detail -> 'waiting' FROM workhorse.audit ORDER BY id") == [(500,), (101,)]
    with pytest.raises(BadRequest, match="exactly one tag"):
        operator.erase({"customer": ANN, "order_id": 1})


def test_the_audit_keeps_what_only_looks_like_the_value(site):
    charge, operator = site.app(MODULE).tasks["charge"], Operator(site.url)
    for name in ("4711", "4711-b", "47110"):
        charge.apply_async([name], task_id=f"00000000-4711-0000-0000-{len(name):012}")
        operator.cancel(tags={"customer": name})

    operator.erase({"customer": 4711})

    assert site.query(
        "SELECT substr(subject, 10, 4), detail #>> '{filter,tag}' FROM workhorse.audit "
        "WHERE action = 'cancel' ORDER BY id"
    ) == [("4711", "customer=[erased]"), ("4711", "customer=4711-b"), ("4711", "customer=47110")]
