"""Schedules that are set at run time, as schedulers in this process send them."""

import string
import threading
from collections import Counter
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import psycopg
import pytest
from celery import chord, group, signals
from celery.schedules import crontab, schedule, solar
from kombu.exceptions import EncodeError

from celery_workhorse import (
    Concurrency,
    ConfigurationError,
    ContractValidationError,
    Unique,
    contract_task,
    publish_on,
)
from celery_workhorse.beat import delete_schedule, list_schedules, set_schedule
from celery_workhorse.db.database import Database
from tests.support import libpq_url, wait_until
from tests.support.operating import Console, copy_schedules
from tests.system.beat import tasks
from tests.system.beat.clock import sent, utc
from tests.system.contracts.journal import noted


@pytest.fixture
def app(site, clock):
    return site.app(tasks.MODULE)


@pytest.fixture
def note(app):
    return app.tasks["note"]


def test_each_kind_of_schedule_fires_at_its_times(app, note, start, step):
    set_schedule("tokyo", note.s("tokyo"), "0 22 * * MON", timezone="Asia/Tokyo")
    set_schedule("crontab", note.s("crontab"), crontab(30, 7), timezone=ZoneInfo("America/New_York"))
    set_schedule("seconds", note.s("seconds"), 2700)
    set_schedule("größe 週報", note.s("delta"), timedelta(minutes=75))
    beats = [start(), start()]
    assert [step(*beats, minutes=15) for _ in range(5)] == [
        [],
        ["crontab"],
        ["seconds"],
        ["tokyo"],
        ["delta"],
    ]
    listed = {one.name: one for one in list_schedules(app=app)}
    assert listed["tokyo"] == (
        *("tokyo", "note", "0 22 * * MON", "Asia/Tokyo", False),
        *(utc("2031-01-06 13:00"), utc("2031-01-13 13:00"), None),
    )
    assert [listed[name].schedule for name in ("crontab", "größe 週報")] == [
        "30 7 * * *",
        timedelta(minutes=75),
    ]
    assert sorted(step(*beats, days=400)) == ["crontab", "delta", "seconds", "tokyo"]
    assert [delete_schedule("tokyo", app=app) for _ in range(2)] == [True, False]
    assert [one.name for one in list_schedules(prefix="s", app=app)] == ["seconds"]
    assert len(step(*beats, days=7)) == 3


@pytest.mark.parametrize(
    ("zone", "day", "expected"),
    [
        ("Europe/Berlin", "2031-03-29 22:00", ["03:00+0200"]),
        ("Europe/Berlin", "2031-10-25 22:00", ["02:15+0200"]),
        ("America/New_York", "2031-03-09 04:00", ["03:00-0400"]),
        ("America/New_York", "2031-11-02 04:00", ["02:15-0500"]),
        ("Australia/Lord_Howe", "2031-10-04 13:00", ["02:30+1100"]),
        ("Australia/Sydney", "2031-04-05 13:00", ["02:15+1100"]),
    ],
)
def test_a_clock_change_neither_doubles_nor_drops_a_tick(note, start, step, clock, zone, day, expected):
    clock.set(utc(day))
    set_schedule("nightly", note.s("nightly"), "15 2 * * *", timezone=zone)
    set_schedule("pace", note.s("pace"), "*/30 * * * *", timezone=zone)
    beat, ticks = start(), []
    for _ in range(20):
        ticks += [
            (name, f"{clock.now.astimezone(ZoneInfo(zone)):%H:%M%z}") for name in step(beat, minutes=15)
        ]
    assert [time for name, time in ticks if name == "nightly"] == expected
    assert len(ticks) == 11


def test_setting_a_name_again_replaces_it_and_keeps_its_last_tick(site, app, note, start, step, clock):
    beat = start()
    set_schedule("a", note.s("old"), 600)
    assert step(beat, minutes=10) == ["old"]
    clock.advance(minutes=4)
    set_schedule("a", note.s("new"), 300)
    assert [step(beat, seconds=30) for _ in range(2)] == [[], ["new"]]
    # 12:05 has passed while a beat ran, so it is no missed tick.
    set_schedule("a", note.s("cron"), "5,16,20 * * * *")
    assert [step(beat, seconds=30) for _ in range(2)] == [[], ["cron"]]
    set_schedule("a", note.s("again"), "5,16,20 * * * *")
    assert step(beat, seconds=1) == []
    # No beat runs for the next ticks, of which the first is at 12:20. Those that the new times have stay due.
    clock.advance(minutes=30)
    set_schedule("a", note.s("same times"), "5,16,20 * * * *")
    assert step(beat) == ["same times"]
    clock.advance(minutes=30)
    set_schedule("a", note.s("other times"), "20,40 * * * *")
    assert step(beat) == []
    clock.advance(minutes=5)
    set_schedule("a", note.s("still due"), "20,50 * * * *")
    assert (step(beat), site.count("schedule")) == (["still due"], 1)


