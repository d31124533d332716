"""What each mechanism that is there only for speed gains: the same work with it, and with it alone off."""

import contextlib
import time

import psycopg

from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig
from benchmarks.scale import fill
from benchmarks.servers import Postgres
from benchmarks.tasks import ARGUMENTS, MODULE
from tests.support import libpq_url, wait_until

_TASKS = 3000
_GONE = 200_000
_IDLE_WORKERS, _WAKINGS = 64, 40


def _drain(rig, **settings):
    fill(rig, _TASKS)
    with rig.working(**settings):
        return rig.drain_rate(_TASKS)


def _drain_under_an_old_snapshot(rig):
    rig.measure("delay_rate", 2)
    with psycopg.connect(libpq_url(rig.url)) as blocker:
        blocker.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        blocker.execute("SELECT 1")
        rig.query(
            "INSERT INTO workhorse.message (queue, envelope, body) "
            f"SELECT 'celery', '', '' FROM generate_series(1, {_GONE})"
        )
        rig.query("DELETE FROM workhorse.message")
        fill(rig, _TASKS // 3)
        with rig.working():
            return rig.drain_rate(_TASKS // 3)


def _crowd(rig):
    with rig.working():
        return rig.measure("crowd_rate", 32, 3)


_RATES = {
    "index cursor": ("drain under an old snapshot", _drain_under_an_old_snapshot),
    "linger": ("drain with late ack", _drain),
    "shared endings": ("drain with late ack", _drain),
    "coalesced notifications": ("`delay()` of 32 producers", _crowd),
    "direct libpq": ("drain with Celery's defaults", lambda rig: _drain(rig, task_acks_late=False)),
}


def gains(postgres, folder, options):
    samples, url = Samples(), postgres.create_database("mechanisms")
    for number in range(options.rounds):
        for name, (_, measure) in _RATES.items():
            for side in ("with", "without")[:: -1 if number % 2 else 1]:
                without = name if side == "without" else None
                with contextlib.closing(Rig(folder, url, bench_without=without)) as rig:
                    samples.add(name, side, measure(rig))
                    rig.query("TRUNCATE workhorse.message, workhorse.consumer")
    samples.print_medians()
    print_ratios(
        (f"{what}: with {name}, to without", samples.ratio(name, "with", "without"), (">=", 1.1))
        for name, (what, _) in _RATES.items()
    )


def waking(_postgres, folder, _options):
    """Only a few of many idle workers answer a notification at once."""
    seconds = {}
    for without in (None, "few answer at once"):
        with contextlib.ExitStack() as stack:
            postgres = stack.enter_context(Postgres(max_connections=5 * _IDLE_WORKERS + 20))
            options = {"bench_without": without, "broker_transport_options": {"lease_seconds": 6}}
            rig = Rig(folder, postgres.create_database("idle"), **options)
            task = stack.enter_context(contextlib.closing(rig)).app(MODULE).tasks["work"]
            task.app.backend.database.check()
            rig.fork_workers(_IDLE_WORKERS)
            wait_until(lambda rig=rig: rig.count("retention") == _IDLE_WORKERS, 600, what="the workers")
            # The first turn lasts until each has counted the others, and each session has its plans.
            for _turn in range(2):
                before = postgres.cpu_seconds()
                for _ in range(_WAKINGS):
                    task.delay(**ARGUMENTS)
                    time.sleep(0.1)
                seconds[without] = postgres.cpu_seconds() - before
    gain = seconds["few answer at once"] / seconds[None]
    what = f"server's CPU for {_IDLE_WORKERS} workers at 10 tasks a second: if all answered at once, to a few"
    print_ratios([(what, [gain], (">=", 1.1))])
