"""What schedulers send as the database's clock moves. Several run in this process, on one real database."""

import hashlib
import json
import logging
from datetime import datetime, timedelta

import pytest
from celery import signature
from celery.beat import BeatLazyFunc
from celery.schedules import crontab, schedule, solar

from celery_workhorse import ConfigurationError, ContractTask, Unique
from celery_workhorse.beat import Scheduler, import_last_runs
from tests.system.beat import tasks
from tests.system.beat.clock import sent, utc
from tests.system.contracts import releases


def names(site):
    return set(site.query("SELECT app, name FROM workhorse.beat_entry"))


def test_an_interval_does_not_drift_and_its_missed_ticks_fire_once(start, step):
    first, second = start({"a": 10}), start({"a": 10})
    assert 0 < first.tick() <= 1
    assert step(first, second, seconds=9.9) == []
    assert step(first, second, seconds=3.1) == ["a"]
    assert step(second, first, seconds=6.9) == []
    assert step(second, first, seconds=0.1) == ["a"]
    assert step(first, second, seconds=1005) == ["a"]
    assert step(first, second, seconds=4.9) == []
    assert step(first, second, seconds=0.1) == ["a"]


def test_a_beat_passes_over_a_tick_that_another_is_sending_or_has_just_sent(start, step):
    def run_the_other():
        other.tick()
        return "first a"

    other = start({"a": 60, "b": 60})
    lazy = {"task": "note", "schedule": 60, "args": [BeatLazyFunc(run_the_other)]}
    first = start({"a": lazy, "b": {"task": "note", "schedule": 60, "args": ["first b"]}})
    assert step(first, minutes=1) == ["b", "first a"]
    assert step(first, other, seconds=1) == []


def test_a_crontab_goes_by_the_apps_zone_and_is_made_up_for_after_a_restart(site, start, step, clock):
    entries = {"a": crontab(0, 9)}
    beat = start(entries, timezone="Asia/Kolkata")
    assert step(beat, hours=15, minutes=29) == []
    assert step(beat, minutes=1) == ["a"]
    assert clock.now == utc("2031-01-07 03:30")
    clock.advance(days=400, hours=1)
    beats = [start(entries, timezone="Asia/Kolkata") for _ in range(2)]
    assert len(sent(site)) == 2
    assert step(*beats, hours=22) == []
    assert step(*beats, hours=1) == ["a"]


def test_a_crontab_past_celerys_starting_deadline_is_passed_over(start, step, caplog):
    beat = start({"a": crontab(0)}, beat_cron_starting_deadline=60)
    assert step(beat, hours=1, seconds=61) == []
    assert "past beat_cron_starting_deadline" in caplog.text
    assert step(beat, hours=5, seconds=-1) == ["a"]


def test_a_solar_event_fires_once_a_day(start, step, clock):
    beats = [start({"a": solar("sunrise", 51.48, 0)}) for _ in range(2)]
    sunrise = clock.now + beats[0].schedule["a"].schedule.remaining_estimate(clock.now)
    sunrise += beats[0].app.now() - clock.now
    assert utc("2031-01-07 08:00") < sunrise < utc("2031-01-07 08:10")
    clock.set(sunrise - timedelta(seconds=1))
    assert [name for _ in range(20) for name in step(*beats, seconds=0.1)] == ["a"]
    assert step(*beats, hours=23) == []
    assert step(*beats, hours=2) == ["a"]


def test_custom_and_relative_schedules_read_the_databases_clock(start, step, clock):
    def entries():
        return {"custom": tasks.OncePerHour(), "relative": schedule(3600, relative=True)}

    clock.advance(minutes=20)
    beats = [start(entries()) for _ in range(2)]
    assert step(*beats, minutes=39) == []
    assert sorted(step(*beats, minutes=2)) == ["custom", "relative"]
    assert step(*beats, start(entries()), minutes=58) == []
    assert sorted(step(*beats, minutes=2)) == ["custom", "relative"]


