"""``doctor`` while tasks cannot be enqueued, or a queue does not move."""

import contextlib
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psycopg
import pytest

from celery_workhorse import Concurrency, ContractTask, Rate
from celery_workhorse.db.url import connection_parameters
from celery_workhorse.embedded import Server
from celery_workhorse.operations.doctor import stall_check
from tests.support import libpq_url, wait_until
from tests.support.operating import Console, copy_messages, new_role, pretend_worker, url_only
from tests.support.site import Site
from tests.system.faults.servers import stalled_standby

WELL = "No trouble found.\n"
DATA_RIGHTS = "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA workhorse"


def register(app):
    @app.task(name="sleep")
    def sleep(seconds):
        time.sleep(seconds)

    @app.task(name="hourly", base=ContractTask, limits=[Rate(1, per=3600)])
    def hourly():
        pass

    @app.task(name="alone", base=ContractTask, limits=[Concurrency(1)])
    def alone(seconds):
        time.sleep(seconds)


def findings(console):
    return {finding["check"]: finding["trouble"] for finding in console.json("doctor", code=1)["findings"]}


def console_at(site, url):
    return Console(site.app(broker_url=url, result_backend=None))


@contextlib.contextmanager
def own_site(tmp_path, folder=None):
    with Server(folder, {"fsync": "off"}) as server, contextlib.closing(Site(server.url(), tmp_path)) as site:
        url_only(site)("migrate")
        assert url_only(site)("doctor") == WELL
        yield site


def test_the_trial_enqueue_leaves_nothing_and_a_refused_one_is_named(site, console):
    assert (console("doctor"), site.count("message")) == (WELL, 0)
    site.query("ALTER TABLE workhorse.message ALTER id SET MAXVALUE 3")
    assert "reached maximum value" in findings(console)["enqueue_fails"]


@pytest.mark.parametrize("option", ["", "&target_session_attrs=any"])
def test_a_read_only_database_is_named(site, app, option):
    site.query(
        f"ALTER DATABASE {connection_parameters(site.url)['dbname']} SET default_transaction_read_only = on"
    )
    assert findings(console_at(site, site.url + option)).keys() == {"read_only"}


def test_each_right_that_the_role_lacks_is_named(site, app):
    url = new_role(site, DATA_RIGHTS)
    role, console = connection_parameters(url)["user"], console_at(site, url)
    assert console("doctor") == WELL
    site.query(
        f"REVOKE INSERT ON workhorse.message FROM {role}; REVOKE DELETE ON workhorse.result FROM {role}"
    )
    assert "DELETE on result; INSERT on message." in findings(console)["rights"]
    site.internal("REVOKE EXECUTE ON FUNCTION workhorse.channel FROM PUBLIC")
    assert "EXECUTE on channel" in findings(console)["rights"]


@pytest.mark.faults
def test_a_role_that_has_hardly_a_connection_left_is_named(site, app):
    url = new_role(site, DATA_RIGHTS)
    site.query(f"ALTER ROLE {connection_parameters(url)['user']} CONNECTION LIMIT 2")
    assert findings(console_at(site, url)).keys() == {"connections"}


@pytest.mark.parametrize(("table", "mode"), [("message", "ACCESS EXCLUSIVE"), ("result", "SHARE")])
def test_a_lock_is_named_with_its_holder(site, console, table, mode):
    with psycopg.connect(libpq_url(site.url), application_name="backup") as holder:
        holder.execute(f"LOCK workhorse.{table} IN {mode} MODE")
        expected = f"Process {holder.info.backend_pid} (role postgres, application backup) has locked {table}"
        assert expected in findings(console)["locked"]
        if table == "message":
            assert "lock timeout" in console("status", code=3)


@pytest.mark.faults
def test_a_request_for_a_lock_that_all_others_queue_behind_is_named(site, console):
    waiter = threading.Thread(target=site.query, args=["BEGIN; LOCK workhorse.message; COMMIT"])
    with psycopg.connect(libpq_url(site.url)) as reader:
        reader.execute("SELECT FROM workhorse.message")
        waiter.start()
        wait_until(lambda: site.query("SELECT FROM pg_locks WHERE NOT granted"))
        assert (
            f"waits behind process {reader.info.backend_pid} to lock message" in findings(console)["locked"]
        )
    waiter.join()


def test_a_lease_whose_worker_takes_nothing_is_named_and_so_are_the_claims_of_a_lost_one(site, app, console):
    pretend_worker(site, "ann", ["celery"], {"echo": None})
    app.tasks["echo"].delay()
    assert "Its workers are live, but take nothing." in findings(console)["stalled"]
    site.query("UPDATE workhorse.message SET consumer = (SELECT id FROM workhorse.consumer)")
    site.query("UPDATE workhorse.consumer SET expires_at = now()")
    assert findings(console).keys() == {"no_consumer"}


