"""A password that changes, a server that is full, and a pooler that remembers a standby's greeting."""

import contextlib

import psycopg
import pytest
import trustme
from celery import group

from celery_workhorse import ConfigurationError, ConnectionLost
from celery_workhorse.db import login
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionRefused
from celery_workhorse.db.options import Options
from celery_workhorse.embedded import Server
from tests.support import free_port, libpq_url, wait_until
from tests.system.broker.tasks import open_gate, runs
from tests.system.faults.helpers import wait_until_empty
from tests.system.faults.servers import pgbouncer, require_passwords
from tests.system.faults.tasks import MODULE, PASSWORD_FILE, read_password


@pytest.mark.parametrize("source", ["function", pytest.param("file", marks=pytest.mark.faults)])
def test_a_changed_password_fails_no_task_and_the_worker_goes_on_with_the_new_one(server, own_site, source):
    site, file = own_site, own_site.folder / "password"

    def give(password):
        file.write_text(password if source == "function" else f"*:*:*:app:{password}\n")
        file.chmod(0o600)

    site.query("CREATE ROLE app LOGIN SUPERUSER PASSWORD 'first'")
    require_passwords(server)
    give("first")
    url = site.url.replace("postgres@", "app@")
    site.environment[PASSWORD_FILE if source == "function" else "PGPASSFILE"] = str(file)
    options = {"get_password": read_password} if source == "function" else {}
    # Each task has a new child, which must log in.
    settings = {"broker_url": url, "result_backend": url, "broker_transport_options": options}
    worker = site.worker(MODULE, "--max-tasks-per-child=1", **settings)
    app = site.app(MODULE)
    assert worker.hostname in app.control.inspect(timeout=20, limit=1).stats()
    running = app.tasks["send_later"].delay("running")
    wait_until(lambda: runs(site, "running"))

    site.query("ALTER ROLE app PASSWORD 'second'")
    results = group(app.tasks["note"].s("later", n) for n in range(6)).delay()
    worker.wait_for_log("refused to let a task's process log in")
    # Other workers could have them now.
    wait_until(lambda: site.count("tasks_view WHERE state = 'ready'") == 6)
    open_gate(site, "running")
    give("second")

    assert (running.get(timeout=60), results.get(timeout=60)) == ("running", list(range(6)))
    wait_until_empty(site)
    assert (site.count("dead_letter"), len(runs(site, "later")), runs(site, "sent")) == (0, 6, ["once"])


def test_a_password_function_that_fails_is_an_outage_and_nothing_of_it_is_shown(database_url):
    def fail():
        raise OSError("hunter2")

    with pytest.raises(ConnectionLost, match=r"get_password raised OSError\.$"):
        Database.at(database_url, Options(get_password=fail)).check()
    with pytest.raises(ConfigurationError, match=r"must be a function that returns the password\.$"):
        Options.parse({"get_password": "hunter2"})


def test_a_result_backend_on_another_server_is_not_sent_the_brokers_password(site):
    options = {"broker_transport_options": {"get_password": read_password}}
    assert site.app(**options).backend.database.options.get_password is read_password
    elsewhere = site.app(result_backend="workhorse://other@127.0.0.1/results", **options)
    assert elsewhere.backend.database.options.get_password is None


@pytest.mark.faults
def test_a_full_server_that_takes_only_tls_is_an_outage_and_a_wrong_password_is_not():
    settings = {"listen_addresses": "127.0.0.1", "port": free_port(), "max_connections": 6}
    with Server(settings=settings) as server, contextlib.ExitStack() as others:
        key = server.folder / "server.key"
        trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key)
        key.chmod(0o600)
        server._give_to_server_user(key)
        with psycopg.connect(libpq_url(server.url()), autocommit=True) as admin:
            admin.execute("CREATE ROLE app LOGIN PASSWORD 'right'")
            admin.execute("ALTER SYSTEM SET ssl_cert_file = 'server.key'")
            admin.execute("ALTER SYSTEM SET ssl = on")
            require_passwords(server, "hostssl all all 127.0.0.1/32 scram-sha-256")
            wait_until(lambda: admin.execute("SHOW ssl").fetchone() == ("on",))
        url = f"workhorse://app:{{}}@127.0.0.1:{server.settings['port']}/postgres?sslmode=prefer"

        with pytest.raises(ConnectionRefused):
            Database.at(url.format("wrong")).check()
        with contextlib.suppress(psycopg.OperationalError):
            while True:
                others.enter_context(psycopg.connect(libpq_url(server.url())))
        with pytest.raises(ConnectionLost, match="too many clients") as full:
            Database.at(url.format("right")).check()
        assert not isinstance(full.value, ConnectionRefused)


def test_a_full_server_is_an_outage_though_libpq_tries_it_again_without_tls():
    """Only some releases of libpq try again, so these are the words of one that does."""
    error = login.failure(
        [
            'connection to "db" failed: FATAL:  remaining connection slots are reserved\n'
            'connection to "db" failed: FATAL:  no pg_hba.conf entry for host "app"'
        ]
    )
    assert type(error) is ConnectionLost


@pytest.mark.faults
def test_a_standby_behind_pgbouncer_is_used_once_it_is_promoted(server):
    server.create_database("site")
    with contextlib.closing(Server()) as replica:
        copy = ("--host", server.folder, "--username=postgres", "--checkpoint=fast", "--write-recovery-conf")
        server.run("pg_basebackup", *copy, "--no-sync", "--pgdata", replica.folder)
        (replica.folder / ".s.PGSQL.5432.lock").unlink()
        replica.start()
        with pgbouncer(replica, "site", 2) as url:
            database = Database.at(url)
            with pytest.raises(ConnectionLost, match="read-only"):
                database.check()
            replica.run("pg_ctl", "promote", "--wait", "-D", replica.folder)
            assert database.run("SELECT count(*) FROM workhorse.message") == [(0,)]
            database.close()