def test_beats_share_the_wait_of_a_schedule_that_is_always_due(start, step):
    beats = [start({"a": tasks.Always()})]
    assert step(*beats, minutes=10) == ["a"]
    assert step(*beats, minutes=1) == []
    beats.append(start({"a": tasks.Always()}))
    assert [step(*beats, minutes=3) for _ in range(4)] == [[], [], ["a"], []]


@pytest.mark.parametrize("count", [1, 3])
def test_any_number_of_beats_keep_the_wait_that_a_custom_schedule_asks_for(start, step, count):
    beats = [start({"a": tasks.WhileThereIsWork()})]
    assert step(*beats, seconds=8) == ["a"]
    ticks = []
    for second in range(1, 33):
        if second in (3, 5) and count > 1:
            ticks += step(*beats, seconds=0.5)
            beats.append(start({"a": tasks.WhileThereIsWork()}))
            ticks += [second] * len(step(*beats, seconds=0.5))
        else:
            ticks += [second] * len(step(*beats, seconds=1))
    assert ticks == [8, 16, 24, 32]


def test_a_deploy_that_shortens_the_wait_of_a_custom_schedule_takes_effect(start, step):
    assert step(start({"a": tasks.Always()}), minutes=10) == ["a"]
    assert step(start({"a": tasks.WhileThereIsWork()}), seconds=8) == ["a"]


def test_expires_and_countdown_count_from_the_databases_time(site, start, step, clock):
    beat = start({"a": {"task": "note", "schedule": 60, "options": {"expires": 300, "countdown": 100}}})
    step(beat, hours=1)
    (headers,) = sent(site)
    for header, seconds in (("expires", 300), ("eta", 100)):
        assert (datetime.fromisoformat(headers[header]) - clock.now).total_seconds() // 50 == seconds // 50
    assert beat.app.now().year != clock.now.year


def test_old_and_new_arguments_side_by_side_fire_each_tick_once(start, step):
    old, new = (start({"a": {"task": "note", "schedule": crontab(0), "args": [n]}}) for n in ("old", "new"))
    assert step(old, new, hours=1) == ["old"]
    assert step(new, old, hours=1) == ["new"]
    assert step(old, new, hours=1) == ["old"]


def test_old_and_new_times_side_by_side_fire_each_time_once(start, step):
    old, new = start({"a": crontab("0,20")}), start({"a": crontab("0,40")})
    assert [len(step(old, new, minutes=10)) for _ in range(12)] == [0, 1] * 6
    assert [len(step(new, minutes=20)) for _ in range(3)] == [0, 1, 1]


def test_a_changed_interval_counts_from_the_last_tick(start, step):
    old = start({"a": 100})
    assert step(old, seconds=110) == ["a"]
    new = start({"a": 30})
    assert [len(step(new, old, seconds=10)) for _ in range(11)] == [0, 1, 0, 0, 1, 0, 0, 1, 0, 0, 1]


def test_a_new_time_is_made_up_for_only_if_it_passed_while_no_beat_ran(site, start, step, clock):
    old = start({"passed": crontab(0, 13), "missed": crontab(0, 13)})
    assert len(step(old, hours=3)) == 2
    clock.advance(hours=2)
    new = start({"passed": crontab(0, 14), "missed": crontab(0, 16)})
    assert [headers["argsrepr"] for headers in sent(site)[2:]] == ["['missed']"]
    assert step(new, hours=21) == ["passed"]


def test_two_apps_keep_their_entries_apart_and_unused_rows_are_pruned(site, start, step):
    shop, blog = start({"a": 60, "removed": 60}, test_app_name="shop"), start({"a": 60}, test_app_name="blog")
    assert sorted(step(shop, blog, minutes=1)) == ["a", "a", "removed"]
    new_shop = start({"a": 60}, test_app_name="shop")
    assert sorted(step(new_shop, shop, hours=20)) == ["a", "removed"]
    assert step(new_shop, hours=23) == ["a"]
    assert names(site) == {("shop", "a"), ("shop", "removed"), ("blog", "a")}
    step(new_shop, hours=2)
    assert names(site) == {("shop", "a"), ("blog", "a")}
    step(new_shop, days=90)
    assert names(site) == {("shop", "a")}


