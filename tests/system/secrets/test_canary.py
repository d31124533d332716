"""Tasks without a contract get secrets by every route, and come to every ending. No observer sees one."""

import contextlib

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError

from celery_workhorse.dashboard import create_app
from celery_workhorse.db.database import Database
from celery_workhorse.embedded import Server
from celery_workhorse.encryption.keyring import new_key
from tests.support import wait_until
from tests.support.operating import Console, url_only
from tests.support.site import Site
from tests.system.contracts.journal import noted
from tests.system.contracts.test_secrets import events_of, publish_unlabelled
from tests.system.encryption.test_canary import without_compression
from tests.system.operators.test_secrets_stay_hidden import BLIND, by_views, commands
from tests.system.secrets.tasks import CANARY, HARMLESS, MODULE

SECRET = f"the-{CANARY}'s/p&ss"
ENDINGS = (
    "succeeds",
    "returns",
    "fails",
    "retries",
    "is expected",
    "exhausts",
    "rejects",
    "ignores",
    "reports",
)
ENDINGS += ("calls", "replaces")


def reset_call(app, how):
    token = f"t0k-{CANARY}"
    payload = {"user": HARMLESS, "token": token, "reset_url": f"https://shop.example/{HARMLESS}?t={token}"}
    return app.tasks["reset"].s(payload, config={"servers": [{"smtpPassword": SECRET}]}, how=how)


def by_every_route(site, app, how="succeeds", **options):
    login, step = app.tasks["login"], app.tasks["step"]
    call = login.s(HARMLESS, SECRET, how).set(**options)
    return [
        call.clone().delay(),
        login.apply_async(kwargs={"user": HARMLESS, "password": SECRET, "how": how}, **options),
        call.clone().apply_async(compression="gzip"),
        reset_call(app, how).apply_async(**options),
        app.send_task("login", [HARMLESS, SECRET, how], **options),
        site.app().send_task("login", [HARMLESS], {"password": SECRET, "how": how}, **options),
        chain(call.clone(), step.s(HARMLESS, SECRET), step.s(HARMLESS, api_key=SECRET)).delay(),
        call.clone().apply_async(link=step.s(HARMLESS, SECRET), link_error=app.tasks["errback"].s()),
        chord([call.clone(), login.s(HARMLESS, SECRET)], step.s(HARMLESS, SECRET)).delay(),
        group(call.clone(), call.clone()).delay().results[0],
        login.starmap([(HARMLESS, SECRET, how)]).apply_async(**options),
        login.chunks([(HARMLESS, SECRET, how)], 1).apply_async(**options).results[0],
    ]


def wait_until_idle(site):
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL AND due_at IS NULL"), 90)


def every_table(site):
    """By name, with the bytes of each row as text."""
    tables = site.query("SELECT tablename FROM pg_tables WHERE schemaname = 'workhorse'")
    return {name: str(site.query(f"SELECT * FROM workhorse.{name}")) for (name,) in tables}


def ids_in(site):
    tables = ("message", "dead_letter", "result", "attempt")
    union = " UNION ".join(f"SELECT task_id FROM workhorse.{table}" for table in tables)
    return [task_id for (task_id,) in site.query(union) if task_id]


