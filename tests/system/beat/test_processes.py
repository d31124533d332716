"""Real beats and workers, with the faults that they must bear."""

import collections
import contextlib
import random
import signal
import time
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab, solar

from celery_workhorse.beat import delete_schedule, set_schedule
from celery_workhorse.db.database import Database
from tests.support import wait_until
from tests.support.operating import Console
from tests.system.beat import tasks
from tests.system.beat.clock import Clock, sent, utc
from tests.system.contracts.journal import noted
from tests.system.faults import servers

pytestmark = pytest.mark.faults


def configure(site, entries, **settings):
    site.settings.update(
        beat_scheduler=tasks.SCHEDULER,
        beat_schedule=tasks.schedule_of(entries),
        **{"beat_max_loop_interval": 0.05, **settings},
    )


def settle(site, clock, *, entries):
    """Waits until a beat has been through all entries at the clock's time, and lets the clock run on."""
    wait_until(lambda: site.count("beat_entry WHERE seen_at >= %s", clock.now) == entries, 60)
    clock.run()


def wait_for_sent(site, count):
    wait_until(lambda: len(sent(site)) >= count, 60, what=f"{count} tasks")


def ask_for_signal(site, name):
    (site.folder / "asked").write_text(name)
    (site.folder / "asked").rename(site.folder / "signal")


def test_three_beats_killed_at_random_fire_every_tick_once(site, clock):
    chance, names = random.Random(15), [f"entry {n}" for n in range(24)]
    entries = [(name, crontab() if n % 2 else 60) for n, name in enumerate(names)]
    configure(site, dict(entries[:4]))
    note = site.app(tasks.MODULE).tasks["note"]
    for name, schedule in entries[4:]:
        set_schedule(name, note.s(name), schedule)
    beats = [site.beat(tasks.MODULE) for _ in range(3)]
    settle(site, clock, entries=len(names))
    for minute in range(1, 41):
        fault = chance.choice(["none", "none", "any time", "before its commit"])
        if fault == "before its commit":
            ask_for_signal(site, "SIGKILL")
        clock.advance(minutes=1)
        if fault == "any time":
            time.sleep(chance.uniform(0, 0.1))
            chance.choice(beats).kill()
        wait_for_sent(site, minute * len(names))
        if fault != "none":
            wait_until(lambda beats=beats: not all(beat.alive for beat in beats))
            beats = [beat if beat.alive else site.beat(tasks.MODULE) for beat in beats]
    for beat in beats:
        beat.stop()
    assert len(list(site.folder.glob("signal-*"))) >= 5
    assert sum("Sending due task" in beat.log for beat in site.processes) > 3
    assert collections.Counter(headers["argsrepr"] for headers in sent(site)) == {
        f"[{n!r}]": 40 for n in names
    }


def test_a_beat_on_default_settings_notices_a_change_within_two_seconds(site):
    site.beat(tasks.MODULE, beat_scheduler=tasks.SCHEDULER)
    wait_until(lambda: site.count("beat"))
    app = site.app(tasks.MODULE)
    for name in ("new", "changed"):
        set_schedule("a", app.tasks["note"].s(name), 0.01)
        ((set_at,),) = site.query("SELECT set_at FROM workhorse.schedule")
        first = "SELECT min(enqueued_at) FROM workhorse.message WHERE envelope ~ %s"
        sent_at = wait_until(lambda name=name, first=first: site.query(first, f"'{name}'")[0][0])
        assert sent_at - set_at < timedelta(seconds=2)
        set_schedule("a", app.tasks["note"].s(), 3600)


