"""Acting as an operator, without the cost of a process for each command."""

import json
import uuid
from types import SimpleNamespace
from unittest import mock

from click.testing import CliRunner

from celery_workhorse.cli import output, workhorse
from tests.support import wait_until


class Console:
    """``celery workhorse`` for one app. Keeps all that it has printed."""

    def __init__(self, app):
        self.app = app
        self.transcript = ""

    def __call__(self, *words, code=0):
        done = self._invoke(words, code)
        return done.output

    def json(self, *words, code=0):
        return json.loads(self._invoke([*words, "--json"], code).stdout)

    def at_terminal(self, *words):
        with mock.patch.object(output, "wants_quick_answer", lambda as_json: not as_json):
            return self(*words)

    def _invoke(self, words, code):
        arguments = [str(word) for word in words]
        context = SimpleNamespace(app=self.app)
        # With colour, click strips no escape sequence, as on a terminal.
        done = CliRunner().invoke(workhorse, arguments, obj=context, catch_exceptions=False, color=True)
        self.transcript += done.output
        assert done.exit_code == code or (code is None and "Usage:" not in done.output), done.output
        return done


def url_only(site):
    """As ``celery -b URL workhorse``: no task code, and no result backend."""
    return Console(site.app(result_backend=None))


def new_role(site, grant):
    """The site's URL for a role that may use the schema, and has this one grant."""
    name = f"role_{uuid.uuid4().hex}"
    site.query(
        f"CREATE ROLE {name} LOGIN; GRANT USAGE ON SCHEMA workhorse TO {name}; GRANT {grant} TO {name}"
    )
    return site.url.replace("//postgres@", f"//{name}@")


def dead_letter(site, *results, reason="failed", error="ValueError('no')"):
    """Make dead letters of queued tasks, for tests that are not about how they died."""
    site.query(
        """
        WITH moved AS (DELETE FROM workhorse.message WHERE task_id = ANY (%s) RETURNING *)
        INSERT INTO workhorse.dead_letter
            (enqueued_at, priority, queue, task, task_id, contract_version, envelope, body, tags,
             reason, error)
        SELECT enqueued_at, priority, queue, task, task_id, contract_version, envelope, body, tags, %s, %s
        FROM moved ORDER BY id
        """,
        [result.id for result in results],
        reason,
        error,
    )


def copy_messages(site, count):
    """Copies of the newest message, each with a task id of its own."""
    site.query(
        """
        INSERT INTO workhorse.message (queue, priority, task, task_id, contract_version, envelope, body, tags)
        SELECT queue, priority, task, new_id, contract_version, replace(envelope, task_id, new_id), body, tags
        FROM (SELECT * FROM workhorse.message WHERE task IS NOT NULL ORDER BY id DESC LIMIT 1) newest,
            (SELECT gen_random_uuid()::text AS new_id FROM generate_series(1, %s)) copies
        """,
        count,
    )


def wait_for_dead_letters(site, count):
    wait_until(lambda: site.count("dead_letter") == count, what=f"{count} dead letters")


def pretend_worker(site, name, queues, tasks, seconds=3600):
    """A lease, for tests of what is read from one."""
    site.query(
        "INSERT INTO workhorse.consumer (id, hostname, pid, queues, tasks, expires_at, needs_met, "
        "package_version, function_revision) "
        "VALUES (gen_random_uuid(), %s, 1, %s, %s, now() + %s * interval '1 s', %s, '{9}', '')",
        name,
        queues,
        json.dumps(tasks),
        seconds,
        [f"needs task\t{task}" for task in tasks or ()]
        + [f"needs version\t{task}" for task, versions in (tasks or {}).items() if versions is None]
        + [
            f"needs version\t{task}\t{one}"
            for task, versions in (tasks or {}).items()
            for one in versions or ()
        ],
    )


def copy_schedules(site, count):
    """Copies of the newest stored schedule, named as it is with a number of six digits."""
    site.query(
        """
        WITH model AS (SELECT * FROM workhorse.schedule ORDER BY id DESC LIMIT 1), calls AS (
            INSERT INTO workhorse.schedule
                (imported, app, name, versions, tags, content_type, content_encoding, body)
            SELECT imported, app, name || to_char(n, ' FM000000'), versions, tags, content_type,
                content_encoding, body
            FROM model, generate_series(1, %s) n RETURNING id, name)
        INSERT INTO workhorse.beat_entry (app, name, schedule_id, last_tick, times, checked_at, seen_at,
            sends, spec, timezone, seconds, next_tick)
        SELECT app, calls.name, calls.id, last_tick, times, checked_at, seen_at,
            sends, spec, timezone, seconds, next_tick
        FROM calls, workhorse.beat_entry WHERE schedule_id = (SELECT id FROM model)
        """,
        count,
    )