def shown_by_commands(site, ids):
    with_app, bare = Console(site.app(MODULE)), url_only(site)
    letters = [task_id for (task_id,) in site.query("SELECT task_id FROM workhorse.dead_letter")]
    waiting = site.query("SELECT task_id FROM workhorse.message WHERE task = 'login'")[0][0]
    for task_id in ids:
        bare.json("tasks", "show", task_id)
    for task_id in letters:
        with_app("dead", "show", task_id)
    # With or without trouble to report, and also those that only a contract gives something to do.
    arguments = {
        "tasks show": [waiting],
        "tasks cancel": [waiting],
        "dead show": [letters[0]],
        "dead redrive": ["--all", "--detached", "--dry-run"],
        "dead discard": ["--all", "--dry-run"],
        "keys rotate": ["--dry-run"],
        **{f"queues {action}": ["celery"] for action in ("pause", "resume")},
        **{f"contracts {action}": ["look_up", "1"] for action in ("show", "pin", "forget")},
        **{f"contracts {action}": ["look_up", "--to", "1"] for action in ("rollback", "downgrade")},
        "contracts unpin": ["look_up"],
        **{f"tasks {action}": ["--task=login"] for action in ("pause", "resume")},
        "tasks run-now": ["--all", "--dry-run"],
        "erase": ["--tag=customer=ann", "--yes"],
        **{f"schedules {action}": ["none"] for action in ("show", "pause", "resume", "run-now", "delete")},
    }
    for name in sorted(set(commands()) - BLIND):
        with_app(*name.split(), *arguments.get(name, ()), code=None)
    return {"commands with the app": with_app.transcript, "commands with the URL": bare.transcript}


def shown_by_pages(site, ids):
    application = create_app(site.url, password=None)
    rules = [
        rule for rule in application.url_map.iter_rules() if "GET" in rule.methods and not rule.arguments
    ]
    paths = [f"{rule.rule}?run=1" for rule in rules] + [f"/tasks/{task_id}" for task_id in ids]
    client = application.test_client()
    return "".join(client.get(path, buffered=True).text for path in paths)


def leaks(seen):
    """Each observer that lacks the harmless value, or the text around the first secret that it has."""
    found = {}
    for observer, text in seen.items():
        if (position := text.find(CANARY)) >= 0:
            found[observer] = text[max(0, position - 400) : position + 100]
        elif HARMLESS not in text:
            found[observer] = "It lacks the harmless value."
    return found


def test_no_observer_sees_a_secret_that_has_a_usual_name(site):
    schedule = {"often": {"task": "login", "schedule": 1, "args": (HARMLESS, SECRET, "by beat")}}
    schedule["rarely"] = {"task": "audit", "schedule": 3600, "args": (HARMLESS, "")}
    site.settings.update(result_extended=True, task_send_sent_event=True, beat_schedule=schedule)
    app = site.app(MODULE)
    login = app.tasks["login"]
    beat = site.beat(MODULE, "--loglevel=DEBUG", wait=False)
    worker = site.worker(MODULE, "--loglevel=DEBUG", "--task-events", "--heartbeat-interval=1")
    with events_of(app) as events:
        wait_until(lambda: events and ("by beat", SECRET) in noted(site, "got"))
        beat.kill()
        succeeded, failed = by_every_route(site, app), by_every_route(site, app, "fails")
        by_every_route(site, app, countdown=3600)
        ended = {how: login.delay(HARMLESS, SECRET, how) for how in (*ENDINGS, "dies")}
        for how in ENDINGS:
            reset_call(app, how).delay()
        chain(login.s(HARMLESS, SECRET, "returns"), app.tasks["audit"].s("")).delay()
        login.apply_async((HARMLESS, SECRET), expires=-1)
        publish_unlabelled(app, "login", [HARMLESS, SECRET, "fails"])
        site.query("SELECT workhorse.enqueue('login', %s)", f'{{"user": "", "password": "sql-{CANARY}"}}')
        wait_until_idle(site)

        held = login.delay(HARMLESS, SECRET, "holds")
        inspect = app.control.inspect(timeout=10, limit=1)
        active = wait_until(lambda: inspect.active()[worker.hostname])
        replies = {"inspect active": active, "inspect conf": inspect.conf()}
        (site.folder / "release").touch()
        wait_until(lambda: any((e["type"], e.get("uuid")) == ("task-succeeded", held.id) for e in events))
    worker.stop()

    # Handlers, callers, autoretry_for and errbacks get what they would get without this package.
    text = f"{HARMLESS} gave {SECRET}"
    assert {secret for _, secret in noted(site, "got")} == {SECRET, f"sql-{CANARY}"}
    assert all(result.successful() for result in [*succeeded, ended["retries"]])
    assert ended["returns"].get() == {"user": HARMLESS, "text": text, "access_token": f"new-{CANARY}"}
    errors = [result.get(propagate=False) for result in failed]
    assert {(type(one), one.args) for one in errors if type(one) is not ChordError} == {(ValueError, (text,))}
    assert noted(site, "errors") == [("ValueError", text)]

    ids = ids_in(site)
    seen = {
        "worker log": worker.log,
        "beat log": beat.log,
        **{name: str(one) for name, one in replies.items()},
    }
    for kind in ("sent", "received", "succeeded", "failed", "retried"):
        seen[f"{kind} events"] = str([event for event in events if event["type"] == f"task-{kind}"])
    seen["errors of dead letters"] = str(site.query("SELECT error, traceback FROM workhorse.dead_letter"))
    seen.update(pages=shown_by_pages(site, ids), **shown_by_commands(site, ids))
    assert leaks(seen) == {}
    views = by_views(site)
    assert ("login" in views, CANARY in views) == (True, False)