def test_no_tick_has_a_call_that_was_replaced_paused_or_deleted_before_it(site):
    configure(site, {})
    beats = [site.beat(tasks.MODULE) for _ in range(3)]
    app, chance = site.app(tasks.MODULE), random.Random(3)
    console, counts = Console(app), {}
    for number in range(100):
        set_schedule("a", app.tasks["note"].s(number), 0.002)
        console("schedules", "resume", "a")
        wait_until(lambda number=number: site.count("message WHERE envelope ~ %s", rf'"\[{number}\]"'))
        chance.choice(
            [
                lambda: set_schedule("a", app.tasks["note"].s("next"), 0.002),
                lambda: delete_schedule("a", app=app),
                lambda: console("schedules", "pause", "a"),
            ]
        )()
        counts[number] = site.count("message WHERE envelope ~ %s", rf'"\[{number}\]"')
    assert [beat.stop() for beat in beats] == [0, 0, 0]
    at_the_end = collections.Counter(headers["argsrepr"] for headers in sent(site))
    assert {number: at_the_end[f"[{number}]"] for number in counts} == counts
    assert not any("ERROR" in beat.log for beat in beats)


@pytest.mark.parametrize(
    ("zone", "start", "expected"),
    [
        (
            "Europe/Berlin",
            "2031-03-30 00:15",
            {
                "02:30": "03:00+02",
                "hourly": "01:30+01 03:30+02 04:30+02",
                "interval": "03:15+02 04:15+02 05:15+02",
            },
        ),
        (
            "Europe/Berlin",
            "2031-10-25 23:45",
            {
                "02:30": "02:30+02",
                "hourly": "02:30+02 02:30+01 03:30+01",
                "interval": "02:45+02 02:45+01 03:45+01",
            },
        ),
        (
            "Australia/Sydney",
            "2031-04-05 14:45",
            {
                "02:30": "02:30+11",
                "hourly": "02:30+11 02:30+10 03:30+10",
                "interval": "02:45+11 02:45+10 03:45+10",
            },
        ),
    ],
    ids=["forward", "back", "back in the south"],
)
def test_three_beats_through_a_clock_change(site, clock, zone, start, expected):
    entries = {"02:30": crontab(30, 2), "hourly": crontab(30), "interval": 3600, "quarter": crontab("*/15")}
    configure(site, entries, timezone=zone)
    clock.set(utc(start))
    beats = [site.beat(tasks.MODULE) for _ in range(3)]
    settle(site, clock, entries=4)
    due = []
    for _ in range(12):
        clock.advance(minutes=15)
        wall_time = f"{clock.now.astimezone(ZoneInfo(zone)):%H:%M%z}"[:-2]
        due += ["['quarter']", *(f"[{name!r}]" for name in expected if wall_time in expected[name])]
        wait_for_sent(site, len(due))
        settle(site, clock, entries=4)
        assert sorted(headers["argsrepr"] for headers in sent(site)) == sorted(due), wall_time
    assert [beat.stop() for beat in beats] == [0, 0, 0]
    assert len(sent(site)) == 12 + 1 + 3 + 3


def test_solar_and_custom_schedules_on_beats_whose_clocks_are_years_behind_or_ahead(site, clock):
    configure(site, {"sun": solar("sunrise", 51.48, 0), "custom": tasks.OncePerHour()})
    clock.set(utc("2011-01-07 07:30"))
    beats = [site.beat(tasks.MODULE) for _ in range(2)]
    settle(site, clock, entries=2)
    for count, now in ((2, "2011-01-07 08:30"), (4, "2041-01-07 08:30")):
        clock.set(utc(now))
        wait_for_sent(site, count)
        settle(site, clock, entries=2)
    assert [beat.stop() for beat in beats] == [0, 0]
    assert sorted(headers["argsrepr"] for headers in sent(site)) == ["['custom']"] * 2 + ["['sun']"] * 2


