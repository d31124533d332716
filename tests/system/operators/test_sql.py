"""The views, and the function for producers in other languages."""

import json

import psycopg
import pytest
from psycopg import errors

from celery_workhorse import RedactedTaskError, sync_contracts
from celery_workhorse.contracts.errors import ContractValidationError
from tests.support import libpq_url
from tests.support.operating import Console, new_role, url_only, wait_for_dead_letters
from tests.system.operators.releases import MODULE, received


def enqueue(connection, task, payload, version=None, **more):
    named = "".join(f", {name} => %s" for name in more)
    statement = f"SELECT workhorse.enqueue(%s, %s, %s{named})"
    return connection.execute(statement, [task, json.dumps(payload), version, *more.values()]).fetchone()[0]


def as_role(site, grant):
    return psycopg.connect(libpq_url(new_role(site, grant)), autocommit=True)


@pytest.fixture
def app(site):
    app = site.app(MODULE)
    sync_contracts(app)
    return app


def test_a_worker_migrates_and_runs_it_and_dead_letters_a_bad_one(site, sql, app):
    worker = site.worker(MODULE, "--pool=solo", "--loglevel=DEBUG")
    with as_role(site, "EXECUTE ON FUNCTION workhorse.enqueue") as producer:
        good = enqueue(producer, "mail.send", {"to": "Zoë'; --", "token": "hunter2"}, "1")
        bad = enqueue(producer, "mail.send", {"recipient": 5, "token": "hunter2"}, "2")
        failing = enqueue(producer, "mail.send", {"recipient": "x", "token": "hunter2", "note": "fail"}, "2")
        plain = enqueue(producer, "echo", {"value": [1.5, None]}, task_id="mine")
        with pytest.raises(errors.InsufficientPrivilege):
            producer.execute("SELECT body FROM workhorse.message")

    assert app.AsyncResult(good).get(timeout=30) == {"sent": "Zoë'; --"}
    assert (plain, app.AsyncResult(plain).get(timeout=30)) == ("mine", [1.5, None])
    for task_id, error in ((bad, ContractValidationError), (failing, RedactedTaskError)):
        with pytest.raises(error):
            app.AsyncResult(task_id).get(timeout=30)
    wait_for_dead_letters(site, 2)
    assert received(site)[0] == {"recipient": "Zoë'; --", "token": "hunter2", "note": None}
    assert "hunter2" not in worker.wait_for_log(f"[{failing}] raised")
    # No validator accepts this payload.
    assert url_only(site).json("dead", "show", bad)["call"]["payload"] == {"recipient": 5}


def test_the_stored_redaction_policy_travels_with_the_message(site, sql, app):
    task_id = enqueue(sql, "mail.send", {"to": "ann", "token": "hunter2"}, "1")
    sql.execute("TRUNCATE workhorse.contract_policy")
    call = url_only(site).json("tasks", "show", task_id)["call"]
    assert (call["payload"], call["hidden_keys"]) == ({"to": "ann"}, ["/note/pin", "token"])


def test_no_version_newer_than_the_selected_one_is_taken(site, sql, app):
    Console(app)("contracts", "pin", "mail.send", 1)
    refusals = {"2": "newer than the selected one", "7": "no stored version 7", None: "must say its version"}
    for version, cause in refusals.items():
        with pytest.raises(errors.CheckViolation, match=f"{cause}. Write version 1, which is pinned"):
            enqueue(sql, "mail.send", {"recipient": "ann"}, version)
    with pytest.raises(errors.CheckViolation, match=r"No contract is stored for mail\.sned"):
        enqueue(sql, "mail.sned", {}, "1")
    assert site.count("message") == 0


@pytest.mark.parametrize(("version", "limit"), [("1", 2000), ("2", 1024 * 1024)])
def test_the_size_limit_holds_to_the_byte(site, sql, app, version, limit):
    fits = {"to": "é" + "x" * (limit - len('{"to": ""}') - 2)}
    enqueue(sql, "mail.send", fits, version)
    with pytest.raises(errors.ProgramLimitExceeded, match=f"has {limit + 1} bytes, and the limit is {limit}"):
        enqueue(sql, "mail.send", {"to": fits["to"] + "x"}, version)
    assert site.count("message") == 1


def test_bad_arguments_are_named(sql, app):
    for payload, more, cause in [
        ([1], {}, "must be a JSON object"),
        ({}, {"queue": ""}, "queue needs a name"),
        ({}, {"priority": 256}, "from 0 to 255"),
        ({}, {"due_at": "infinity"}, "before the year 9999"),
        ({}, {"task_id": ""}, "must not be empty"),
        ({}, {"task_id": "é" * 501}, "1000 bytes each"),
    ]:
        with pytest.raises(errors.InvalidParameterValue, match=cause):
            enqueue(sql, "echo", payload, **more)


def test_nesting_is_limited_as_it_is_for_python_producers(site, sql, app):
    deepest = json.loads("[" * 127 + "0" + "]" * 127)
    app.tasks["mail.send"].delay("ann", note=deepest)
    enqueue(sql, "mail.send", {"recipient": "ann", "note": deepest}, "2")
    with pytest.raises(ContractValidationError):
        app.tasks["mail.send"].delay("ann", note=[deepest])
    with pytest.raises(errors.InvalidParameterValue, match="more than 128 levels"):
        enqueue(sql, "mail.send", {"recipient": "ann", "note": [deepest]}, "2")
    assert site.count("message") == 2


def test_it_joins_the_callers_transaction_and_keeps_queue_time_and_priority(site, sql, app):
    with sql.transaction(force_rollback=True):
        enqueue(sql, "echo", {})
    task_id = enqueue(sql, "echo", {}, queue="slow", due_at="2999-01-01 01:00+01", priority=7)
    assert site.query("SELECT task_id, queue, state, priority FROM workhorse.tasks_view") == [
        (task_id, "slow", "scheduled", 7)
    ]
    assert (
        url_only(site)
        .json("tasks", "show", task_id)["call"]["headers"]["eta"]
        .startswith("2999-01-01T00:00:00")
    )


def test_a_role_with_only_the_views_reads_them_and_can_do_nothing_else(site, sql, app):
    app.tasks["mail.send"].delay("ann", "hunter2")
    views = [
        f"workhorse.{name}"
        for (name,) in sql.execute("SELECT viewname FROM pg_views WHERE schemaname = 'workhorse'")
    ]
    with as_role(site, f"SELECT ON {', '.join(views)}") as reader:
        rows = {view: reader.execute(f"SELECT * FROM {view}").fetchall() for view in views}
        for statement in ("SELECT body FROM workhorse.message", "SELECT workhorse.enqueue('echo', '{}')"):
            with pytest.raises(errors.InsufficientPrivilege):
                reader.execute(statement)
    assert rows["workhorse.queues_view"][0][:6] == ("celery", False, 1, 0, 0, 0)
    assert ("mail.send", "2", 2, True, True, False) in [row[:6] for row in rows["workhorse.contracts_view"]]
