"""This package and the other PostgreSQL queues for Python, in turns on one server."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from importlib.metadata import version
from pathlib import Path

import psycopg

from benchmarks.queues import on_workhorse
from benchmarks.queues.entrants import DEFAULTS, LATE_ACK, NOTES, OTHERS
from benchmarks.queues.workload import EMPTY, LONE, RUN, RUNS_FILE, SLOW
from benchmarks.report import Samples, print_ratios, print_table
from benchmarks.rig import rate
from tests.support import libpq_url
from tests.support.site import ROOT, Process, Site

_CONCURRENCIES = (2, 8)

_ENQUEUE, _START = "enqueues/s", "enqueue to start, ms"
_DRAINS = {
    (first, concurrency): f"{kind}/s, {concurrency} at once"
    for first, kind in ((EMPTY, "empty tasks"), (SLOW, "10 ms tasks"))
    for concurrency in _CONCURRENCIES
}

# The first of them connects, and does not count.
_LONE_CALLS = 16


class _Deployment(Site):
    """One entrant's processes on one database."""

    def __init__(self, entrant, url, folder, python):
        super().__init__(url, Path(tempfile.mkdtemp(dir=folder)), **entrant.settings)
        self._entrant, self._python = entrant, python
        self._runs = self.folder / "runs"
        self._runs.touch()
        self.environment[RUNS_FILE] = str(self._runs)

    def start_action(self, *action):
        if self._entrant in OTHERS:
            # No inherited variable may change their settings, or point them at a service.
            python, environment = self._python, {"PATH": os.environ["PATH"], **self.environment}
        else:
            python = sys.executable
            environment = self._environment(on_workhorse.__name__, {}, self.folder / "ready")
        arguments = [self._entrant.module, libpq_url(self.url), *map(str, action)]
        log = self.folder / f"{action[0]}.log"
        self.processes.append(Process([python, "-m", "benchmarks.queues", *arguments], environment, log))
        return self.processes[-1]

    def run_action(self, *action):
        process = self.start_action(*action)
        if process.popen.wait(120):
            raise SystemExit(f"{self._entrant.name} failed:\n{process.log[-3000:]}")
        return process.log

    def measure(self, *action):
        return json.loads(self.run_action(*action).splitlines()[-1])

    def start_worker(self, concurrency):
        if self._entrant in OTHERS:
            return self.start_action("work", concurrency, *self._entrant.arguments)
        quiet = ("--without-gossip", "--without-heartbeat", "--loglevel=WARNING")
        return self.worker(on_workhorse.__name__, *quiet, f"--concurrency={concurrency}")

    def finished_runs(self, worker, count):
        """Each run's order_id, start and end, once the database too shows that all have succeeded."""
        deadline = time.monotonic() + 120
        unfinished = f"SELECT 1 FROM {self._entrant.unfinished} LIMIT 1"
        while (ran := self._runs.stat().st_size // RUN.size) < count or self.query(unfinished):
            if time.monotonic() > deadline or not worker.alive:
                raise SystemExit(
                    f"{self._entrant.name} did not finish; {ran} of {count} tasks ran:\n{worker.log[-3000:]}"
                )
            time.sleep(0.1)
        return sorted(RUN.iter_unpack(self._runs.read_bytes()))

    def check_durable(self):
        (settings,) = self.query("SELECT current_setting('fsync'), current_setting('synchronous_commit')")
        unlogged = self.query("SELECT relname FROM pg_class WHERE relpersistence = 'u' AND relkind = 'r'")
        if settings != ("on", "on") or unlogged:
            raise SystemExit(f"{self._entrant.name} is not durable: {settings}, unlogged tables {unlogged}")

    def close(self):
        for process in self.processes:
            process.kill()


def _check_runs(entrant, runs, counts, concurrency):
    expected = [first + number for first, count in counts.items() for number in range(count)]
    if [order_id for order_id, _, _ in runs] != expected:
        raise SystemExit(f"{entrant.name} did not run each task once.")
    changes = sorted(change for _, start, end in runs for change in ((start, 1), (end, -1)))
    most = max(itertools.accumulate(step for _, step in changes))
    if most > concurrency:
        raise SystemExit(f"{entrant.name} ran {most} tasks at once, with a limit of {concurrency}.")


def _counts(entrant, tasks):
    # Enough slow tasks to fill the widest worker five times.
    return {
        EMPTY: max(2, round(tasks * entrant.share)),
        SLOW: max(5 * max(_CONCURRENCIES), round(tasks / 10 * max(entrant.share, 1 / 2))),
    }


class _Race:
    def __init__(self, postgres, folder, python):
        self._postgres, self._folder, self._python = postgres, folder, python
        self.samples = Samples()

    def _deployment(self, entrant, url):
        return contextlib.closing(_Deployment(entrant, url, self._folder, self._python))

    @contextlib.contextmanager
    def _copy(self, entrant, template, name):
        """Dropped afterwards, so that nobody pays for vacuuming after another."""
        with psycopg.connect(libpq_url(self._postgres.url()), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        with self._deployment(entrant, self._postgres.url(name)) as deployment:
            yield deployment
        self._postgres.drop_database(name)

    def install(self, entrant):
        url = self._postgres.create_database(entrant.module)
        # This package installs its tables at the first call.
        if entrant in OTHERS:
            with self._deployment(entrant, url) as deployment:
                deployment.run_action("install")

    def turn(self, entrant, counts):
        with self._copy(entrant, entrant.module, "backlog") as filled:
            self.samples.add(_ENQUEUE, entrant.name, filled.measure("backlog", *counts.values()))
            for concurrency in _CONCURRENCIES:
                with self._copy(entrant, "backlog", "draining") as deployment:
                    self._drain(entrant, deployment, counts, concurrency)

    def _drain(self, entrant, deployment, counts, concurrency):
        worker = deployment.start_worker(concurrency)
        runs = deployment.finished_runs(worker, sum(counts.values()))
        _check_runs(entrant, runs, counts, concurrency)
        deployment.check_durable()
        for first, count in counts.items():
            starts = sorted(start for order_id, start, _ in runs if first <= order_id < first + count)
            self.samples.add(_DRAINS[first, concurrency], entrant.name, rate(starts))
        if concurrency == _CONCURRENCIES[0]:
            calls = deployment.measure("lone_calls", _LONE_CALLS)
            runs = deployment.finished_runs(worker, len(runs) + _LONE_CALLS)
            _check_runs(entrant, runs, {**counts, LONE: _LONE_CALLS}, concurrency)
            waits = [start - call for call, (_, start, _) in zip(calls, runs[-_LONE_CALLS:], strict=True)]
            self.samples.add(_START, entrant.name, 1000 * statistics.median(waits[1:]))
        if "ERROR" in worker.log or "Traceback" in worker.log:
            raise SystemExit(f"The worker of {entrant.name} failed:\n{worker.log[-3000:]}")


def _install_others(environment):
    """Returns the Python of their environment, and the version of each package."""
    python = environment.absolute() / "bin" / "python"
    if not python.exists():
        venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--quiet", "--group", "postgres-queues"], cwd=ROOT, check=True)
    listing = json.loads(subprocess.check_output([*pip, "list", "--format=json"]))
    return python, {package["name"].lower().replace("_", "-"): package["version"] for package in listing}


def compare(postgres, folder, options):
    python, versions = _install_others(options.queues_env)
    versions[DEFAULTS.package] = version(DEFAULTS.package)
    entrants = [DEFAULTS, LATE_ACK, *OTHERS]
    race = _Race(postgres, folder, python)
    for entrant in {entrant.module: entrant for entrant in entrants}.values():
        race.install(entrant)
    for number in range(options.rounds):
        # Back and forth, so that no queue always follows the same one.
        for entrant in entrants[:: -1 if number % 2 else 1]:
            race.turn(entrant, _counts(entrant, options.queue_tasks))
    race.samples.print_medians()
    print_ratios(
        (
            f"{measure}: late ack, to {other.name}",
            race.samples.ratio(measure, LATE_ACK.name, other.name),
            None,
        )
        for measure in (_ENQUEUE, *_DRAINS.values(), _START)
        for other in OTHERS
    )
    rows = []
    for entrant in entrants:
        counts = " and ".join(f"{count:,}" for count in _counts(entrant, options.queue_tasks).values())
        rows.append([entrant.name, versions[entrant.package], *entrant.notes, counts])
    print_table(["", "Version", *NOTES, "Empty and 10 ms tasks"], rows)
