"""One task that can end in every way. It leaves the same traces as the broker's test tasks."""

import os
import signal
import time
from pathlib import Path

from celery.exceptions import Ignore, Reject

from tests.support import wait_until
from tests.system.broker import tasks as broker_tasks

MODULE = __name__


def attempts(site, task_id):
    """The (attempt, outcome, error type) of each row of the task's history."""
    return site.query(
        "SELECT attempt, outcome, error_type FROM workhorse.attempts_view WHERE task_id = %s "
        "ORDER BY finished_at",
        task_id,
    )


def dead_letters(site, task_id):
    rows = site.query("SELECT reason FROM workhorse.dead_letters_view WHERE task_id = %s", task_id)
    return [reason for (reason,) in rows]


def wait_until_ended(site, task_id):
    wait_until(
        lambda: attempts(site, task_id) and not site.count("message WHERE task_id = %s", task_id),
        what=f"the ending of {task_id}",
    )


def register(app):
    broker_tasks.register(app)
    folder = Path(app.conf.test_folder)
    note = app.tasks["note"]

    def end(task, how):
        if how == "fail":
            raise KeyError("as asked")
        if how == "retry" and not task.request.retries:
            raise task.retry(exc=KeyError("once"), countdown=0)
        if how == "give_up":
            raise task.retry(exc=KeyError("always"), countdown=0, max_retries=1)
        if how == "replace":
            raise task.replace(app.tasks["echo"].si("replacement"))
        if how == "replace_by_failure":
            raise task.replace(app.tasks["echo"].si() | app.tasks["fail"].si() | app.tasks["echo"].si())
        if how == "ignore":
            raise Ignore
        if how == "reject":
            raise Reject("no", requeue=False)
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "hang":
            time.sleep(120)
        return object() if how == "unserializable" else how

    def step(self, how="succeed"):
        note.run("steps", f"{self.request.id} {self.request.retries}")
        return end(self, how)

    app.task(step, name="step", bind=True)
    app.task(step, name="expects_key_error", bind=True, throws=(KeyError,))
    app.task(step, name="keeps_no_letter", bind=True, dead_letter=False)

    @app.task(name="held_first", bind=True)
    def held_first(self, name, first, later):
        """Its first run waits for the gate, and then ends as ``first`` says. All others end as ``later``."""
        is_first = not (folder / f"{name}.runs").exists()
        note.run(name)
        if is_first:
            wait_until((folder / f"{name}.open").exists, 120)
            self.update_state(state="PROGRESS")
        return end(self, first if is_first else later)

    @app.task(name="text")
    def text(length):
        return "x" * length

    @app.task(name="length")
    def length(value):
        return len(value)

    @app.task(name="publish_to")
    def publish_to(url):
        with app.connection_for_write(url) as connection:
            app.tasks["echo"].apply_async(connection=connection)

    @app.task(name="fail_with")
    def fail_with(code_points):
        raise ValueError("".join(map(chr, code_points)))

    def read_own_result(task, value, task_id, *_):
        note.run("hooks", app.AsyncResult(task_id).get(timeout=5, disable_sync_subtasks=False))

    @app.task(name="hooked", on_success=read_own_result)
    def hooked(value):
        return value

    @app.task(name="broken_errback")
    def broken_errback(request, exc, traceback):
        note.run("broken_errback", request.id)
        raise RuntimeError("in the errback")

    def broken_hook(*_):
        raise RuntimeError("in the hook")

    app.task(step, name="broken_on_failure", bind=True, on_failure=broken_hook)
