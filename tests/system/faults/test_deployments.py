"""PgBouncer, roles with few rights or few connections, and Flower."""

import json
import urllib.error
import urllib.request

import psycopg
import pytest
from celery import chord, group

from tests.support import accepts, free_port, libpq_url, wait_until
from tests.system.broker.tasks import MODULE, runs
from tests.system.faults.helpers import late_ack, wait_for_pong, wait_until_empty
from tests.system.faults.servers import pgbouncer


def database_of(site):
    return site.query("SELECT current_database()")[0][0]


def new_role(site, kind, options=""):
    """Returns its name and its URL. Roles span the databases of a server, hence the name."""
    role = f"{kind}_{database_of(site)}"
    site.query(f"CREATE ROLE {role} LOGIN {options}")
    return role, site.url.replace("postgres@", f"{role}@")


@pytest.mark.faults
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_everything_works_through_pgbouncer_with_two_server_connections(postgres, site, pool):
    with pgbouncer(postgres, database_of(site), pool_size=2) as url:
        site.settings.update(broker_url=url, result_backend=url)
        late_ack(site, lease_seconds=10)
        workers = [site.worker(MODULE, f"--pool={pool}", "--with-mingle", "-E") for _ in range(2)]
        app = site.app(MODULE)
        note, add = app.tasks["note"], app.tasks["add"]

        results = [note.delay("pooled", n) for n in range(200)]
        summed = chord([add.s(n, n) for n in range(50)], app.tasks["total"].s()).delay()
        later = add.apply_async([1, 2], countdown=1)

        assert [result.get(timeout=60) for result in results] == list(range(200))
        assert (summed.get(timeout=60), later.get(timeout=60)) == (2450, 3)
        assert sorted(map(int, runs(site, "pooled"))) == list(range(200))
        for worker in workers:
            wait_for_pong(app, worker)
            assert worker.stop() == 0
            assert "ERROR" not in worker.wait_for_log("ready.")
        wait_until_empty(site)


@pytest.mark.faults
@pytest.mark.parametrize("pool", ["gevent", "eventlet", "threads"])
def test_two_hundred_sleeping_tasks_fit_a_role_with_fifteen_connections(site, pool):
    role, url = new_role(site, "few", "CONNECTION LIMIT 15")
    site.query(f"GRANT CREATE ON DATABASE {database_of(site)} TO {role}")
    site.settings.update(broker_url=url, result_backend=url, task_track_started=True)
    late_ack(site)
    worker = site.worker(MODULE, f"--pool={pool}", "--concurrency=200", "--task-events")
    nap = site.app(MODULE).tasks["nap"]

    results = group(nap.s(f"sleeper{n}", 10) for n in range(200)).delay()
    leases = set()

    def finished():
        leases.update(site.query("SELECT id, expires_at > now() FROM workhorse.consumer"))
        return site.count("result WHERE state = 'SUCCESS'") == 200

    wait_until(finished, 90)
    assert results.get(timeout=30) == [f"sleeper{n}" for n in range(200)]
    assert [standing for _, standing in leases] == [True]
    assert {len(runs(site, f"sleeper{n}")) for n in range(200)} == {1}
    assert "too many connections" not in worker.wait_for_log("succeeded", count=200)


@pytest.mark.faults
@pytest.mark.parametrize(
    ("pool", "concurrency", "most"),
    # The figures of docs/delivery.md. Prefork: 6 for the main process and 1 for each child.
    [("prefork", 4, 10), ("solo", 1, 6), ("threads", 50, 6), ("gevent", 50, 7)],
)
def test_a_worker_keeps_to_its_stated_connections(site, pool, concurrency, most):
    url = f"{site.url}&application_name=counted"
    late_ack(site, lease_seconds=30)
    arguments = (f"--pool={pool}", f"--concurrency={concurrency}", "--with-mingle", "--task-events")
    worker = site.worker(MODULE, *arguments, broker_url=url, result_backend=url)
    app = site.app(MODULE)
    wait_for_pong(app, worker)
    result = chord([app.tasks["add"].s(n, n) for n in range(500)], app.tasks["total"].s()).delay()
    counts = []

    def finished():
        statement = "SELECT FROM pg_stat_activity WHERE application_name = 'counted' AND datname = %s"
        counts.append(len(site.query(statement, database_of(site))))
        return result.ready()

    wait_until(finished, 90)
    print(f"{pool}: at most {max(counts)} connections")
    assert 3 <= max(counts) <= most


def test_a_role_with_data_rights_runs_on_a_schema_that_its_owner_installed(site):
    owner, owner_url = new_role(site, "owner")
    role, url = new_role(site, "app")
    site.query(f"GRANT CREATE ON DATABASE {database_of(site)} TO {owner}")
    site.settings.update(broker_url=url, result_backend=url)

    refused = site.worker(MODULE, wait=False)
    assert refused.popen.wait(60) != 0
    assert "Run `celery -A APP workhorse migrate`" in refused.log

    script = site.celery(MODULE, "workhorse", "migrate", "--sql").stdout
    with psycopg.connect(libpq_url(owner_url), autocommit=True) as connection:
        connection.execute(script)
        connection.execute(f"GRANT USAGE ON SCHEMA workhorse TO {role}")
        connection.execute(
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA workhorse TO {role}"
        )
    worker = site.worker(MODULE, "--queues=brand_new", task_default_queue="brand_new")
    app = site.app(MODULE, task_default_queue="brand_new")

    assert chord([app.tasks["add"].s(1, 2)], app.tasks["total"].s()).delay().get(timeout=30) == 3
    app.tasks["fail"].delay()
    wait_until(lambda: site.count("dead_letter"))
    wait_for_pong(app, worker)
    assert worker.stop() == 0
    assert "permission denied" not in worker.wait_for_log("as asked")


@pytest.mark.faults
def test_flower_sees_workers_and_tasks_and_controls_them(site):
    port = free_port()
    site.environment["FLOWER_UNAUTHENTICATED_API"] = "true"
    worker = site.worker(MODULE)
    site.start(MODULE, "flower", "--address=127.0.0.1", f"--port={port}")
    wait_until(lambda: accepts(port), 60, what="Flower")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, data=None):
        try:
            with opener.open(f"http://127.0.0.1:{port}/{path}", data, timeout=30) as reply:
                return json.load(reply) if path.startswith("api/") else reply.read().decode()
        except urllib.error.HTTPError as error:
            error.close()
            return {}

    wait_until(lambda: "stats" in call("api/workers?refresh=1").get(worker.hostname, {}), 60)
    worker.wait_for_log("Events of group {task} enabled by remote")
    app = site.app(MODULE)
    done, stuck = app.tasks["add"].delay(1, 2), app.tasks["gated"].delay("stuck")
    wait_until(lambda: call(f"api/task/info/{done.id}").get("state") == "SUCCESS" and runs(site, "stuck"))
    assert call(f"api/task/result/{done.id}")["result"] == 3

    call(f"api/task/revoke/{stuck.id}?terminate=true", b"")
    wait_until(lambda: call(f"api/task/info/{stuck.id}").get("state") == "REVOKED")
    assert worker.hostname in call(f"worker/{worker.hostname}")
    assert 'id="celery"' in call("broker")
    assert call("api/queues/length")["active_queues"][0]["consumers"] == 1
