import datetime
import decimal
import os
import uuid

import pytest
from celery import chain
from kombu.utils.json import register_type

from celery_workhorse import sync_contracts
from celery_workhorse.operations import paging, scans
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.tasks import canvas_sql, tasks
from tests.support.operating import Console, copy_messages, dead_letter, pretend_worker, url_only
from tests.system.operators.releases import MODULE


def listed(console, *options):
    return [task["id"] for task in console.json("tasks", "list", *options)["tasks"]]


def test_tasks_are_filtered_by_name_queue_state_and_version(site, app, old, console):
    first = old.tasks["mail.send"].delay("ann").id
    later = app.tasks["mail.send"].apply_async(["bob"], countdown=3600).id
    other = app.tasks["echo"].apply_async(queue="other").id
    held, overdue = app.tasks["echo"].delay().id, app.tasks["echo"].apply_async(countdown=3600).id
    site.query("UPDATE workhorse.message SET consumer = gen_random_uuid() WHERE task_id = %s", held)
    site.query("UPDATE workhorse.message SET due_at = now() - interval '1 hour' WHERE task_id = %s", overdue)

    assert listed(console) == [first, later, other, held, overdue]
    assert listed(console, "--task", "mail.send") == [first, later]
    assert listed(console, "--task", "mail.send", "--version", 2) == [later]
    assert listed(console, "--queue", "other") == [other]
    assert [listed(console, "--state", state) for state in ("ready", "scheduled", "claimed")] == [
        [first, other, overdue],
        [later],
        [held],
    ]
    queue = console.json("queues", "list")["queues"][0]
    assert [queue[field] for field in ("queue", "ready", "scheduled", "claimed")] == ["celery", 2, 1, 1]
    assert queue["wait_seconds"] >= 3600


@pytest.mark.parametrize("state", ["ready", "succeeded"])
def test_paging_gives_each_task_once_though_earlier_ones_leave(site, app, console, state):
    ids = [app.tasks["echo"].delay().id for _ in range(7)]
    for task_id in ids:
        app.backend.mark_as_done(task_id, None)
    site.query("UPDATE workhorse.result SET stored_at = now()")
    seen, after = [], []
    for _ in range(3):
        page = console.json("tasks", "list", "--state", state, "--limit", 3, *after)
        seen += [task["id"] for task in page["tasks"]]
        for table in ("message", "result"):
            site.query(f"DELETE FROM workhorse.{table} WHERE task_id = %s", seen[-1])
        after = ["--after", page["next"]]
    assert (sorted(seen), page["next"]) == (sorted(ids), None)


def test_a_filter_or_cursor_that_cannot_work_is_named(console):
    assert "not a cursor" in console("tasks", "list", "--after", "1; DROP", code=2)
    assert "not a cursor" in console("tasks", "list", "--state", "failed", "--after", "17", code=2)
    assert "records no queue" in console("tasks", "list", "--state", "failed", "--queue", "celery", code=2)


def test_show_names_the_arguments_the_hidden_keys_and_what_follows(app, console):
    send, log = app.tasks["mail.send"], app.tasks["mail.log"]
    last = chain(send.s("ann", "hunter2", {"pin": 1, "size": 2}), log.s("a"), app.tasks["echo"].s()).delay()
    call = console.json("tasks", "show", last.parent.parent.id)["call"]
    assert call["payload"] == {"recipient": "ann", "note": {"size": 2}}
    assert call["hidden_keys"] == ["/note/pin", "token"]
    assert call["followers"] == [
        {"kind": "chain", "task": "mail.log", "id": last.parent.id, "version": 2},
        {"kind": "chain", "task": "echo", "id": last.id, "version": None},
    ]


