"""A secret is sent by every route, and then looked for in the raw bytes that the servers have written."""

import contextlib

import psycopg
import pytest
import redis

from benchmarks import servers
from celery_workhorse import publish_on
from celery_workhorse.db.database import Database
from celery_workhorse.embedded import Server
from tests.support import libpq_url, wait_until
from tests.support.operating import Console
from tests.support.site import Site
from tests.system.encryption.routes import routes_in, run_every_route
from tests.system.encryption.tasks import MODULE, NEW_KEY, keys, received, secret, wait_for_routes

on_and_off = pytest.mark.parametrize("encrypted", [True, False], ids=["on", "off"])


def settings_for(encrypted):
    return keys(NEW_KEY) if encrypted else {}


def assert_handlers_got_their_secrets(site, routes):
    got = received(site)
    assert {route: set(values) for route, values in got.items()} == {one: {secret(one)} for one in routes}


def without_compression(site):
    columns = site.query(
        "SELECT c.oid::regclass::text, attname FROM pg_attribute JOIN pg_class c ON c.oid = attrelid "
        "WHERE relnamespace = 'workhorse'::regnamespace AND relkind = 'r' AND attstorage = 'x' AND attnum > 0"
    )
    site.query(
        "; ".join(f'ALTER TABLE {table} ALTER "{name}" SET STORAGE EXTERNAL' for table, name in columns)
    )


def run_routes_of_our_broker(site, app):
    tasks, console = app.tasks, Console(app)
    site.app().send_task("use", ["stored_contract", secret("stored_contract")])
    with psycopg.connect(libpq_url(site.url)) as connection, publish_on(connection):
        tasks["use"].delay("publish_on", secret("publish_on"))
    (tasks["finishes"].s("finish_on") | tasks["receive"].s()).delay()

    dead = tasks["fragile"].delay("redrive", secret("redrive"))
    wait_until(lambda: site.count("dead_letter WHERE task_id = %s", dead.id))
    (site.folder / "mended").touch()
    console("dead", "redrive", dead.id)

    newer = site.app(MODULE, test_current=2)
    newer.tasks["versioned"].apply_async(["rollback", secret("rollback")], queue="later")
    Console(newer)("contracts", "rollback", "versioned", "--to", 1)
    assert site.query("SELECT contract_version FROM workhorse.message WHERE queue = 'later'") == [("1",)]
    app.control.add_consumer("later")
    routes = ["stored_contract", "publish_on", "finish_on", "redrive", "rollback"]
    wait_for_routes(site, routes)
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
    return routes


@on_and_off
def test_postgresql_holds_the_secret_only_when_encryption_is_off(tmp_path, encrypted):
    logging = {"log_statement": "all", "wal_compression": "off", "fsync": "off", "autovacuum": "off"}
    with Server(settings=logging) as server, contextlib.closing(Site(server.url(), tmp_path)) as site:
        Console(site.app())("migrate")
        without_compression(site)
        app, routes = run_every_route(site, **settings_for(encrypted))
        routes += run_routes_of_our_broker(site, app)
        assert_handlers_got_their_secrets(site, routes)
        site.query("CHECKPOINT")
        Database.close_all()

        sought = {*routes, "unused_part"}
        log, wal = [server.folder / "server.log"], list((server.folder / "pg_wal").iterdir())
        rest = [path for path in server.folder.rglob("*") if path.is_file() and path not in log + wal]
        in_log, in_wal, in_rest = (routes_in(files, sought) for files in (log, wal, rest))
    if encrypted:
        assert (in_log, in_wal, in_rest) == (set(), set(), set())
    else:
        # A page is reused once its rows are gone, so the tables show only some of them.
        assert (in_log, in_wal, bool(in_rest)) == (set(routes), set(routes), True)


@on_and_off
def test_redis_holds_the_secret_only_when_encryption_is_off(redis_site, encrypted):
    with redis.Redis.from_url(redis_site.settings["broker_url"]) as client:
        client.config_set("appendfsync", "always")
        client.config_set("rdbcompression", "no")
        client.config_set("appendonly", "yes")
        wait_until(lambda: not client.info("persistence")["aof_rewrite_in_progress"])
    _, routes = run_every_route(redis_site, **settings_for(encrypted))
    assert_handlers_got_their_secrets(redis_site, routes)

    sought = {*routes, "unused_part"}
    assert routes_in(redis_site.folder.rglob("*.aof"), sought) == (set() if encrypted else sought)


@pytest.mark.faults
@on_and_off
def test_rabbitmq_holds_the_secret_only_when_encryption_is_off(site, encrypted):
    with servers.rabbitmq(site.folder) as url:
        # A quorum queue writes every message to its log. A classic one may skip those that are soon acked.
        quorum = {"task_default_queue_type": "quorum", "broker_transport_options": {"confirm_publish": True}}
        _, routes = run_every_route(
            site, broker_url=url, worker_enable_remote_control=False, **quorum, **settings_for(encrypted)
        )
        assert_handlers_got_their_secrets(site, routes)
        found = routes_in((site.folder / "rabbitmq").rglob("*"), routes)
        site.close()
    assert found == (set() if encrypted else set(routes))