def test_a_rolling_deploy_beside_another_app(site, clock):
    def entry(task, *args):
        return {"task": task, "schedule": crontab(0), "args": args, "options": {"expires": 60}}

    configure(site, {}, result_backend=f"file://{site.folder}")
    clock.set(utc("2031-01-06 02:30"))
    old = {
        "changed": entry("note", "old"),
        "removed": entry("note", "removed"),
        "bad": entry("log_in", 1, "hunter2"),
    }
    new = {"changed": entry("note", "new"), "bad": entry("log_in", "ann", "hunter2")}
    other = site.beat(
        tasks.MODULE,
        beat_schedule={"changed": entry("note", "blog")},
        test_app_name="blog",
        result_backend=site.url,
    )
    old_beats = [site.beat(tasks.MODULE, "--loglevel=DEBUG", beat_schedule=old) for _ in range(2)]
    settle(site, clock, entries=5)

    def next_hour(count):
        before = len(sent(site))
        clock.set(clock.now.replace(minute=0) + timedelta(hours=1))
        wait_for_sent(site, before + count)
        return sorted(headers["argsrepr"][2:5] or headers["task"] for headers in sent(site)[before:])

    assert next_hour(3) == ["blo", "old", "rem"]
    old_beats[0].wait_for_log("The schedule 'bad' (log_in) failed")
    new_beat = site.beat(tasks.MODULE, "--loglevel=DEBUG", beat_schedule=new)
    new_beat.wait_for_log("Sending due task bad")
    both = next_hour(5)
    assert both in (["ann", "blo", "celery.backend_cleanup", either, "rem"] for either in ("old", "new"))
    assert [beat.stop() for beat in old_beats] == [0, 0]
    assert next_hour(3) == ["ann", "blo", "new"]
    assert [beat.stop() for beat in (new_beat, other)] == [0, 0]
    assert len(sent(site)) == 3 + 1 + 5 + 3
    assert sent(site)[-1]["expires"].startswith("2031-01-06T05:01")
    rows = site.query("SELECT e::text FROM workhorse.beat_entry e")
    assert "hunter2" not in str(rows) + new_beat.log + old_beats[0].log


@pytest.mark.usual
def test_a_workers_own_beat_and_another_keep_one_pace_on_the_real_clock(site):
    configure(site, {"a": 0.5}, beat_max_loop_interval=None)
    worker = site.worker(tasks.MODULE, "--pool=solo", "--beat")
    wait_until(lambda: noted(site, "note"))
    ((first,),) = site.query("SELECT last_tick FROM workhorse.beat_entry")
    beat = site.beat(tasks.MODULE)
    ran = len(noted(site, "note"))
    wait_until(lambda: len(noted(site, "note")) >= ran + 3)
    assert (worker.stop(), beat.stop()) == (0, 0)
    ((last,),) = site.query("SELECT last_tick FROM workhorse.beat_entry")
    assert last > first
    assert (last - first) % timedelta(seconds=0.5) == timedelta()
    assert "ERROR" not in worker.log + beat.log


def test_a_beat_that_freezes_in_a_tick_holds_up_no_other_and_loses_that_one(site, clock):
    configure(site, {"a": 60, "b": 60}, broker_transport_options={"lease_seconds": 2})
    frozen = site.beat(tasks.MODULE)
    settle(site, clock, entries=2)
    ask_for_signal(site, "SIGSTOP")
    clock.advance(minutes=1)
    wait_until(lambda: list(site.folder.glob("signal-*")))
    other = site.beat(tasks.MODULE)
    wait_for_sent(site, 2)
    other.wait_for_log("Sending due task", 2)
    frozen.signal_all(signal.SIGCONT)
    frozen.wait_for_log("failed, and is tried again")
    other.stop()
    clock.advance(minutes=1)
    frozen.wait_for_log("Sending due task", 2)
    assert sorted(headers["argsrepr"] for headers in sent(site)) == ["['a']", "['a']", "['b']", "['b']"]


