"""One deployment under test: its apps, its workers and its commands."""

import contextlib
import functools
import importlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
from celery import Celery

from tests.support import libpq_url, wait_until

ROOT = Path(__file__).parents[2]
DESCRIPTION = "TEST_APP_DESCRIPTION"
READY_FILE = "TEST_READY_FILE"

# As ``python -m celery``. Collecting garbage is a quarter of a start, so it waits until the app is loaded.
_RUN_CELERY = (
    "import gc, runpy; gc.disable(); runpy.run_module('celery', run_name='__main__', alter_sys=True)"
)


def build_app(module, settings):
    """A new app, on which the module's ``register(app)`` has defined its tasks."""
    app = Celery("site")
    app.conf.update(settings)
    # By default Celery adds a task to every later app of the process too.
    app.task = functools.partial(app.task, shared=False)
    if module:
        importlib.import_module(module).register(app)
    return app


class Process:
    """Runs in a process group of its own, so that a signal can reach its children too."""

    def __init__(self, command, environment, log_path, cwd=ROOT):
        self._log_path = log_path
        with log_path.open("wb") as log:
            self.popen = subprocess.Popen(
                command,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @property
    def alive(self):
        return self.popen.poll() is None

    def wait_for_log(self, text, count=1, seconds=30):
        """Returns the log. Search this for what must not be there: an empty log would pass too."""
        wait_until(lambda: self.log.count(text) >= count, seconds, what=f"{text!r} in the log")
        return self.log

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def stop(self, seconds=60):
        """A warm shutdown. Returns the exit code."""
        self.popen.terminate()
        return self.popen.wait(seconds)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.popen.wait()


class Site:
    """``settings`` are Celery's, and apply to every app and process; each call can override them."""

    celery_command = (sys.executable, "-c", _RUN_CELERY, "-A", "tests.support.app")

    def __init__(self, url, folder, **settings):
        self.url = url
        self.folder = folder
        self.settings = {"broker_url": url, "result_backend": url, "test_folder": str(folder), **settings}
        self.environment = {"C_FORCE_ROOT": "1", "PYTHONUNBUFFERED": "1"}
        self.cwd = ROOT
        self.name_prefix = ""
        self.processes = []
        self._apps = []
        self._numbers = itertools.count(1)

    def query(self, statement, *params):
        """Rows from the broker's database."""
        with psycopg.connect(libpq_url(self.url), autocommit=True) as connection:
            cursor = connection.execute(statement, params or None)
            return cursor.fetchall() if cursor.description is not None else []

    def internal(self, statement, *params):
        """As ``query``, for a statement that calls the package's own functions."""
        # Not at the top: the upgrade tests import this module in processes of earlier releases.
        from celery_workhorse.db.sql_files import qualify

        return self.query(qualify(statement, "workhorse").decode(), *params)

    def count(self, rows, *params):
        """As in ``count("message WHERE queue = %s", name)``."""
        return self.query(f"SELECT count(*) FROM workhorse.{rows}", *params)[0][0]

    def app(self, module=None, **settings):
        self._apps.append(build_app(module, {**self.settings, **settings}))
        return self._apps[-1]

    def worker(self, module, *arguments, wait=True, **settings):
        """Mingle costs a second at each start, so it is off unless ``--with-mingle`` is given."""
        name = f"{self.name_prefix}worker{next(self._numbers)}"
        defaults = [f"--hostname={name}@test", "--concurrency=2", "--loglevel=INFO"]
        if "--with-mingle" not in arguments:
            defaults.append("--without-mingle")
        given = [argument for argument in arguments if argument != "--with-mingle"]
        worker = self._start(name, module, ["worker", *defaults, *given], settings, wait)
        worker.hostname = f"{name}@test"
        return worker

    def beat(self, module, *arguments, wait=True, **settings):
        name = f"{self.name_prefix}beat{next(self._numbers)}"
        defaults = ["--loglevel=INFO", f"--schedule={self.folder / name}"]
        return self._start(name, module, ["beat", *defaults, *arguments], settings, wait)

    def start(self, module, *arguments, **settings):
        """Any other long-running ``celery`` command."""
        name = f"{self.name_prefix}command{next(self._numbers)}"
        return self._start(name, module, arguments, settings, wait=False)

    def celery(self, module, *arguments, **settings):
        """Run a ``celery`` command to its end."""
        return self._run([*self.celery_command, *map(str, arguments)], module, settings)

    def python(self, module, script, **settings):
        """Run a script to its end. It gets its app with ``from tests.support.app import app``."""
        done = self._run([sys.executable, "-c", script], module, settings)
        assert done.returncode == 0, done.stderr
        return done

    def _run(self, command, module, settings):
        return subprocess.run(
            command,
            cwd=self.cwd,
            env=self._environment(module, settings, self.folder / "command.ready"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def _environment(self, module, settings, ready):
        description = pickle.dumps((module, {**self.settings, **settings})).hex()
        return {**os.environ, **self.environment, DESCRIPTION: description, READY_FILE: str(ready)}

    def _start(self, name, module, arguments, settings, wait):
        ready = self.folder / f"{name}.ready"
        environment = self._environment(module, settings, ready)
        process = Process(
            [*self.celery_command, *arguments], environment, self.folder / f"{name}.log", self.cwd
        )
        self.processes.append(process)
        if wait:
            wait_until(lambda: ready.exists() or not process.alive, 60, what=f"{name} to start")
            assert ready.exists(), f"{name} ended at its start:\n{process.log}"
        return process

    def close(self):
        for process in self.processes:
            process.kill()
            # pytest shows this when the test has failed.
            print(f"--- {' '.join(process.popen.args[len(self.celery_command) :])}\n{process.log[-6000:]}")
        for app in self._apps:
            app.close()
