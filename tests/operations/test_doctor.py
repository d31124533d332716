import contextlib

import psycopg
import pytest

from celery_workhorse.db.snapshots import Holder
from celery_workhorse.db.url import connection_parameters
from celery_workhorse.embedded import Server
from tests.support import libpq_url, wait_until
from tests.support.operating import Console, new_role, pretend_worker, url_only
from tests.support.site import Site
from tests.system.faults.servers import pgbouncer

MANY_TRANSACTIONS = (
    "DO $$ BEGIN FOR n IN 1..10001 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"
)
PRIMARY = {"fsync": "off", "max_prepared_transactions": 1}


def findings(console):
    return {finding["check"]: finding for finding in console.json("doctor", code=1)["findings"]}


def test_a_schema_that_is_missing_or_behind_is_named_and_left_alone(site):
    console = Console(site.app())
    assert "--schema NAME" in findings(console)["schema"]["cure"]
    assert "not installed" in console("status", code=3)
    console("migrate")
    site.query("DELETE FROM workhorse.schema_migration WHERE version > 26")
    assert "behind: it is at version 26" in findings(console)["schema"]["trouble"]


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
    app.tasks["mail.send"].apply_async(["ann"], countdown=3600)
    app.tasks["echo"].apply_async(countdown=3600)
    found = findings(console)
    assert "version 2 of mail.send" in found["unknown_version"]["trouble"]
    assert "the task echo" in found["unknown_task"]["trouble"]


def test_the_transaction_that_blocks_vacuum_is_named_without_its_query(site, console):
    with psycopg.connect(libpq_url(site.url), application_name="report") as blocker:
        blocker.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        blocker.execute("SELECT 'hunter2'")
        assert console("doctor") == "No trouble found.\n"
        site.query(MANY_TRANSACTIONS)
        found = findings(console)["vacuum_blocked"]
        assert "application report" in found["trouble"]
        assert f"pg_terminate_backend({blocker.info.backend_pid})" in found["cure"]
    assert console("doctor") == "No trouble found.\n"
    assert "hunter2" not in console.transcript


@pytest.mark.parametrize(
    ("transactions", "seconds", "blocks"),
    [(3000, 80, True), (3000, 2, False), (3000, None, False), (10, 80, False), (10, 300, True)],
)
def test_fewer_transactions_are_enough_the_older_a_snapshot_is(transactions, seconds, blocks):
    assert Holder("session", "1", "", transactions, seconds).is_blocker == blocks


@pytest.fixture
def primary():
    with Server(settings=PRIMARY) as server:
        yield server


@pytest.fixture
def primary_site(primary, tmp_path):
    with contextlib.closing(Site(primary.url(), tmp_path)) as site:
        url_only(site)("migrate")
        yield site


@contextlib.contextmanager
def standby_of(primary, *options):
    settings = {**PRIMARY, "hot_standby_feedback": "on", "wal_receiver_status_interval": 1}
    with contextlib.closing(Server(settings=settings)) as standby:
        copy = ("--host", primary.folder, "--username=postgres", "--checkpoint=fast", "--write-recovery-conf")
        primary.run("pg_basebackup", *copy, *options, "--no-sync", "--pgdata", standby.folder)
        (standby.folder / ".s.PGSQL.5432.lock").unlink()
        standby.start()
        yield standby


def only_blocker(site):
    """As a role that is no superuser, from which PostgreSQL hides much of other sessions."""
    url = new_role(site, "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA workhorse")
    (found,) = Console(site.app(broker_url=url, result_backend=None)).json("doctor", code=1)["findings"]
    assert found["check"] == "vacuum_blocked"
    return found


def test_a_prepared_transaction_that_blocks_vacuum_is_named(primary_site):
    primary_site.query("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'order-7'")
    primary_site.query(MANY_TRANSACTIONS)
    found = only_blocker(primary_site)
    assert "The prepared transaction 'order-7' (database postgres)" in found["trouble"]
    assert "ROLLBACK PREPARED" in found["cure"]
    primary_site.query("ROLLBACK PREPARED 'order-7'")
    assert url_only(primary_site)("doctor") == "No trouble found.\n"


@pytest.mark.faults
@pytest.mark.parametrize("slot", [(), ("--create-slot", "--slot=reports")], ids=["no slot", "slot"])
def test_a_standbys_query_is_named_and_its_slot_only_once_the_standby_is_gone(primary, primary_site, slot):
    site = primary_site
    holders = "SELECT backend_xmin FROM pg_stat_replication UNION ALL SELECT xmin FROM pg_replication_slots"
    with (
        standby_of(primary, *slot) as standby,
        contextlib.closing(psycopg.connect(libpq_url(standby.url()))) as report,
    ):
        report.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        report.execute("SELECT")
        wait_until(lambda: any(xmin for (xmin,) in site.query(holders)), what="the standby's feedback")
        site.query(MANY_TRANSACTIONS)
        ((sender,),) = site.query("SELECT pid FROM pg_stat_replication")
        found = only_blocker(site)
        assert f"A query on the standby served by process {sender} " in found["trouble"]
        assert "hot_standby_feedback" in found["cure"]
        standby.stop("immediate")
    wait_until(lambda: not site.query("SELECT FROM pg_stat_activity WHERE pid = %s", sender))
    if slot:
        assert "The replication slot 'reports' (physical)" in only_blocker(site)["trouble"]
        site.query("SELECT pg_drop_replication_slot('reports')")
    assert url_only(site)("doctor") == "No trouble found.\n"


@pytest.mark.faults
def test_a_standby_serves_the_reads_if_the_url_allows_one(primary, primary_site):
    task_id = primary_site.app().send_task("echo").id
    with standby_of(primary) as standby:
        url = f"{standby.url()}&target_session_attrs=any"
        console = Console(primary_site.app(broker_url=url, result_backend=None))
        for words in (["status"], ["stats"], ["dead", "list"], ["contracts", "list"]):
            console(*words)
        assert "read_only" in findings(console)
        assert console.json("tasks", "show", task_id)["task"]["state"] == "ready"
        assert "read-only" in console("queues", "pause", "celery", code=3)


def test_a_message_table_without_autovacuum_is_named(sql, console):
    sql.execute("ALTER TABLE workhorse.message SET (autovacuum_enabled = off)")
    assert findings(console).keys() == {"autovacuum_off"}


@pytest.mark.faults
def test_behind_a_pooler_notifications_are_named_and_all_else_works(site, postgres, app):
    app.tasks["mail.send"].apply_async(["ann"], countdown=3600)
    pretend_worker(site, "ann", ["celery"], {"mail.send": [2]})
    with pgbouncer(postgres, connection_parameters(site.url)["dbname"], pool_size=1) as url:
        console = Console(site.app(broker_url=url, result_backend=None))
        assert findings(console).keys() == {"notifications"}
        assert "mail.send" in console("tasks", "list")
        quiet = site.app(broker_url=url, result_backend=None, broker_transport_options={"notify": False})
        assert Console(quiet)("doctor") == "No trouble found.\n"