@pytest.mark.faults
def test_a_stalled_standby_is_named(tmp_path):
    with own_site(tmp_path) as site:
        with stalled_standby(site):
            assert "synchronous standby (stalled)" in findings(url_only(site))["standby_stalled"]
        assert (url_only(site)("doctor"), site.count("message")) == (WELL, 0)


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=150m", "tmpfs", folder], capture_output=True
        )
        if done.returncode:
            pytest.skip("Left out. Filling a disk needs the right to mount a tmpfs; run this test as root.")
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", folder], check=True)


@pytest.mark.faults
def test_a_full_disk_is_named(tmp_path, small_disk):
    with own_site(tmp_path, small_disk / "data") as site:
        console, filler = url_only(site), small_disk / "filler"
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        assert "No space left" in findings(console)["disk_full"]
        app = site.app(task_publish_retry=False)
        with pytest.raises(Exception, match="No space left"):
            [app.send_task("echo", ["x" * 3000]) for _ in range(100)]
        assert "No space left" in str(findings(console))
        filler.unlink()
        site.query("DELETE FROM workhorse.message")
        assert console("doctor") == WELL


@pytest.mark.faults
def test_a_worker_that_is_stopped_or_whose_task_hangs_is_named_and_a_busy_one_is_not(site, monkeypatch):
    monkeypatch.setattr(stall_check, "_BUSY_SECONDS", 2)
    site.settings["broker_transport_options"] = {"lease_seconds": 120}
    worker = site.worker(__name__, "--pool=solo")
    sleep, console = site.app(__name__).tasks["sleep"], url_only(site)
    worker.signal_all(signal.SIGSTOP)
    sleep.delay(0.5)
    copy_messages(site, 1000)
    assert "take nothing" in findings(console)["stalled"]

    worker.signal_all(signal.SIGCONT)
    wait_until(lambda: site.count("attempt") > 6)
    assert console("doctor") == WELL

    hanging = sleep.apply_async([600], priority=9)
    wait_until(
        lambda: site.count("message WHERE task_id = %s AND started_at < now() - interval '2 s'", hanging.id)
    )
    assert "the longest, sleep, has run for" in findings(console)["stalled"]


@pytest.mark.faults
def test_messages_whose_rows_are_locked_are_named(site):
    site.app(__name__).tasks["sleep"].delay(0)
    with psycopg.connect(libpq_url(site.url)) as holder:
        holder.execute("SELECT FROM workhorse.message FOR UPDATE")
        site.worker(__name__, "--pool=solo")
        assert findings(url_only(site)).keys() == {"stalled"}
    assert url_only(site)("doctor") == WELL


@pytest.mark.faults
def test_tasks_that_a_limit_holds_back_are_no_trouble_but_those_that_it_lets_through_must_move(site):
    site.settings["broker_transport_options"] = {"lease_seconds": 120}
    worker, console = site.worker(__name__, "--pool=solo"), url_only(site)
    hourly = site.app(__name__).tasks["hourly"]
    worker.signal_all(signal.SIGSTOP)
    first, _ = hourly.delay(), hourly.delay()
    assert findings(console).keys() == {"stalled"}
    worker.signal_all(signal.SIGCONT)
    first.get(timeout=60)
    assert (console("doctor"), site.count("message WHERE task = 'hourly'")) == (WELL, 1)


@pytest.mark.faults
def test_a_task_that_hangs_in_the_only_slot_of_a_limit_is_named(site, monkeypatch):
    site.worker(__name__)
    alone, console = site.app(__name__).tasks["alone"], url_only(site)
    hanging, _ = alone.delay(600), alone.delay(0)
    wait_until(lambda: site.count("message WHERE started_at < now() - interval '1 s'"))
    assert console("doctor") == WELL
    monkeypatch.setattr(stall_check, "_BUSY_SECONDS", 0.5)
    assert f"limit alone, whose oldest slot is held by alone[{hanging.id}]" in findings(console)["stalled"]
    assert site.query("SELECT wait_seconds FROM workhorse.queues_view") == [(0,)]


def test_a_task_whose_limit_is_not_full_counts_towards_its_queues_wait(site):
    site.app(__name__).tasks["alone"].delay(0)
    site.query("UPDATE workhorse.message SET enqueued_at = now() - interval '1 hour'")
    (queue,) = url_only(site).json("queues", "list")["queues"]
    assert (queue["blocked"], round(queue["wait_seconds"] / 3600)) == (1, 1)