@pytest.mark.parametrize("change", ["set", "delete", "pause"])
def test_a_change_waits_for_the_tick_that_is_being_sent(site, app, note, start, step, change):
    action = {
        "set": lambda: set_schedule("a", note.s("new"), "* * * * *"),
        "delete": lambda: delete_schedule("a", app=app),
        "pause": lambda: Console(app)("schedules", "pause", "a"),
    }[change]
    thread = threading.Thread(target=action)

    def change_meanwhile(**_):
        signals.after_task_publish.disconnect(change_meanwhile)
        thread.start()
        wait_until(lambda: site.query("SELECT FROM pg_locks WHERE NOT granted"))

    set_schedule("a", note.s("old"), 60)
    beat = start()
    # Once a weak receiver has died, Celery 5.5 hides new ones from an app that has published before.
    signals.after_task_publish.connect(change_meanwhile, weak=False)
    assert step(beat, minutes=1) == ["old"]
    thread.join()
    assert step(beat, seconds=1) == []
    assert step(beat, minutes=1) == ["new"] * (change == "set")


def test_both_calls_join_publish_on_and_an_open_one_holds_up_only_its_schedule(site, app, note, start, step):
    for name in ("changed", "deleted", "other"):
        set_schedule(name, note.s(name), 60)
    beat = start()
    with psycopg.connect(libpq_url(site.url)) as connection:
        for end, after in ((connection.rollback, ["changed", "deleted"]), (connection.commit, ["anew"])):
            with publish_on(connection):
                set_schedule("changed", note.s("anew"), 60)
                set_schedule("added", note.s("added"), 3600)
                assert delete_schedule("deleted", app=app)
            assert step(beat, minutes=1) == ["other"]
            end()
            assert step(beat, seconds=1) == after
    assert [one.name for one in list_schedules(app=app)] == ["added", "changed", "other"]


def test_every_canvas_runs_whole_with_fresh_ids_at_each_tick(site, note, start, step):
    site.worker(tasks.MODULE, "--pool=solo")
    canvases = [
        note.si("a") | note.si("b"),
        group(note.si(letter) for letter in "cd"),
        chord([note.si("e"), note.si("f")], note.si("g")),
        note.si("h") | group(note.si("i"), note.si("j") | note.si("k")) | note.si("l"),
        note.map(["m"]),
        note.starmap([("n",)]),
        note.chunks([("o",), ("p",)], 1),
        note.si("q").set(task_id="fixed", link=note.si("r").set(task_id="also fixed")),
        chord([note.s()], note.si("t")).clone(["s"]),
        group(chord([note.si("u")], note.si("v")), note.si("w") | note.chunks([("x",), ("y",)], 1)),
        note.si("z"),
    ]
    for number, canvas in enumerate(canvases):
        canvas.freeze()
        set_schedule(str(number), canvas, 60)
    beat = start()
    for ticks in (1, 2):
        step(beat, minutes=1)
        wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
        assert site.count("dead_letter") == 0
        assert Counter(noted(site, "note")) == Counter(string.ascii_lowercase * ticks)
    assert site.query("SELECT count(DISTINCT task_id) = count(*) FROM workhorse.attempts_view") == [(True,)]
    listed = Console(beat.app).json("schedules", "list")["schedules"]
    assert [one["last_outcome"] for one in listed] == ["succeeded"] * len(canvases)


