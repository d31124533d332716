"""What a backlog for another worker costs, and how fast the gate reads."""

import contextlib
import json
import time

import psutil

from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig
from benchmarks.tasks import MODULE
from tests.support import wait_until
from tests.support.operating import copy_messages

_BACKLOG = 100_000
_TASKS = 2000
_IDLE_SECONDS = 5

# The gate runs in a process of its own, so that its peak memory is its own.
_GATE = """
import json, resource, time
from tests.support.app import app
from tests.support.operating import Console
start = time.perf_counter()
tried = Console(app).json("contracts", "check")["tried"]
seconds = time.perf_counter() - start
print(json.dumps([tried, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000]))
"""

_NEWER_PRODUCER = """
from tests.support.app import app
@app.task(name="length")
def length(value, unit="items"): ...
length.delay("abc", unit="bytes")
"""


def fill(rig, task, count, release):
    script = "from benchmarks.client import ARGUMENTS, app; app.tasks[%r].delay(**ARGUMENTS)"
    rig.python(MODULE, script % task, bench_release=release)
    copy_messages(rig, count - 1)


def _worker(rig, release):
    rig.forget_starts()
    return rig.worker(
        MODULE, "--without-gossip", "--without-heartbeat", "--loglevel=WARNING", bench_release=release
    )


def _cpu_seconds(worker):
    main = psutil.Process(worker.pid)
    return sum(sum(process.cpu_times()[:2]) for process in (main, *main.children()))


def blocked(postgres, folder, options):
    """Version 2 is queued. The worker of release 1 lacks it, and that of release 2 has it."""
    samples = Samples()
    with contextlib.ExitStack() as stack:
        rigs = {
            name: stack.enter_context(contextlib.closing(Rig(folder, postgres.create_database(name))))
            for name in ("blocked", "none")
        }
        fill(rigs["blocked"], "checked", _BACKLOG, 2)
        for name, rig in rigs.items():
            start_old_worker(rig, name, samples)
        compare_others(rigs, samples, options)
        for name, rig in rigs.items():
            _start_new_worker(rig, name, samples)
    samples.print_medians()
    print_ratios(
        [
            (
                "other tasks' drain beside a blocked backlog, to none",
                samples.ratio("others/s", "blocked", "none"),
                (">=", 0.9),
            ),
            (
                "drain of a blocked backlog, to a ready one",
                samples.ratio("backlog/s", "blocked", "none"),
                (">=", 0.9),
            ),
        ]
    )


def waiting(postgres, folder, options):
    """Calls of a task without a contract have an argument that the only worker's function lacks."""
    samples = Samples()
    with contextlib.ExitStack() as stack:
        rigs = {
            name: stack.enter_context(contextlib.closing(Rig(folder, postgres.create_database(name))))
            for name in ("waiting", "none")
        }
        rigs["waiting"].python(None, _NEWER_PRODUCER)
        copy_messages(rigs["waiting"], _BACKLOG - 1)
        for name, rig in rigs.items():
            start_old_worker(rig, name, samples)
            samples.add("calls that wait", name, rig.count("message WHERE blocked_on = 'needs parameter'"))
        compare_others(rigs, samples, options)
    samples.print_medians()
    ratio = samples.ratio("others/s", "waiting", "none")
    print_ratios([("other tasks' drain beside the waiting calls, to none", ratio, (">=", 0.9))])


def compare_others(rigs, samples, options):
    # The machine drifts, so the two take short turns, with their workers left running.
    for number in range(4 * options.rounds):
        for name in list(rigs)[:: -1 if number % 2 else 1]:
            samples.add("others/s", name, _drain_others(rigs[name]))


def start_old_worker(rig, name, samples):
    fill(rig, "work", _TASKS, 1)
    _worker(rig, 1)
    ready = time.monotonic()
    samples.add("s until another task starts", name, max(0, rig.starts(1)[0] - ready))
    rig.starts(_TASKS)
    wait_until(lambda: not rig.count("message WHERE consumer IS NOT NULL"))
    # As autovacuum would within a minute of the backlog being set aside.
    rig.query("VACUUM ANALYZE")


def _drain_others(rig):
    rig.query("UPDATE workhorse.queue SET paused = true WHERE name = 'celery'")
    rig.forget_starts()
    fill(rig, "work", _TASKS, 1)
    rig.query("UPDATE workhorse.queue SET paused = false WHERE name = 'celery'")
    return rig.drain_rate(_TASKS)


def _start_new_worker(rig, name, samples):
    old = next(process for process in rig.processes if process.alive)
    wait_until(lambda: not rig.count("message WHERE task = 'work'"))
    before = _cpu_seconds(old)
    time.sleep(_IDLE_SECONDS)
    samples.add("old worker's CPU, %", name, 100 * (_cpu_seconds(old) - before) / _IDLE_SECONDS)
    if name == "none":
        old.stop()
        fill(rig, "checked", _BACKLOG, 2)
        rig.query("VACUUM ANALYZE")
    new = _worker(rig, 2)
    ready = time.monotonic()
    samples.add("s until a new worker starts on them", name, max(0, rig.starts(1)[0] - ready))
    samples.add("backlog/s", name, rig.drain_rate(_BACKLOG // 10))
    new.kill()


def gate(postgres, folder, options):
    """Every message is decoded, validated twice, migrated and bound."""
    samples = Samples()
    with contextlib.closing(Rig(folder, postgres.create_database("gate"))) as rig:
        for name, count in (("a tenth", _BACKLOG // 10), ("all", _BACKLOG - _BACKLOG // 10)):
            fill(rig, "checked", count, 1)
            for _ in range(options.rounds):
                tried, seconds, megabytes = json.loads(rig.python(MODULE, _GATE, bench_release=2).stdout)
                samples.add("messages", name, tried)
                samples.add("tried/s", name, tried / seconds)
                samples.add("peak memory, MB", name, megabytes)
    samples.print_medians()
    print_ratios(
        [
            (
                "the gate's rate with ten times the messages",
                samples.ratio("tried/s", "all", "a tenth"),
                (">=", 0.9),
            ),
            ("its memory", samples.ratio("peak memory, MB", "all", "a tenth"), ("<=", 1.1)),
        ]
    )
