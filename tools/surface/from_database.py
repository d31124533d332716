"""The part of the surface that shows on a database in use: views, JSON fields, routes and metrics.

It acts only through what is public, so that it also runs on the last release.
"""

import contextlib
import json
import shlex
import time
from types import SimpleNamespace

import psycopg
from celery import Celery
from celery.contrib.testing.worker import start_worker
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from celery_workhorse import Contract, ContractTask, Version, beat, unchanged
from celery_workhorse.dashboard import create_app
from tools.surface import from_code

# The functions that docs/sql.md offers. Each view whose name ends in _view is public.
_FUNCTIONS = ["enqueue"]

# A command that takes --json needs a line here. Several lines add up their fields.
_JSON_CALLS = {
    "status": [""],
    "doctor": [""],
    "stats": [""],
    "audit": [""],
    "queues list": [""],
    "tasks list": ["", "--state succeeded"],
    "tasks show": ["waiting", "done"],
    "tasks cancel": ["--all --dry-run"],
    "tasks pause": ["--task job --tag a=1 --for 1h"],
    "tasks resume": ["--task job --tag a=1"],
    "tasks run-now": ["--all --dry-run"],
    "dead list": [""],
    "dead show": ["failed"],
    "dead redrive": ["--all --dry-run"],
    "dead discard": ["--all --dry-run"],
    "schedules list": [""],
    "schedules show": ["stored"],
    "erase": ["--tag order_id=1 --dry-run"],
    "keys list": [""],
    "keys rotate": ["--dry-run"],
    "contracts list": [""],
    "contracts show": ["job 2"],
    "contracts check": [""],
    "contracts rollback": ["job --to 1 --dry-run"],
    "contracts downgrade": ["job --to 1 --dry-run"],
}

# The keys below these are the user's own names.
_USERS_OWN = {
    ".tasks[].tags",
    ".task.tags",
    ".tags",
    ".pauses[].tags",
    ".dead_letters[].tags",
    ".workers[].tasks",
    ".call.payload",
    ".call.headers",
    ".result.value",
    ".actions[].detail",
    ".steps[].options",
    ".steps[].call.payload",
}


@contextlib.contextmanager
def app_in_use(url):
    """With a live worker, and something in each list that a command prints."""
    app = Celery(broker=url, backend=url)
    contract = Contract(Version(1), Version(2, migrate=unchanged, downgrade=unchanged))

    @app.task(name="job", base=ContractTask, contract=contract)
    def job(divisor):
        return 1 / divisor

    @app.task(name="secret", base=ContractTask, contract=Contract(Version(1, sensitive_payload_keys=["key"])))
    def secret(key):
        pass

    # A message under a key that the app then lacks, which a rotation leaves.
    app.conf.workhorse_encryption_keys = ["A" * 43]
    secret.apply_async([1], queue="unconsumed")
    app.conf.workhorse_encryption_keys = ["B" * 43]

    with start_worker(app, perform_ping_check=False), connect(app) as connection:
        job.apply_async([1], task_id="done", tags={"order_id": 1}).get(timeout=60)
        job.apply_async([0], task_id="failed").get(timeout=60, propagate=False)
        job.apply_async([1], task_id="waiting", countdown=3600, link=job.s())
        app.backend.store_result("waiting", {"current": 1, "total": 2}, "PROGRESS")
        # A dead letter that a redrive leaves, a message that a downgrade leaves, and one for the gate.
        app.send_task("job", [1], exchange="unbound", routing_key="unbound")
        job.map([1]).apply_async(countdown=3600)
        app.send_task("unknown", queue="unconsumed")
        app.send_task("unknown", task_id="blocked")
        _store_a_schedule(app, connection, job.s(1))
        run(app, "contracts pin job 1")
        while not connection.execute(
            "SELECT FROM workhorse.dead_letters_view dead, workhorse.tasks_view live "
            "WHERE dead.task_id = 'failed' AND live.task_id = 'blocked' AND state = 'blocked'"
        ).rowcount:
            time.sleep(0.02)
        yield app


def _store_a_schedule(app, connection, signature):
    """An overdue one. Release 0.2 has none."""
    if set_schedule := getattr(beat, "set_schedule", None):
        set_schedule("stored", signature, 60, app=app)
        connection.execute(
            "UPDATE workhorse.beat_entry SET last_tick = '2020-01-01', next_tick = '2020-01-02'"
        )