def test_options_routes_limits_keys_and_tags_apply_at_each_tick(site, app, note, start, step, clock):
    beat = start(task_routes={"note": "notes"})
    for one in (app, beat.app):

        @contract_task(one, name="sync", unique=Unique(), limits=[Concurrency(1, by=["shop"])], tags=["shop"])
        def sync(shop): ...

    set_schedule("timed", note.s().set(countdown=100, expires=300, priority=3, tags={"n": 1}), 3600)
    set_schedule("unique", app.tasks["sync"].s("acme"), 3600)
    set_schedule("keyed", note.s("keyed").set(unique_key="k", queue="own"), 3600)
    set_schedule("map", note.map([1]), 3600)
    for _ in range(2):
        step(beat, hours=1)
        timed = [headers for headers in sent(site) if headers["eta"]][-1]
        for header, seconds in (("expires", 300), ("eta", 100)):
            assert (datetime.fromisoformat(timed[header]) - clock.now).total_seconds() // 50 == seconds // 50
    rows = site.query("SELECT task, queue, priority, limit_keys IS NOT NULL, tags[1] FROM workhorse.message")
    assert Counter(rows) == {
        ("note", "notes", 3, False, "n=1"): 2,
        ("sync", "celery", 0, True, "shop=acme"): 1,
        ("note", "own", 0, False, None): 1,
        ("celery.map", "notes", 0, False, None): 2,
    }
    assert site.query("SELECT tags FROM workhorse.schedule ORDER BY id LIMIT 2") == [
        (["n=1"],),
        (["shop=acme"],),
    ]


def test_what_is_wrong_raises_and_stores_nothing(site, app, note, start):
    start({"in code": 60})
    log_in, good = app.tasks["log_in"], {"name": "a", "signature": note.s(), "schedule": 60}
    wrong = {
        "must have five fields": [{"schedule": text} for text in ("", "60", "* * * *", "0 0 0 * * *")],
        "bad minute": [
            {"schedule": f"{one} * * * *"} for one in ("60", "*/0", "1-5-7", "mon", "1,", "-1", "٣")
        ],
        "bad day of week": [{"schedule": f"* * * * {one}"} for one in ("8", "1#2", "monkey")],
        "never fires": [{"schedule": text} for text in ("0 0 30 2 *", "0 0 31 4,6 *")],
        "time zone .* is not known": [
            {"timezone": zone} for zone in ("Mars/Base", "", "Europe", "../UTC", "localtime", "a\0", 9)
        ],
        "interval must be above 0": [{"schedule": n} for n in (0, -1, float("nan"), float("inf"), 10**400)],
        "must be a cron string": [
            {"schedule": one} for one in (None, True, solar("sunrise", 0, 0), schedule(60, relative=True))
        ],
        "name of a schedule": [
            {"name": name} for name in ("", " ", None, 5, "a\0", "a\n", "\ud800", "é" * 501)
        ],
        "beat_schedule has the name": [{"name": "in code"}],
        "needs a signature": [{"signature": one} for one in (note, "note", None)],
        "must have a task": [{"signature": group()}],
        "same at every tick": [
            {"signature": note.s().set(eta=utc("2040-01-01"))},
            {"signature": note.s() | note.si().set(expires=utc("2040-01-01"))},
        ],
        "has a unique_key": [{"signature": note.s().set(unique_key="k") | note.si()}],
        "because of its tags": [{"signature": note.s().set(tags={"password": "x"})}],
        "time_limit must be": [{"signature": note.s().set(time_limit="soon")}],
    }
    for text, cases in wrong.items():
        for case in cases:
            with pytest.raises(ConfigurationError, match=text):
                set_schedule(**{**good, **case}, app=app)
    for error, signature in (
        (ContractValidationError, log_in.s(1, "t")),
        (ContractValidationError, note.s() | log_in.s(token=1)),
        (ContractValidationError, chord([note.s(), log_in.s("ann")], note.s())),
        (ContractValidationError, log_in.starmap([(1, "t")])),
        (TypeError, note.s(1, 2)),
        (TypeError, note.s() | note.s(1)),
        (EncodeError, note.s(object())),
    ):
        with pytest.raises(error):
            set_schedule("a", signature, 60)
    assert site.count("schedule") == site.count("beat_entry") - 1 == 0
    elsewhere = site.app(tasks.MODULE, broker_url="memory://")
    for call in (
        lambda: set_schedule("a", elsewhere.tasks["note"].s(), 60),
        lambda: delete_schedule("a", app=elsewhere),
        lambda: list_schedules(app=elsewhere),
    ):
        with pytest.raises(ConfigurationError, match="needs a workhorse:// broker"):
            call()


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("0 9 * * 7", "2031-01-12 09:00"),
        ("0 9 * * 6-7", "2031-01-11 09:00"),
        (" 0  9 1 Feb-mar *\n", "2031-02-01 09:00"),
        ("0 9 13 * fri", "2031-06-13 09:00"),
        ("0 0 29 2 *", "2032-02-29 00:00"),
        ("@monthly", "2031-02-01 00:00"),
    ],
)
def test_a_cron_string_may_have_crons_other_spellings(app, note, text, first):
    set_schedule("a", note.s(), text)
    assert list_schedules(app=app)[0].next_tick == utc(first)