@pytest.mark.parametrize(
    ("options", "value", "shown"),
    [
        (
            {},
            [datetime.date(2030, 1, 2), decimal.Decimal("1.10"), uuid.UUID(int=1)],
            ["2030-01-02", "1.10", f"{1:032}"],
        ),
        ({}, [float("nan"), "\ud800\0"], ["nan", "\ud800\0"]),
        ({"serializer": "msgpack", "compression": "bzip2"}, [b"\xff", 1], ["/w==", 1]),
        ({"serializer": "yaml"}, {1: "one"}, {"1": "one"}),
    ],
)
def test_any_value_of_a_data_serializer_is_shown(app, console, options, value, shown):
    task_id = app.tasks["echo"].apply_async([], {"value": value}, **options).id
    assert console.json("tasks", "show", task_id)["call"]["payload"] == {"value": shown}
    assert "Payload" in console("tasks", "show", task_id)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled_even_for_an_app_that_accepts_pickle(site, tmp_path):
    trap = tmp_path / "sprung"
    app = site.app(MODULE, accept_content=["pickle"], task_serializer="pickle", result_serializer="pickle")
    sync_contracts(app)
    result = chain(app.tasks["echo"].s(Trap(str(trap))), app.tasks["echo"].s()).delay().parent
    app.backend.store_result(result.id, Trap(str(trap)), "PROGRESS")
    dead_letter(site, result)
    console = Console(app)

    detail = console.json("tasks", "show", result.id)
    assert "could run code" in detail["call"]["unreadable"]
    assert "could run code" in detail["result"]["unreadable"]
    assert "a pickled message may carry it" in console("contracts", "list")
    console("dead", "redrive", result.id)
    assert not trap.exists()


class Login:
    def __init__(self, pin):
        self.pin = pin


def test_a_key_inside_a_registered_type_is_hidden_and_its_decoder_is_not_run(site, app, console):
    decoded = []
    register_type(Login, "operators.login", lambda login: {"pin": login.pin, "user": "ann"}, decoded.append)
    task_id = site.app().send_task("echo", [], {"recipient": "ann", "note": Login("hunter2")}).id
    site.query(
        "UPDATE workhorse.message SET task = 'mail.send', envelope = replace(envelope, 'echo', 'mail.send')"
    )
    assert console.json("tasks", "show", task_id)["call"]["payload"]["note"] == {"user": "ann"}
    assert decoded == []


def test_a_key_that_is_marked_later_is_hidden_in_what_was_stored_before(site):
    site.settings.update(workhorse_sensitive_keys=[])
    careless = site.app(MODULE, marked=False)
    failed, done = (careless.tasks["mail.send"].delay("ann", "hunter2") for _ in range(2))
    dead_letter(site, failed, error="ValueError('Cannot sign in with hunter2')")
    careless.backend.mark_as_failure(
        failed.id, ValueError("hunter2"), traceback="raise ValueError('hunter2')"
    )
    careless.backend.mark_as_done(done.id, {"sent": "ann", "receipt": "hunter2"})

    def shown():
        console = url_only(site)
        return [str(console.json("tasks", "show", result.id)).count("hunter2") for result in (failed, done)]

    assert shown() == [4, 2]
    sync_contracts(site.app(MODULE))
    assert shown() == [0, 0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("body = 'hunter2'", "cannot be decoded"),
        ("body = '\"hunter2\"'", "not a call"),
        ("body = convert_to(repeat('[', 100000), 'UTF8')", "cannot be decoded"),
        ("envelope = 'hunter2'", "envelope is damaged"),
        (
            'envelope = replace(envelope, \'"contract_label":"\', \'"contract_label":"?\')',
            "headers are malformed",
        ),
    ],
)
def test_a_damaged_message_is_described_and_not_shown(site, app, console, damage, cause):
    task_id = app.tasks["mail.send"].delay("ann", "hunter2").id
    site.query(f"UPDATE workhorse.message SET {damage}")
    shown = console("tasks", "show", task_id)
    assert cause in shown
    assert "hunter2" not in shown


def test_a_cancel_is_all_or_none_and_is_audited(site, app, console):
    queued, buried = app.tasks["echo"].delay(), app.tasks["echo"].delay()
    dead_letter(site, buried)
    assert "no message, dead letter, history or result" in console(
        "tasks", "cancel", queued.id, "typo", code=4
    )
    assert "dead discard" in console("tasks", "cancel", queued.id, buried.id, code=1)
    assert site.count("revocation") == 0

    console("tasks", "cancel", queued.id)
    assert "ready, cancelled" in console("tasks", "list")
    assert site.query("SELECT subject, detail FROM workhorse.audit WHERE action = 'cancel'") == [
        (queued.id, {"ids": [queued.id]})
    ]


