"""What an idle beat costs among many stored schedules, and how soon it sends those that are due."""

import contextlib
import time

import psutil

from benchmarks.report import number, print_ratios, print_table
from benchmarks.rig import Rig
from benchmarks.tasks import ARGUMENTS, MODULE
from celery_workhorse.beat import set_schedule
from tests.support import wait_until
from tests.support.operating import copy_schedules

IDLE_SECONDS = 30

# A server's process reports its counts at most this long after its last statement.
_REPORT_SECONDS = 11

_ZONES = ("UTC", "Asia/Tokyo", "Europe/Berlin", "America/New_York", "Asia/Kolkata")

_ROWS_READ = """
SELECT sum(seq_tup_read) + sum((SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i WHERE i.relid = t.relid))
FROM pg_stat_user_tables t WHERE relname IN ('beat_entry', 'schedule')
"""

# They have missed this year's tick, so that all are due from the moment of this statement's commit.
_FALL_DUE = """
UPDATE workhorse.beat_entry SET last_tick = now() - interval '2 years', next_tick = now()
WHERE name LIKE 'due %'
"""


def many(postgres, folder, options):
    total, due = options.schedules, options.schedules // 10
    url = postgres.create_database("schedules")
    with contextlib.closing(Rig(folder, url, beat_scheduler="celery_workhorse.beat:Scheduler")) as rig:
        task = rig.app(MODULE).tasks["work"]
        beat = rig.beat(MODULE)
        set_schedule("later", task.s(**ARGUMENTS), "0 9 29 2 *")
        idle = [["1", *_idle(rig, beat)]]

        began = time.monotonic()
        for n in range(due):
            times = f"{n % 60} {n // 60 % 24} 1 1 *"
            set_schedule(f"due {n}", task.s(**ARGUMENTS), times, timezone=_ZONES[n % len(_ZONES)])
        print(f"set_schedule: {number(due / (time.monotonic() - began))} a second\n")
        set_schedule("much later", task.s(**ARGUMENTS), "0 9 29 2 *")
        copy_schedules(rig, total - due - 2)
        rig.query("VACUUM ANALYZE")
        idle.append([f"{total:,}", *_idle(rig, beat)])

        bursts = [(f"seconds for one beat to send {due:,}", _bursts(rig, due, options.rounds), ("<=", 30))]
        idle.append([f"{total:,}, after sending", "", _megabytes(beat)])
        for _ in range(2):
            rig.beat(MODULE)
        bursts.append(("the same for three beats", _bursts(rig, due, options.rounds), ("<=", 30)))
        if errors := [one.log[-3000:] for one in rig.processes if "ERROR" in one.log]:
            raise SystemExit(f"A beat failed:\n{errors[0]}")
    print_table(["Schedules", "Rows that an idle beat reads a second", "Its memory, MB"], idle)
    print_ratios(bursts)


def _idle(rig, beat):
    time.sleep(_REPORT_SECONDS)
    ((before,),) = rig.query(_ROWS_READ)
    time.sleep(IDLE_SECONDS)
    ((after,),) = rig.query(_ROWS_READ)
    return number(float(after - before) / IDLE_SECONDS), _megabytes(beat)


def _megabytes(beat):
    return number(psutil.Process(beat.pid).memory_info().rss / 1e6)


def _bursts(rig, due, rounds):
    seconds = []
    for _ in range(rounds):
        rig.query("TRUNCATE workhorse.message")
        rig.query(_FALL_DUE)
        ((began,),) = rig.query("SELECT clock_timestamp()")
        wait_until(lambda: time.sleep(0.5) or rig.count("message") >= due, 600)
        ((sent, last),) = rig.query("SELECT count(*), max(enqueued_at) FROM workhorse.message")
        if sent != due:
            raise SystemExit(f"{due:,} schedules were due, and {sent:,} ticks were sent.")
        seconds.append((last - began).total_seconds())
    return seconds