def test_one_that_fails_stays_due_says_why_and_stops_no_other(site, app, note, start, step, caplog):
    without_code = site.app()
    set_schedule("unfit", without_code.signature("connect", ["db", "hunter2", 3]), 600)
    for name in ("damaged", "zone", "fine"):
        set_schedule(name, note.s(name), "*/10 * * * *")
    site.query("UPDATE workhorse.schedule SET body = 'x' WHERE name = 'damaged'")
    site.query("UPDATE workhorse.beat_entry SET timezone = 'Gone' WHERE name = 'zone'")
    beat = start()
    assert step(beat, minutes=10) == ["fine"]
    errors = {one.name: one.error for one in list_schedules(app=app)}
    assert errors["unfit"] == "TypeError: connect() takes 2 positional arguments but 3 were given"
    assert ("cannot decode" in errors["damaged"], "'Gone'" in errors["zone"]) == (True, True)
    for _ in range(8):
        assert step(beat, seconds=1) == []
    assert caplog.text.count("The schedule 'unfit' (connect) failed") == 4
    assert "hunter2" not in caplog.text
    set_schedule("unfit", note.s("mended"), 600)
    assert step(beat) == ["mended"]
    assert list_schedules(prefix="unfit", app=app)[0].error is None


def test_a_beat_sends_its_own_apps_and_those_of_an_app_without_beats_if_it_has_the_task(site, start, step):
    shop, blog = (start(test_app_name=name) for name in ("shop", "blog"))
    web = site.app()
    for app in (shop.app, blog.app, web):
        set_schedule("a", app.signature("note", [app.main]), 60)
    set_schedule("b", web.signature("elsewhere"), 60)
    assert sorted(step(shop, minutes=1)) == ["shop", "site"]
    assert step(blog) == ["blog"]
    assert [len(list_schedules(app=app)) for app in (shop.app, web)] == [1, 2]


def test_a_name_moves_from_the_code_to_a_stored_schedule_and_is_never_both(
    site, note, start, step, clock, caplog
):
    assert step(start({"a": 600}), minutes=10) == ["a"]
    clock.advance(minutes=5)
    set_schedule("a", note.s("stored"), 600)
    beat = start({"a": 600})
    assert "'a' in the code is not sent" in caplog.text
    assert step(beat, minutes=5) == ["stored"]
    assert step(start(), days=100) == ["stored"]
    assert "'a' of beat_schedule would not be sent" in Console(beat.app)("contracts", "check", code=1)


def test_an_idle_beat_reads_no_schedule_that_is_not_due(site, note, start, step):
    set_schedule("later", note.s(), 86400)
    copy_schedules(site, 5000)
    set_schedule("due", note.s("due"), 60)

    def rows_read():
        Database.close_all()
        wait_until(lambda: site.query(others) == [(0,)])
        return site.query(
            "SELECT sum(seq_tup_read) + sum((SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i "
            "WHERE i.relid = t.relid)) FROM pg_stat_user_tables t WHERE relname IN ('beat_entry', 'schedule')"
        )[0][0]

    others = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database()"
    before, beat = rows_read(), start({"in code": 3600})
    assert [name for _ in range(10) for name in step(beat, seconds=10)] == ["due"]
    assert 0 < rows_read() - before < 200


def test_erase_deletes_a_tags_schedules_and_a_tick_that_is_being_sent(site, start, step):
    beat = start(workhorse_tags=["value"])
    app, note = beat.app, beat.app.tasks["note"]
    set_schedule("of acme", note.s("acme"), 120)
    set_schedule("later step", note.si() | note.si("acme"), 3600)
    set_schedule("stated", group(note.s(), note.s()).set(tags={"value": "acme"}), 3600)
    set_schedule("without the code", site.app().signature("note", ["acme"]), 60)
    set_schedule("other", note.s("bob"), 3600)
    assert step(beat, minutes=1) == ["acme"]
    erasing = threading.Thread(target=Console(app), args=("erase", "--tag=value=acme", "--yes"))

    def erase_meanwhile(**_):
        signals.after_task_publish.disconnect(erase_meanwhile)
        erasing.start()
        wait_until(lambda: site.query("SELECT FROM pg_locks WHERE NOT granted"))

    signals.after_task_publish.connect(erase_meanwhile, weak=False)
    step(beat, minutes=1)
    erasing.join()
    assert [one.name for one in list_schedules(app=app)] == ["other"]
    assert (site.count("beat_entry"), sent(site)) == (1, [])
    assert step(beat, hours=1) == ["bob"]
