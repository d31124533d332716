"""Where the time of a publish and of a drained task goes."""

import contextlib

import psutil

from benchmarks.report import Samples
from benchmarks.rig import Rig
from benchmarks.scale import fill

_TASKS = 6000

_DELAYS = {
    "nowhere": "Celery alone",
    "bare": "with one `INSERT` into a table with no index",
    "queue": "in full",
}


def _cpu_seconds(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def _drain(samples, name, rig, task, **settings):
    fill(rig, _TASKS, task=task)
    with rig.working(**settings) as worker:
        main = psutil.Process(worker.pid)
        pids = rig.query(
            "SELECT pid FROM pg_stat_activity "
            "WHERE datname = current_database() AND application_name = 'celery-workhorse'"
        )
        groups = {
            "main process": [main],
            "children": main.children(),
            "PostgreSQL": [psutil.Process(pid) for (pid,) in pids],
        }
        before, started = {part: _cpu_seconds(group) for part, group in groups.items()}, rig.started
        count = len(rig.starts(_TASKS)) - started
        for part, group in groups.items():
            samples.add(f"{part}, microseconds", name, 1e6 * (_cpu_seconds(group) - before[part]) / count)


def profile(postgres, folder, options):
    delays, drains = Samples(), Samples()
    with (
        contextlib.closing(Rig(folder, postgres.create_database("delay"))) as producer,
        contextlib.closing(Rig(folder, postgres.create_database("drain"), bench_release=1)) as rig,
    ):
        for _ in range(options.rounds):
            for kind, name in _DELAYS.items():
                delays.add("microseconds of one `delay()`", name, producer.measure("delay_us", kind, 2000))
            _drain(drains, "CPU of a plain task", rig, "work")
            _drain(drains, "CPU of one with a contract", rig, "checked")
            _drain(drains, "CPU of one with Celery's defaults", rig, "stored", task_acks_late=False)
    delays.print_medians()
    drains.print_medians()