def test_two_apps_of_one_name_are_warned(start, step, caplog):
    first, second = (start({"a": {"task": task, "schedule": 60}}) for task in ("note", "other"))
    step(first, second, minutes=1)
    step(second, first, minutes=1)
    assert "has sent other, and before that note" in caplog.text
    assert "Give each app its own name" in caplog.text


def test_an_entry_that_fails_stays_due_and_stops_no_other(start, step, caplog):
    values = iter([None, None, "mended"])
    entries = {
        "lazy": {"task": "note", "schedule": 600, "args": [BeatLazyFunc(lambda: next(values).lower())]},
        "invalid": {"task": "log_in", "schedule": 600, "args": [1, "hunter2"]},
        "unstorable": {"task": "note", "schedule": 600, "options": {"queue": "a\0b"}},
        "no interval": 0,
        "fine": 600,
    }
    beat = start(entries)
    assert step(beat, seconds=600) == ["fine"]
    for name in entries.keys() - {"fine"}:
        assert f"The schedule {name!r}" in caplog.text
    assert "Its interval must be above 0" in caplog.text
    assert "hunter2" not in caplog.text
    assert step(beat, seconds=1) == []
    assert step(beat, seconds=1) == []
    assert step(beat, seconds=1) == ["mended"]
    entries = {"invalid": {"task": "log_in", "schedule": 600, "args": ["ann", "hunter2"]}}
    beat.app.conf.beat_schedule = entries
    assert [call[:3] for call in step(Scheduler(beat.app), seconds=1)] == ["ann"]


def test_an_entry_sends_the_version_that_its_options_name(site, start, step):
    entries = {
        "last": {"task": "charge", "schedule": 60, "args": [3]},
        "old": {"task": "charge", "schedule": 60, "args": [4], "options": {"contract_version": 1}},
    }
    assert step(start(entries, releases.MODULE, test_release=2), minutes=1) == ["3", "4"]
    assert [headers["contract_version"] for headers in sent(site)] == [2, 1]


def test_a_unique_task_skips_ticks_while_it_waits_and_a_failed_tick_holds_no_key(site, step):
    app = site.app(beat_schedule={"a": {"task": "sync", "schedule": 60, "args": ["shop"]}})

    @app.task(name="sync", base=ContractTask, unique=Unique())
    def sync(name): ...

    beat = Scheduler(app)
    step(beat)
    site.query("ALTER TABLE workhorse.beat_entry ADD CONSTRAINT refuse_ticks CHECK (task IS NULL)")
    assert step(beat, minutes=1) == []
    site.query("ALTER TABLE workhorse.beat_entry DROP CONSTRAINT refuse_ticks")
    assert step(beat, seconds=1) == ["shop"]
    assert step(beat, seconds=59) == []
    assert site.query("SELECT last_tick FROM workhorse.beat_entry") == [(utc("2031-01-06 12:02"),)]


def test_no_secret_and_no_digest_of_one_is_stored_or_logged(site, step, caplog):
    caplog.set_level(logging.DEBUG)

    def rows_with(secret):
        app = site.app(tasks.MODULE, beat_schedule={})
        app.add_periodic_task(60, app.tasks["log_in"].s("ann", secret), name="named")
        app.add_periodic_task(60, app.tasks["log_in"].s("ann", secret))
        app.add_periodic_task(60, app.tasks["log_in"].s("ann", secret + "!"))
        app.add_periodic_task(60, signature("another.apps.task", [secret * 200], app=app))
        app.add_periodic_task(60, signature("another.apps.task", [secret, {1}], app=app))
        beat = Scheduler(app)
        step(beat)
        assert len(step(beat, minutes=1)) == 4
        return sorted(site.query("SELECT app, name, task, times FROM workhorse.beat_entry"), key=str)

    rows = rows_with("hunter2")
    assert len(rows) == 5
    # No column depends on the secret, so none can be a digest of it.
    assert rows_with("letmein") == rows
    assert "another.apps.task(...) #2" in caplog.text
    assert "hunter2" not in caplog.text + json.dumps(rows)