def record(site, *attempts):
    """History rows, each as its task id, outcome and queue."""
    for attempt in attempts:
        site.query(
            "INSERT INTO workhorse.attempt "
            "(enqueued_at, finished_at, attempt, task, task_id, outcome, queue) "
            "VALUES (now(), now(), 1, 'echo', %s, %s, %s)",
            *attempt,
        )


def test_finished_tasks_are_listed_from_the_history_by_their_last_attempt(site, app, console):
    queued_again = app.tasks["echo"].delay().id
    record(
        site,
        ("mended", "failed", "celery"),
        ("lost", "worker_lost", "mail"),
        ("broken", "failed", "celery"),
        (queued_again, "failed", "celery"),
        ("late", "expired", "celery"),
        ("mended", "succeeded", "celery"),
    )
    assert [listed(console, "--state", state) for state in ("succeeded", "failed", "revoked")] == [
        ["mended"],
        ["broken", "lost"],
        ["late"],
    ]
    assert listed(console, "--state", "failed", "--queue", " mail ") == ["lost"]


@pytest.mark.parametrize("source", ["messages", "history", "results"])
def test_a_list_pages_both_ways_and_gives_its_total(site, app, console, source):
    for number in range(7):
        if source == "messages":
            app.tasks["echo"].delay()
        elif source == "history":
            record(site, (str(number), "succeeded", "celery"))
        else:
            app.backend.mark_as_done(str(number), None)
    words = ["tasks", "list", "--limit", 3, "--state", "ready" if source == "messages" else "succeeded"]
    pages = [console.json(*words)]
    while pages[-1]["next"]:
        pages.append(console.json(*words, "--after", pages[-1]["next"]))
    assert [(len(page["tasks"]), page["total"]) for page in pages] == [(3, 7), (3, 7), (1, 7)]
    second = console.json(*words, "--before", pages[2]["previous"])
    first = console.json(*words, "--before", second["previous"])
    assert (first["tasks"], second["tasks"], first["previous"]) == (
        pages[0]["tasks"],
        pages[1]["tasks"],
        None,
    )
    assert console.json(*words, "--after", second["next"])["tasks"] == pages[2]["tasks"]
    assert "3 of 7." in console(*words)


def test_a_long_search_goes_on_from_page_to_page_and_a_script_searches_to_the_end(
    site, app, console, monkeypatch
):
    monkeypatch.setattr(scans, "WINDOW", 10)
    monkeypatch.setattr(scans, "SECONDS", 0)
    rare = []
    for _ in range(2):
        app.tasks["echo"].delay()
        copy_messages(site, 25)
        rare.append(app.tasks["total"].delay([]).id)
    pages, position = [], paging.Position(quick=True)
    while not pages or position.after:
        pages.append(tasks.page(Admin.of(app), tasks.Filter(task="total"), position))
        position = position._replace(after=pages[-1].next)
    assert [[task.id for task in page.tasks] for page in pages] == [[], [], rare[:1], [], [], rare[1:]]
    assert listed(console, "--task", "total") == rare
    words = ("tasks", "list", "--task", "total")
    assert "No task matches so far.\nThe table is large" in console.at_terminal(*words)
    for whole in (console(*words), console.at_terminal(*words, "--search-all")):
        assert [task_id in whole for task_id in (*rare, "The table is large")] == [True, True, False]


def test_the_total_of_a_large_table_is_an_estimate_unless_few_rows_match(site, app, console, monkeypatch):
    monkeypatch.setitem(scans._COUNTED_PAGES, "message", 500)
    monkeypatch.setattr(scans, "_SAMPLED_PAGES", 500)
    monkeypatch.setattr(scans, "_FEW", 1000)
    for task, copies in (("total", 59), ("echo", 10_000)):
        app.tasks[task].delay([])
        copy_messages(site, copies)
    many, few = (console.json("tasks", "list", "--task", task) for task in ("echo", "total"))
    assert (9_000 <= many["total"] <= 11_000, many["total_is_exact"]) == (True, False)
    assert (few["total"], few["total_is_exact"]) == (60, True)


