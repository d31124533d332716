"""One secret goes through every state of a task. No command, view or page may show it."""

import click
import pytest
from celery import chain, chord

from celery_workhorse import sync_contracts
from celery_workhorse.beat import set_schedule
from celery_workhorse.cli import workhorse
from celery_workhorse.dashboard import create_app
from celery_workhorse.encryption.keyring import new_key
from tests.support import wait_until
from tests.support.operating import Console, url_only, wait_for_dead_letters
from tests.system.operators.releases import MODULE, received

CANARY = "c4n4ry"

# They read no task. The dashboard's pages are visited without its server.
BLIND = {"contracts scaffold", "dashboard", "devdb", "keys new", "migrate"}

# It needs an old broker. tests/system/moving/test_import.py searches what it prints.
BLIND.add("queues import")

# These need other schedulers. tests/system/beat/test_other_schedulers.py searches what they print.
BLIND.update(f"schedules import {source}" for source in ("django", "file", "redbeat"))


def commands(group=workhorse, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from (
            commands(command, (*path, name))
            if isinstance(command, click.Group)
            else [" ".join((*path, name))]
        )


def workload(site, marked):
    """Returns the ids of tasks in every state."""
    # Without the default names, so that only the contract hides the token.
    site.settings.update(marked=marked, result_extended=True, workhorse_sensitive_keys=[])
    worker = site.worker(MODULE, "--pool=solo")
    app = site.app(MODULE)
    send, log = app.tasks["mail.send"], app.tasks["mail.log"]

    def every_route(note, **options):
        return [
            send.apply_async(["positional", CANARY, note], **options),
            send.apply_async([], {"recipient": "keyword", "token": CANARY, "note": note}, **options),
            send.apply_async(["packed", CANARY, note], compression="gzip", **options),
            site.app().send_task("mail.send", ["stranger", CANARY, note], **options),
            chain(send.s("first", CANARY, note).set(**options), send.si("second", CANARY)).delay(),
            chord([send.s("member", CANARY, note).set(**options)], send.si("body", CANARY)).delay(),
        ]

    every_route({"pin": CANARY, "text": "visible"})
    every_route("fail")
    every_route({"pin": CANARY}, countdown=3600)
    set_schedule("stored", send.s("ann", CANARY, {"pin": CANARY}) | send.si("bob", CANARY), 3600)
    send.starmap([("mapped", CANARY)]).apply_async(countdown=3600)
    send.apply_async(["pickled", CANARY], serializer="pickle", countdown=3600)
    chain(send.s("parent", CANARY), log.s("heir").set(countdown=3600)).delay()
    site.query("SELECT workhorse.enqueue('mail.send', %s, '1')", f'{{"to": 5, "token": "{CANARY}"}}')
    wait_for_dead_letters(site, 7)
    wait_until(
        lambda: (
            site.count("message WHERE task IS NOT NULL") == site.count("message WHERE due_at > now()") == 9
        )
    )
    worker.stop()
    assert {call["token"] for call in received(site)} == {CANARY}
    statement = "SELECT task_id FROM workhorse.{} WHERE task_id IS NOT NULL"
    return {
        row[0]
        for table in ("message", "dead_letter", "result")
        for row in site.query(statement.format(table))
    }


def by_commands(site, ids):
    console = Console(site.app(MODULE))
    letters = [row[0] for row in site.query("SELECT task_id FROM workhorse.dead_letter")]
    ((waiting,),) = site.query("SELECT task_id FROM workhorse.message WHERE task = 'mail.log'")
    reads = [
        *[("status",), ("queues list",), ("tasks list",), ("dead list",), ("contracts list",)],
        *[("keys list",), ("stats",), ("audit",), ("contracts show", "mail.send", 2)],
        *[("tasks list", "--state", state) for state in ("succeeded", "failed")],
        *[("tasks show", task_id) for task_id in ids],
        *[("dead show", task_id) for task_id in letters],
        *[("schedules list",), ("schedules show", "stored")],
        ("dead list", "--group"),
        ("dead discard", "--all", "--dry-run"),
        ("dead redrive", "--all", "--detached", "--dry-run"),
    ]
    troubled = [
        ("doctor",),
        ("contracts check",),
        ("contracts rollback", "mail.send", "--to", 1, "--dry-run"),
        ("contracts downgrade", "mail.send", "--to", 1, "--dry-run"),
    ]
    for code, calls in ((0, reads), (1, troubled)):
        for name, *words in calls:
            if name == "contracts check":
                # So that it has something to say of a payload.
                site.query("SELECT workhorse.enqueue('mail.send', %s, '1')", f'{{"token": "{CANARY}"}}')
            console(*name.split(), *words, code=code)
            console.json(*name.split(), *words, code=code)
    actions = [
        (0, "queues pause", "celery"),
        (0, "queues resume", "celery"),
        *[(0, f"tasks {verb}", "--task=mail.send") for verb in ("pause", "resume")],
        (0, "tasks run-now", "--task=mail.send", "--dry-run"),
        (0, "erase", "--tag=customer=ann", "--yes"),
        *[(0, f"schedules {verb}", "stored") for verb in ("pause", "run-now", "resume")],
        (4, "schedules delete", "other"),
        (0, "contracts sync"),
        (0, "contracts pin", "mail.send", 1),
        (1, "contracts downgrade", "mail.send", "--to", 1),
        (0, "contracts unpin", "mail.send"),
        (1, "contracts forget", "mail.send", 1),
        (0, "tasks cancel", waiting),
        (0, "dead redrive", letters[0], "--detached"),
        (0, "dead discard", letters[1]),
    ]
    for code, name, *words in actions:
        console(*name.split(), *words, code=code)
    with_key = Console(site.app(MODULE, workhorse_encryption_keys=[new_key()]))
    # It cannot open the pickled message.
    with_key("keys", "rotate", "--dry-run", code=1)
    tried = {call[0] for call in reads + troubled} | {call[1] for call in actions} | {"keys rotate"}
    assert tried == set(commands()) - BLIND
    return console.transcript + with_key.transcript


def by_pages(site, ids):
    application = create_app(site.url, password=None)
    client, with_code = application.test_client(), create_app(site.app(MODULE), password=None).test_client()
    paths = ["/", "/tasks", "/tasks?state=failed", "/dead", "/workers", "/contracts", "/metrics"]
    paths += ["/contracts?task=mail.send", *(f"/tasks/{task_id}" for task_id in ids)]
    paths += ["/livez", "/stats", "/audit", "/contracts/version?task=mail.send&version=2"]
    paths += [
        "/schedules",
        "/schedules?name=stored",
        "/pauses",
        "/erase?tag=customer=ann",
        f"/search?q={min(ids)}",
    ]
    paths += ["/doctor?run=1", "/keys?run=1", "/contracts/check?run=1"]
    routes = application.url_map.bind("localhost")
    readable = {rule.endpoint for rule in application.url_map.iter_rules() if "GET" in rule.methods}
    assert {routes.match(path.partition("?")[0])[0] for path in paths} == readable - {"static"}
    responses = [
        (with_code if "check" in path else client).get(path, buffered=True, follow_redirects=True)
        for path in paths
    ]
    assert {response.status_code for response in responses} == {200}
    return "".join(response.text for response in responses)


def by_views(site):
    views = site.query("SELECT viewname FROM pg_views WHERE schemaname = 'workhorse'")
    assert len(views) == 12
    return str([site.query(f"SELECT v::text FROM workhorse.{name} v") for (name,) in views])


@pytest.mark.parametrize("marked", [True, False])
def test_a_secret_is_shown_only_when_no_contract_marks_it(site, marked):
    ids = workload(site, marked)
    pages, views, printed = by_pages(site, ids), by_views(site), by_commands(site, ids)
    # Again, now that the actions have rewritten messages and filled the audit.
    live = [row[0] for row in site.query("SELECT task_id FROM workhorse.tasks_view")]
    pages, views = pages + by_pages(site, live), views + by_views(site)

    assert "visible" in pages
    assert "visible" in printed
    assert ("mail.send" in views, CANARY in views) == (True, False)
    assert (CANARY in pages, CANARY in printed) == (not marked, not marked)


@pytest.mark.parametrize("discarded", [False, True])
def test_a_key_marked_later_is_hidden_in_the_error_that_a_failure_gave_the_steps_after_it(site, discarded):
    site.settings.update(workhorse_sensitive_keys=[])
    site.worker(MODULE, "--pool=solo", marked=False)
    app, console = site.app(MODULE, marked=False), url_only(site)
    send, echo = app.tasks["mail.send"], app.tasks["echo"]
    cut_off = [
        chain(send.s("ann", "hunter2", "fail"), echo.s(), echo.s()).delay().id,
        chord([send.s("ann", "hunter2", "fail"), echo.s()], echo.s()).delay().id,
    ]
    wait_until(lambda: site.count("result WHERE task_id = ANY (%s) AND state = 'FAILURE'", cut_off) == 2)
    if discarded:
        console("dead", "discard", "--all", "--yes")

    def shown():
        return [
            ("Error(" in text, "hunter2" in text) for text in (console("tasks", "show", i) for i in cut_off)
        ]

    assert shown() == [(True, True)] * 2
    sync_contracts(site.app(MODULE))
    assert shown() == [(False, False)] * 2