def test_an_unnamed_entry_is_one_entry_though_its_repr_has_an_address(site, step):
    beats = []
    for _ in range(2):
        app = site.app(tasks.MODULE, beat_schedule={})
        app.add_periodic_task(60, app.tasks["note"].s(BeatLazyFunc(str, "lazy")))
        app.add_periodic_task(60, app.tasks["note"].s("plain"))
        beats.append(Scheduler(app))
    assert set(beats[0].schedule) != set(beats[1].schedule)
    step(*beats)
    assert step(*beats, minutes=1) == ["lazy", "plain"]


def test_unnamed_entries_are_numbered_in_the_order_of_the_code(site, step):
    app = site.app(beat_schedule={})
    for number in range(8):
        app.add_periodic_task(60, signature("elsewhere", [number], app=app))
    beat = Scheduler(app)
    step(beat)
    site.query(
        "UPDATE workhorse.beat_entry SET last_tick = last_tick - interval '1 min' WHERE name ~ '#[148]'"
    )
    assert step(Scheduler(app)) == ["0", "3", "7"]


def test_any_text_can_name_an_entry(start, step):
    long = "".join(hashlib.sha256(bytes([n])).hexdigest() for n in range(200))
    odd = ["a\0", "\ud800", "größe", "'; --", '{"a", b}', "NULL", "", long + "1", long + "2"]
    beat = start({name: {"task": "note", "schedule": 60} for name in odd})
    assert len(step(beat, minutes=1)) == len(odd)


@pytest.mark.parametrize("needs_it", [True, False])
def test_celerys_clean_up_is_sent_once_for_a_backend_that_needs_it(site, start, step, needs_it):
    settings = {"result_backend": f"file://{site.folder}"} if needs_it else {}
    beats = [start({"a": timedelta(hours=16)}, **settings) for _ in range(2)]
    step(*beats, hours=16)
    assert [headers["task"] for headers in sent(site)] == ["note", "celery.backend_cleanup"][: 1 + needs_it]


def test_a_clock_that_goes_back_repeats_no_tick(start, step, caplog):
    beat = start({"a": crontab(0), "b": 3600})
    assert len(step(beat, hours=1)) == 2
    assert step(beat, minutes=-30) == []
    restarted = start({"a": crontab(0), "b": 3600})
    assert "is ahead of the database's clock" in caplog.text
    assert step(beat, restarted, minutes=30) == []
    assert len(step(beat, restarted, hours=1)) == 2


def test_deleting_a_row_undoes_a_clock_that_was_far_ahead(site, start, step):
    beat = start({"a": 3600})
    assert step(beat, days=365) == ["a"]
    site.query("DELETE FROM workhorse.beat_entry")
    assert step(beat, days=-365) == []
    assert step(beat, hours=1) == ["a"]


def test_imported_last_runs_decide_what_is_due(site, step, clock):
    entries = {"ran": crontab(0), "missed": crontab(0), "daily": 86400}
    app = site.app(tasks.MODULE, beat_schedule=tasks.schedule_of(entries))
    ago = {"ran": 0, "missed": 1, "daily": 23.5, "gone": 1}
    last_runs = {name: clock.now - timedelta(hours=hours) for name, hours in ago.items()}
    with pytest.raises(ConfigurationError, match="'daily' must be a datetime with a time zone"):
        import_last_runs(app, {**last_runs, "daily": datetime(2031, 1, 1)})
    assert names(site) == set()
    assert sorted(import_last_runs(app, last_runs)) == ["daily", "missed", "ran"]
    assert step(Scheduler(app), minutes=1) == ["missed"]
    import_last_runs(app, last_runs)
    assert step(Scheduler(app), minutes=28) == []
    assert step(Scheduler(app), minutes=1) == ["daily"]


def test_another_broker_is_refused(site):
    with pytest.raises(ConfigurationError, match=r"needs a workhorse:// broker.* the broker is memory"):
        Scheduler(site.app(broker_url="memory://"), lazy=True)