def connect(app):
    return psycopg.connect(app.conf.broker_url.replace("workhorse://", "postgresql://", 1), autocommit=True)


def run(app, line):
    root = from_code.entry_point("celery.commands")
    done = CliRunner().invoke(root, shlex.split(line), obj=SimpleNamespace(app=app), catch_exceptions=False)
    # 1 with an answer means that trouble was found, which is intended here.
    if done.exit_code > 1 or not done.stdout:
        raise RuntimeError(f"`{line}` ended with {done.exit_code}: {done.output}")
    return done.stdout


def json_fields(app):
    for words, command in from_code.all_commands(from_code.entry_point("celery.commands")):
        if any("--json" in parameter.opts for parameter in command.params):
            name = " ".join(words)
            if name == "queues import":
                yield from (f"json workhorse {name}: {path}" for path in _paths(_import_report()))
                continue
            if name.startswith("schedules import "):
                yield from (f"json workhorse {name}: {path}" for path in _paths(_schedules_report()))
                continue
            if name not in _JSON_CALLS:
                raise LookupError(f"`{name}` takes --json. Add a call of it to _JSON_CALLS in {__file__}.")
            for arguments in _JSON_CALLS[name]:
                printed = json.loads(run(app, f"{name} {arguments} --json"))
                yield from (f"json workhorse {name}: {path}" for path in _paths(printed))


def _import_report():
    """The command itself needs an old broker, which not every machine has."""
    tally = from_code.internal("operations.importing.report").Tally()
    tally.leave("queue", "reason")
    return json.loads(from_code.internal("operations.text").as_json(tally.report("source")))


def _schedules_report():
    """These commands need another scheduler."""
    importing = from_code.internal("operations.schedules.importing")
    report = importing.Report([], [], [], [], [importing.Left("name", "reason")])
    return json.loads(from_code.internal("operations.text").as_json({**report._asdict(), "dry_run": True}))


def _paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")
    elif isinstance(value, dict) and path not in _USERS_OWN:
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _paths(item, f"{path}.{key}")


def sql(app):
    with connect(app) as connection:
        columns = connection.execute(
            "SELECT relname, attname, attnum, format_type(atttypid, NULL) "
            "FROM pg_class c JOIN pg_attribute ON attrelid = c.oid "
            "WHERE relnamespace = 'workhorse'::regnamespace AND relkind = 'v'"
        ).fetchall()
        arguments = connection.execute(
            "SELECT proname, prorettype::regtype::text, name, position, type::regtype::text, "
            "pg_get_function_arg_default(oid, position::integer) "
            "FROM pg_proc, unnest(proargnames, proargtypes::oid[]) WITH ORDINALITY a (name, type, position) "
            "WHERE pronamespace = 'workhorse'::regnamespace AND proname = ANY (%s)",
            [_FUNCTIONS],
        ).fetchall()
    for view, column, position, sql_type in columns:
        if view.endswith("_view"):
            yield f"view {view}"
            yield f"view {view}: {column} {sql_type} at position {position}"
    for function, returned, name, position, sql_type, default in arguments:
        subject = f"sql-function {function}"
        yield from (subject, f"{subject}: returns {returned}")
        yield f"{subject}: {name} {sql_type} at position {position}"
        yield f"{subject}: {name} {'is required' if default is None else f'defaults to {default}'}"


def routes(app):
    for rule in create_app(app, password=None).url_map.iter_rules():
        yield from (f"route {method} {rule.rule}" for method in rule.methods - {"HEAD", "OPTIONS"})


def metric_families(app):
    # A metric shows its labels only with a sample. Release 0.2 has no such table.
    with connect(app) as sql, contextlib.suppress(psycopg.errors.UndefinedTable):
        sql.execute("INSERT INTO workhorse.housekeeping_failure VALUES ('job', 'worker', 'error')")
        sql.execute(
            "INSERT INTO workhorse.pause (until, paused_by, names, tags) "
            "VALUES ('infinity', '', '{}', '{a=1}')"
        )
        sql.execute("INSERT INTO workhorse.ordered_call SELECT 0, id, id, 'key' FROM workhorse.dead_letter")
    text = create_app(app, password=None).test_client().get("/metrics").text
    return list(text_string_to_metric_families(text))


def metrics(families):
    for family in families:
        subject = f"metric {family.name}"
        yield from (subject, f"{subject}: is a {family.type}")
        yield from (
            f"{subject}: has the label {label}" for sample in family.samples for label in sample.labels
        )