def test_a_task_is_running_only_while_its_workers_lease_stands(site, app, console):
    task_id = app.tasks["echo"].delay().id
    app.backend.store_result(task_id, None, "STARTED")
    pretend_worker(site, "ann", ["celery"], {})
    site.query(
        "UPDATE workhorse.message SET consumer = (SELECT id FROM workhorse.consumer), started_at = now()"
    )

    def shown():
        task = console.json("tasks", "show", task_id)["task"]
        return task["state"], listed(console, "--state", "running"), (task["waiting"] or "")[:24]

    assert shown() == ("running", [task_id], "")
    assert [t["state"] for t in console.json("tasks", "list", "--state", "claimed")["tasks"]] == ["running"]
    site.query("UPDATE workhorse.consumer SET expires_at = now()")
    assert shown() == ("claimed", [], "Its worker has been lost")
    site.query("DELETE FROM workhorse.message")
    assert shown() == ("unknown", [], "It has reported its prog")


def test_a_task_says_why_it_waits(site, app, console):
    now, later, blocked = (app.tasks["echo"].apply_async(countdown=wait).id for wait in (0, 3600, 0))
    site.query(
        "UPDATE workhorse.message SET due_at = 'infinity', "
        "blocked_on = 'needs task', blocked_value = '{echo}' WHERE task_id = %s",
        blocked,
    )
    assert "No live worker consumes its queue." in console("tasks", "show", f" {now}\n")
    pretend_worker(site, "ann", ["celery"], {})
    assert "It waits for its turn" in console("tasks", "show", now)
    assert "It is not due until" in console("tasks", "show", later)
    console("queues", "pause", "celery")
    assert "It needs task echo, which the worker that claimed it lacks. Its queue is paused." in console(
        "tasks", "list", "--state", "blocked"
    )


def test_a_step_that_is_not_sent_yet_is_found_also_in_the_middle_of_a_long_queue(
    site, app, console, monkeypatch
):
    monkeypatch.setattr(canvas_sql, "SEARCHED_ROWS", 2)
    echo = app.tasks["echo"]
    for _ in range(3):
        echo.delay()
    last = chain(echo.s(1), app.tasks["mail.send"].si("ann", "hunter2")).delay()
    for _ in range(3):
        echo.delay()
    detail = console.json("tasks", "show", last.id)
    assert (detail["task"]["state"], detail["task"]["version"], detail["call"]["args"]) == (
        "pending",
        2,
        ["ann"],
    )
    assert f"It waits for echo[{last.parent.id}]" in detail["task"]["waiting"]
    assert "hunter2" not in console.transcript


def test_a_cancel_by_filter_is_named_and_counted_and_leaves_what_has_begun(site, app, console):
    begun, other = app.tasks["echo"].delay().id, app.tasks["total"].delay([]).id
    site.query("UPDATE workhorse.message SET started_at = now() WHERE task_id = %s", begun)
    app.tasks["echo"].apply_async(countdown=3600)
    copy_messages(site, 1200)
    for words in ([], ["--all", "--task", "echo"], [other, "--all"]):
        assert "in one way" in console("tasks", "cancel", *words, code=2)
    assert "cancel 1,201 tasks with task 'echo'. Add --yes" in console(
        "tasks", "cancel", "--task", "echo", code=2
    )
    assert console.json("tasks", "cancel", "--all", "--dry-run") == {"cancelled": 1202, "dry_run": True}
    assert "Would cancel total" in console("tasks", "cancel", other, "--dry-run")
    assert site.count("revocation") == 0

    assert "Cancelled 1,201 tasks." in console("tasks", "cancel", "--task", "echo", "--yes")
    assert site.query("SELECT task_id FROM workhorse.tasks_view WHERE NOT cancelled ORDER BY message_id") == [
        (begun,),
        (other,),
    ]
    audited = site.query("SELECT subject FROM workhorse.audit WHERE action = 'cancel' ORDER BY id")
    assert audited == [("1,000 tasks",), ("201 tasks",)]
    assert console.json("tasks", "cancel", "--task", "echo", "--yes")["cancelled"] == 0
