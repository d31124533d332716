import psycopg
import pytest

from celery_workhorse.store.url import connection_parameters
from tests.support import libpq_url
from tests.support.operating import Console, pretend_worker
from tests.system.faults.rigs import pgbouncer


def findings(console):
    return {finding["check"]: finding for finding in console.json("doctor", code=1)["findings"]}


def test_a_schema_that_is_missing_or_behind_is_named_and_left_alone(site):
    console = Console(site.app())
    assert "--schema NAME" in findings(console)["schema"]["cure"]
    assert "not installed" in console("status", code=3)
    console("migrate")
    site.query("DELETE FROM workhorse.schema_migration WHERE version > 3")
    assert "behind: at version 3" in findings(console)["schema"]["trouble"]


def test_a_queue_that_nothing_consumes_or_that_is_paused_is_named(site, app, console):
    pretend_worker(site, "ann", ["celery"], {"echo": None})
    assert console("doctor") == "No trouble found.\n"
    app.tasks["echo"].delay()
    app.tasks["echo"].apply_async(queue="typo")
    console("queues", "pause", "celery")
    found = findings(console)
    assert found.keys() == {"no_consumer", "paused"}
    assert "'typo' holds 1 message" in found["no_consumer"]["trouble"]
    assert "queues resume celery" in found["paused"]["cure"]


def test_tasks_and_versions_count_as_known_only_by_live_workers_of_their_queue(site, app, console):
    pretend_worker(site, "old", ["celery"], {"mail.send": [1]})
    pretend_worker(site, "elsewhere", ["other"], {"mail.send": [1, 2], "echo": None})
    pretend_worker(site, "dead", ["celery"], {"mail.send": [1, 2], "echo": None}, seconds=-1)
    app.tasks["mail.send"].delay("ann")
    app.tasks["echo"].apply_async(countdown=3600)
    found = findings(console)
    assert "version 2 of mail.send" in found["unknown_version"]["trouble"]
    assert "the task echo" in found["unknown_task"]["trouble"]


def test_the_transaction_that_blocks_vacuum_is_named_without_its_query(site, sql, console):
    with psycopg.connect(libpq_url(site.url), application_name="report") as blocker:
        blocker.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        blocker.execute("SELECT 'hunter2'")
        assert console("doctor") == "No trouble found.\n"
        sql.execute(
            "DO $$ BEGIN FOR n IN 1..10001 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
        )
        found = findings(console)["vacuum_blocked"]
        assert "application report" in found["trouble"]
        assert f"pg_terminate_backend({blocker.info.backend_pid})" in found["cure"]
    assert console("doctor") == "No trouble found.\n"
    assert "hunter2" not in console.transcript


def test_a_message_table_without_autovacuum_is_named(sql, console):
    sql.execute("ALTER TABLE workhorse.message SET (autovacuum_enabled = off)")
    assert findings(console).keys() == {"autovacuum_off"}


@pytest.mark.faults
def test_behind_a_pooler_notifications_are_named_and_all_else_works(site, postgres, app):
    app.tasks["mail.send"].delay("ann")
    pretend_worker(site, "ann", ["celery"], {"mail.send": [2]})
    with pgbouncer(postgres, connection_parameters(site.url)["dbname"], pool_size=1) as url:
        console = Console(site.app(broker_url=url, result_backend=None))
        assert findings(console).keys() == {"notifications"}
        assert "mail.send" in console("tasks", "list")
        quiet = site.app(broker_url=url, result_backend=None, broker_transport_options={"notify": False})
        assert Console(quiet)("doctor") == "No trouble found.\n"