def test_a_beat_outlasts_an_outage_and_can_start_in_one(server, own_site):
    site, clock = own_site, Clock(own_site)
    configure(site, {"a": 60})
    early = site.beat(tasks.MODULE)
    settle(site, clock, entries=1)
    server.stop()
    early.wait_for_log("Beat cannot use the database")
    late = site.beat(tasks.MODULE)
    late.wait_for_log("Beat cannot use the database")
    server.start()
    clock.advance(minutes=10)
    for beat in (early, late):
        beat.wait_for_log("Beat can use the database again")
    wait_for_sent(site, 1)
    assert [beat.stop() for beat in (early, late)] == [0, 0]
    assert len(sent(site)) == 1


def test_a_commit_whose_reply_is_lost_is_not_sent_again(server, own_site):
    site, clock = own_site, Clock(own_site)
    configure(site, {"a": 60}, broker_transport_options={"lease_seconds": 2})
    with contextlib.closing(servers.Proxy(server)) as proxy:
        url = proxy.url("site")
        beat = site.beat(tasks.MODULE, broker_url=url, result_backend=url)
        settle(site, clock, entries=1)
        # Holds the tick's commit on the server until the way back is cut.
        site.query(
            "CREATE FUNCTION public.wait() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_advisory_xact_lock(15); RETURN NULL; END'; "
            "CREATE CONSTRAINT TRIGGER wait AFTER INSERT ON workhorse.message INITIALLY DEFERRED "
            "FOR EACH ROW EXECUTE FUNCTION public.wait()"
        )
        with Database.at(site.url).transaction() as holder:
            holder.run("SELECT FROM pg_advisory_xact_lock(15)")
            clock.advance(minutes=1)
            wait_until(
                lambda: site.query("SELECT FROM pg_stat_activity WHERE query = 'COMMIT' AND state = 'active'")
            )
            proxy.fall_silent()
            proxy.resume()
        wait_for_sent(site, 1)
        assert "Sending due task" not in beat.wait_for_log("did not answer within the deadline")
        clock.advance(minutes=1)
        beat.wait_for_log("Sending due task")
        assert beat.stop() == 0
    assert len(sent(site)) == 2


def test_a_beat_whose_network_falls_silent_before_its_enqueue_sends_the_tick_later(server, own_site):
    site, clock = own_site, Clock(own_site)
    configure(site, {"a": 60}, broker_transport_options={"lease_seconds": 2})
    with contextlib.closing(servers.Proxy(server)) as proxy:
        url = proxy.url("site")
        beat = site.beat(tasks.MODULE, broker_url=url, result_backend=url)
        settle(site, clock, entries=1)
        with Database.at(site.url).transaction() as holder:
            holder.run("LOCK workhorse.message")
            clock.advance(minutes=1)
            wait_until(lambda: site.query("SELECT FROM pg_locks WHERE NOT granted"))
            proxy.fall_silent()
            proxy.resume()
        wait_for_sent(site, 1)
        beat.wait_for_log("Sending due task")
        assert beat.stop() == 0
    assert len(sent(site)) == 1


def test_beats_behind_pgbouncer(server, own_site):
    site, clock = own_site, Clock(own_site)
    with servers.pgbouncer(server, "site", pool_size=4) as url:
        configure(site, {"a": 60}, broker_url=url, result_backend=url)
        beats = [site.beat(tasks.MODULE) for _ in range(2)]
        settle(site, clock, entries=1)
        for count in range(1, 21):
            clock.advance(minutes=1)
            wait_for_sent(site, count)
        assert [beat.stop() for beat in beats] == [0, 0]
    assert len(sent(site)) == 20
    assert "ERROR" not in beats[0].log + beats[1].log


def test_beat_on_another_broker_ends_with_the_reason(site):
    done = site.celery(tasks.MODULE, "beat", broker_url="memory://", beat_scheduler=tasks.SCHEDULER)
    assert done.returncode == 1
    assert "ConfigurationError: celery_workhorse.beat:Scheduler needs a workhorse:// broker" in done.stderr
    worker = site.worker(
        tasks.MODULE, "--pool=solo", "--beat", broker_url="memory://", beat_scheduler=tasks.SCHEDULER
    )
    worker.wait_for_log("needs a workhorse:// broker")
