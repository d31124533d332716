"""What a tick sends, as a worker and a monitor see it."""

import logging
import string
from collections import Counter

from celery import chord, group, signature
from celery.beat import BeatLazyFunc

from celery_workhorse.beat import Scheduler, set_schedule
from tests.support import wait_until
from tests.system.beat import tasks
from tests.system.beat.clock import sent
from tests.system.contracts.journal import noted


def test_every_canvas_runs_whole_at_each_tick(site, step):
    site.worker(tasks.MODULE, "--pool=solo")
    app = site.app(tasks.MODULE, beat_schedule={})
    note = app.tasks["note"]
    for canvas in (
        note.si("a") | note.si("b"),
        group(note.si(letter) for letter in "cd"),
        chord([note.si("e"), note.si("f")], note.si("g")),
        note.si("h") | group(note.si("i"), note.si("j") | note.si("k")) | note.si("l"),
        note.map(["m"]),
        note.starmap([("n",)]),
        note.chunks([("o",), ("p",)], 1),
        note.si(BeatLazyFunc(str, "q")) | note.si(value=BeatLazyFunc(str, "r")),
    ):
        app.add_periodic_task(60, canvas)
    app.add_periodic_task(60, note.s("s") | note.si("t"), name="with options", expires=10**9)
    app.add_periodic_task(60, chord([note.s()], note.si("v")), kwargs={"value": "u"}, name="with keywords")
    app.add_periodic_task(60, chord([note.s()], note.si("x")), args=["w"], name="with arguments")
    by_hand = {"task": "celery.chain", "args": ["y"], "kwargs": {"tasks": [note.s(), note.si("z")]}}
    app.conf.beat_schedule["by hand"] = {**by_hand, "schedule": 60}
    beat = Scheduler(app)
    step(beat)
    for ticks in (1, 2):
        step(beat, minutes=1)
        wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
        assert site.count("dead_letter") == 0
        assert Counter(noted(site, "note")) == Counter(string.ascii_lowercase * ticks)
    assert site.query("SELECT count(DISTINCT task_id) = count(*) FROM workhorse.attempts_view") == [(True,)]


def test_a_canvas_is_sent_with_its_options_whole_or_not_at_all(site, step):
    app = site.app(tasks.MODULE, beat_schedule={})
    note = app.tasks["note"]
    app.add_periodic_task(60, chord([note.s(), note.s()], note.s()), name="a", queue="reports")
    beat = Scheduler(app)
    step(beat)
    site.query("ALTER TABLE workhorse.beat_entry ADD CONSTRAINT refuse_ticks CHECK (task IS NULL)")
    assert (step(beat, minutes=1), site.count("chord")) == ([], 0)
    site.query("ALTER TABLE workhorse.beat_entry DROP CONSTRAINT refuse_ticks")
    step(beat, seconds=1)
    assert (site.count("message WHERE queue = 'reports'"), site.count("chord")) == (2, 1)


def test_an_unnamed_canvas_is_one_entry_and_its_name_holds_no_secret(site, step, caplog):
    caplog.set_level(logging.DEBUG, "celery")
    beats = []
    for _ in range(2):
        app = site.app(tasks.MODULE, beat_schedule={})
        note, elsewhere = app.tasks["note"], signature("elsewhere", ["hunter2"], app=app)
        app.add_periodic_task(60, note.si(BeatLazyFunc(str, "lazy")) | note.si())
        app.add_periodic_task(60, note.si() | elsewhere)
        app.add_periodic_task(60, chord([note.si()], elsewhere))
        app.add_periodic_task(60, group(elsewhere, note.si()))
        beats.append(Scheduler(app))
    step(*beats)
    step(*beats, minutes=1)
    assert len(sent(site)) == 5
    assert "Sending due task celery.chain(...) #2" in caplog.text
    assert "hunter2" not in caplog.text + str(site.query("SELECT name FROM workhorse.beat_entry"))


def test_sentry_monitors_each_tick_once(site, clock):
    settings = {
        "test_sentry": True,
        "beat_scheduler": tasks.SCHEDULER,
        "beat_schedule": tasks.schedule_of({"report": 60}),
        "beat_max_loop_interval": 0.05,
    }
    site.worker(tasks.MODULE, "--pool=solo", **settings)
    for _ in range(2):
        site.beat(tasks.MODULE, **settings)
    wait_until(lambda: site.count("beat_entry"))
    clock.run()
    clock.advance(minutes=1)
    wait_until(lambda: len(noted(site, "check-in")) >= 2, 10)
    began, ended = noted(site, "check-in")
    assert (began[:2], ended[:2], began[2]) == (["report", "in_progress"], ["report", "ok"], ended[2])
    set_schedule("stored", site.app().signature("note"), "2 21 * * mon,tue", timezone="Asia/Tokyo")
    clock.advance(minutes=1)
    times = {"schedule": {"type": "crontab", "value": "2 21 * * 1,2"}, "timezone": "Asia/Tokyo"}
    wait_until(lambda: times in noted(site, "monitor"), 10)
