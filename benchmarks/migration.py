"""How long `migrate` stops a queue that the last release filled, and that its producer still sends to."""

import contextlib
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from benchmarks.report import print_ratios
from benchmarks.rig import Rig
from benchmarks.tasks import MODULE
from celery_workhorse.db import claims
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import StatementError
from tests.support import last_release, wait_until

_UNDEFINED_FUNCTION = "42883"

# Copies the newest message. One with limits is blocked, as the release's workers would leave it.
_CLONE = """
INSERT INTO workhorse.message (queue, task, task_id, envelope, body, limit_keys, due_at, blocked_on)
SELECT queue, task, new_id, replace(envelope, task_id, new_id), body, limit_keys,
    CASE WHEN limit_keys IS NOT NULL THEN 'infinity'::timestamptz END, 'limit ' || limit_keys
FROM (SELECT * FROM workhorse.message ORDER BY id DESC LIMIT 1) newest,
     (SELECT gen_random_uuid()::text AS new_id FROM generate_series(1, %s)) copies
"""

_PRODUCER = """
import pathlib, time
from benchmarks.tasks import ARGUMENTS
from tests.support.app import app

task, folder, longest = app.tasks[{task!r}], pathlib.Path(app.conf.test_folder), 0
task.delay(**ARGUMENTS)
(folder / "sending").touch()
while not (folder / "stop").exists():
    began = time.monotonic()
    task.delay(**ARGUMENTS)
    longest = max(longest, time.monotonic() - began)
    time.sleep(0.005)
print(longest)
"""


def pause(postgres, folder, options):
    release, rows = last_release.build(folder), []
    for state, task in (("ready", "work"), ("blocked", "limited")):
        url = postgres.create_database(state)
        with (
            contextlib.closing(Rig(folder, url, bench_flow=True)) as old,
            contextlib.closing(Rig(folder, url)) as new,
        ):
            old.environment.update(release.environment)
            old.cwd = folder
            _fill(old, task, options.backlog)
            whole, delay, claim = _migrate(old, new, task)
        print(
            f"With {options.backlog:,} {state} messages, the command `migrate` took {whole:.1f} s in all.\n"
        )
        rows += [
            (f"{state}: an old producer's longest delay(), to a second", [delay], ("<=", 1)),
            (f"{state}: the longest claim, to a second", [claim], ("<=", 1)),
        ]
        Database.close_all()
        Rig(folder, postgres.url()).query(f"DROP DATABASE {state} WITH (FORCE)")
    print_ratios(rows)


def _fill(old, task, count):
    imports = "from benchmarks.tasks import ARGUMENTS; from tests.support.app import app"
    old.python(MODULE, f"{imports}; app.tasks[{task!r}].delay(**ARGUMENTS)")
    old.query(_CLONE, count)
    # Loading a gigabyte at once leaves the server work that a backlog of hours would not.
    old.query("VACUUM ANALYZE")
    old.query("CHECKPOINT")


def _migrate(old, new, task):
    stop = old.folder / "stop"
    producer = old.start_script(_PRODUCER.format(task=task))
    with ThreadPoolExecutor(1) as threads:
        claimer = threads.submit(_longest_claim, new.url, stop)
        try:
            wait_until((old.folder / "sending").exists, what="the old producer")
            began = time.monotonic()
            command = new.start(MODULE, "workhorse", "migrate")
            if command.popen.wait():
                raise SystemExit(command.log)
            whole = time.monotonic() - began
        finally:
            stop.touch()
    if producer.popen.wait():
        raise SystemExit(producer.log)
    return whole, float(producer.log.splitlines()[-1]), claimer.result()


def _longest_claim(url, stop):
    """With no worker around it, since a worker starts only once the schema is complete."""
    holder, seconds = str(uuid.uuid4()), []
    with contextlib.closing(Database.at(url).connect(check_schema=False)) as connection:
        while not stop.exists():
            began = time.monotonic()
            try:
                claims.claim(connection, claims.ready(holder, "celery", 1))
                seconds.append(time.monotonic() - began)
            except StatementError as error:
                if error.sqlstate != _UNDEFINED_FUNCTION:
                    raise
            time.sleep(0.005)
    return max(seconds)
