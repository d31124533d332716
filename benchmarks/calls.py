"""The Python functions in which a producer, a worker's main process and its children spend their time."""

import collections
import contextlib
import cProfile
import os
import pstats
import re
import signal
import time

import psutil

from benchmarks.report import print_table
from tests.support import wait_until

_TASKS = 4000
_SHOWN = int(os.environ.get("CALLS_SHOWN", "12"))

_CASES = {
    "late ack": ("work", {}),
    "a contract": ("checked", {}),
    "Celery's defaults": ("stored", {"task_acks_late": False}),
}


def new_profile():
    """By the thread's CPU time, so that a wait costs nothing."""
    return cProfile.Profile(time.thread_time_ns, 1e-9)


def profile_on_signal(folder):
    """In a worker: one SIGPROF starts the profile of a process, and the next saves it."""
    running = []

    def toggle(*_):
        if running:
            path = f"{folder}/{os.getpid()}.profile"
            running.pop().dump_stats(f"{path}.new")
            os.rename(f"{path}.new", path)
        else:
            running.append(new_profile())
            running[0].enable()

    signal.signal(signal.SIGPROF, toggle)


def _print(title, paths, tasks):
    """The profiler slows each call, so only the shares mean anything."""
    stats = pstats.Stats(*map(str, paths))
    rows, owners = [], collections.Counter()
    for (path, _, name), (_, calls, own, _, callers) in stats.stats.items():
        # A built-in function counts towards its callers' packages.
        shares = {key[0]: value[2] for key, value in callers.items()} if path == "~" else {path: own}
        for caller, seconds in shares.items():
            owners[_package(caller)] += seconds
        short = re.sub(r".*/(site-packages|python3\.\d+|(?=celery_workhorse))/?", "", path)
        rows.append((own, f"`{name}`" if path == "~" else f"`{short}:{name}`", calls))
    by_owner = ", ".join(f"{name} {own / stats.total_tt:.0%}" for name, own in owners.most_common())
    print(f"{title}: {stats.total_calls / tasks:.0f} calls a task. Its time: {by_owner}.\n")
    print_table(
        ["Function", "Calls a task", "Own time"],
        [
            (name, f"{calls / tasks:.2f}", f"{own / stats.total_tt:.1%}")
            for own, name, calls in sorted(rows, reverse=True)[:_SHOWN]
        ],
    )


def _package(path):
    if "/celery_workhorse/" in path:
        return "this package"
    return "Celery" if re.search(r"/(celery|kombu|billiard|vine)/", path) else "Python and others"


def functions(postgres, folder, options):
    # A worker imports this module too, and must not load the package through it.
    from benchmarks.rig import Rig
    from benchmarks.scale import fill

    for number, (case, (task, settings)) in enumerate(_CASES.items()):
        url = postgres.create_database(f"calls{number}")
        with contextlib.closing(Rig(folder, url, bench_release=1, bench_profile=True)) as rig:
            rig.measure("profile_delay", task, _TASKS, str(rig.folder / "delay.profile"))
            _print(f"`delay()` with {case}", [rig.folder / "delay.profile"], _TASKS)
            fill(rig, _TASKS, task=task)
            with rig.working(**settings) as worker:
                processes = [psutil.Process(worker.pid), *psutil.Process(worker.pid).children()]
                counts = []
                for goal in (300, 300 + _TASKS):
                    counts.append(len(rig.starts(goal)))
                    for process in processes:
                        process.send_signal(signal.SIGPROF)
                paths = [rig.folder / f"{process.pid}.profile" for process in processes]
                wait_until(lambda paths=paths: all(path.exists() for path in paths))
            _print(f"The main process with {case}", paths[:1], counts[1] - counts[0])
            _print(f"The children with {case}", paths[1:], counts[1] - counts[0])