@pytest.mark.parametrize("history", ["declared", "full"])
def test_the_secret_of_a_task_that_has_succeeded_is_in_no_table(site, history):
    site.settings.update(result_extended=True, **{"workhorse_history": "full"} if history == "full" else {})
    app = site.app(MODULE)
    results = by_every_route(site, app)
    results += [app.tasks["login"].delay(HARMLESS, SECRET, how) for how in ("retries", "calls", "replaces")]
    assert CANARY in every_table(site)["message"]
    worker = site.worker(MODULE, "--pool=solo")
    assert [result.get(timeout=60) for result in results[:2]] == [HARMLESS] * 2
    wait_until_idle(site)
    worker.stop()

    tables = every_table(site)
    assert [name for name, rows in tables.items() if CANARY in rows] == []
    assert (HARMLESS in tables["result"], HARMLESS in tables["attempt"]) == (True, history == "full")


@pytest.mark.parametrize("has_keys", [True, pytest.param(False, marks=pytest.mark.faults)])
def test_with_keys_the_servers_files_hold_no_secret(tmp_path, has_keys):
    logging = {"log_statement": "all", "wal_compression": "off", "fsync": "off", "autovacuum": "off"}
    with Server(settings=logging) as server, contextlib.closing(Site(server.url(), tmp_path)) as site:
        site.settings.update(
            workhorse_encryption_keys=[new_key()] if has_keys else None, result_extended=True
        )
        Console(site.app())("migrate")
        without_compression(site)
        app = site.app(MODULE)
        worker = site.worker(MODULE, "--task-events")
        by_every_route(site, app)
        by_every_route(site, app, countdown=3600)
        wait_until_idle(site)
        worker.stop()
        # A result backend must keep an error whole, for its caller. Before 5.7, a call's own
        # ignore_result does not reach its errors.
        worker = site.worker(MODULE, "--task-events", task_ignore_result=True)
        for how in ("calls", "replaces", "exhausts"):
            app.tasks["login"].apply_async((HARMLESS, SECRET, how), ignore_result=True)
        for how in ("fails", "retries"):
            reset_call(app, how).apply_async(ignore_result=True)
        wait_until_idle(site)
        worker.stop()
        assert {secret for _, secret in noted(site, "got")} == {SECRET}
        assert site.count("dead_letter") == 2
        site.query("CHECKPOINT")
        Database.close_all()
        files = [path.read_bytes() for path in server.folder.rglob("*") if path.is_file()]

    def is_in_a_file(word):
        # The statement log has binary values in hexadecimal.
        return any(form in data for data in files for form in (word.encode(), word.encode().hex().encode()))

    assert (is_in_a_file(HARMLESS), is_in_a_file(CANARY)) == (True, not has_keys)
