import contextlib
import http.client
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import celery
import click
import psutil
import pytest
from celery.bin.celery import celery as root

from tests.support import accepts, free_port, wait_until
from tests.system.faults.servers import Proxy

MODULE = "tests.system.probes.tasks"

# With so short a lease, a loop has stalled after ten seconds.
SHORT_LEASE = {"lease_seconds": 10}
LONGER_THAN_A_STALL = 12

POOLS = {pool: {} for pool in ("prefork", "solo", "threads", "gevent", "eventlet")}
if celery.VERSION >= (5, 7):
    POOLS["prefork-spawned"] = {"worker_pool_start_method": "spawn"}

SCHEDULERS = ["celery.beat:PersistentScheduler", "celery_workhorse.beat:Scheduler"]


def probed(start, *arguments, **settings):
    port = free_port()
    process = start(MODULE, f"--probe=127.0.0.1:{port}", *arguments, wait=False, **settings)
    process.port = port
    wait_until(lambda: accepts(port) or not process.alive, 90, what="the probe's port")
    assert process.alive, process.log
    return process


def ask(process, path, method="GET"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", process.port, timeout=10)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        assert (response.getheaders(), response.read()) == ([("Content-Length", "0")], b"")
        return response.status


def answers(processes):
    return {name: (ask(one, "/livez"), ask(one, "/readyz")) for name, one in processes.items()}


def come_to(processes, live, ready):
    with contextlib.suppress(AssertionError):
        wait_until(lambda: set(answers(processes).values()) == {(live, ready)}, 60)
    assert answers(processes) == dict.fromkeys(processes, (live, ready))


def stay_at(processes, live, ready):
    until = time.monotonic() + LONGER_THAN_A_STALL
    while time.monotonic() < until:
        assert answers(processes) == dict.fromkeys(processes, (live, ready))
        time.sleep(0.25)


@contextlib.contextmanager
def holding(site, *names):
    """Yields a function that waits until each of them has been reached."""
    paths = [site.folder / name for name in names]
    for path in paths:
        path.touch()
    yield lambda: wait_until(
        lambda: all(path.with_name(f"{path.name}.reached").exists() for path in paths), 60
    )
    for path in paths:
        path.unlink()


def worker_on_each_pool(site):
    """They run side by side, so that the tests wait only once for what must not happen."""
    site.settings["broker_transport_options"] = SHORT_LEASE
    workers = {
        name: probed(site.worker, f"--pool={name.partition('-')[0]}", f"--queues={name}", "-c1", **settings)
        for name, settings in POOLS.items()
    }
    come_to(workers, 200, 200)
    return workers


def send_to_each(app, workers, prefix):
    return [app.send_task("held", [f"{prefix}-{name}"], queue=name) for name in workers]


def test_an_app_with_only_the_url_is_ready_from_consuming_until_sigterm(site):
    with holding(site, "start") as reached:
        worker = probed(site.worker)
        reached()
        assert (ask(worker, "/livez"), ask(worker, "/readyz")) == (200, 503)
    come_to({"worker": worker}, 200, 200)
    assert (ask(worker, "/readyz?verbose", "HEAD"), ask(worker, "/"), ask(worker, "/livez", "POST")) == (
        200,
        404,
        501,
    )

    with contextlib.ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(("127.0.0.1", worker.port))) for _ in range(50)
        ]
        silent[-1].sendall(b"\x16\x03\x01 not HTTP at all\r\n\r\n")
        assert silent[-1].recv(100).startswith(b"HTTP/1.0 400 ")
        assert ask(worker, "/readyz") == 200

    with holding(site, "task") as reached:
        result = site.app().send_task("held", ["task"])
        reached()
        worker.popen.terminate()
        come_to({"worker": worker}, 200, 503)
    assert (worker.popen.wait(30), result.get(30)) == (0, "task")
    assert "Traceback" not in worker.wait_for_log("Warm shutdown")


@pytest.mark.faults
def test_no_child_keeps_the_socket(site):
    worker = probed(site.worker, "--max-tasks-per-child=1", "--beat", f"--schedule={site.folder / 'beat'}")
    come_to({"worker": worker}, 200, 200)
    main = psutil.Process(worker.pid)

    def has_port(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(one.laddr.port == worker.port for one in process.net_connections("tcp"))

    def keep_connecting():
        while not done.wait(0.001):
            socket.create_connection(("127.0.0.1", worker.port)).close()

    done, app = threading.Event(), site.app()
    with ThreadPoolExecutor() as executor, socket.create_connection(("127.0.0.1", worker.port)) as client:
        client.sendall(b"GET /livez HTTP/1.0\r\n")
        # Some arrive just as the worker forks.
        connecting = executor.submit(keep_connecting)
        try:
            for _ in range(8):
                before = set(main.children())
                app.send_task("held", ["nothing"]).get(30)
                wait_until(lambda before=before: set(main.children()) - before, what="a new child")
                wait_until(lambda: not any(map(has_port, main.children())), what="the children to close it")
        finally:
            done.set()
        connecting.result()
    assert has_port(main)


@pytest.mark.parametrize("command", ["worker", "beat"])
def test_a_taken_address_or_another_broker_stops_the_start(site, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = site.celery(MODULE, command, f"--probe=127.0.0.1:{port}")
    assert done.returncode == 2
    assert f"cannot listen on '127.0.0.1', port {port}: Address already in use" in done.stderr

    arguments = [f"--probe=127.0.0.1:{port}", f"--schedule={site.folder / 'beat'}"]
    done = site.celery(MODULE, command, *arguments, broker_url="memory://", result_backend=None)
    assert done.returncode == 1
    assert "--probe needs a workhorse:// broker, but the broker is memory" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "address", ["", "8080", ":8080", "localhost", "localhost:0", "localhost:65536", "::1:80", "a..b:1", "é:1"]
)
def test_a_bad_address_is_wrong_usage(address):
    with pytest.raises(click.BadParameter, match="must be HOST:PORT"):
        root.commands["worker"].make_context("worker", ["--probe", address])


def test_an_app_that_has_an_option_of_that_name_keeps_it(site):
    worker = site.worker(MODULE, "--pool=solo", "--probe=mine", test_own_option=True)
    assert "own option: mine" in worker.log


@pytest.mark.faults
@pytest.mark.timeout(300)
def test_livez_fails_on_a_stalled_loop_and_passes_through_a_long_task_an_outage_and_a_drain(own_site, server):
    site = own_site
    workers = worker_on_each_pool(site)
    app = site.app()

    with holding(site, *(f"stall-{name}.loop" for name in workers)) as reached:
        send_to_each(app, workers, "stall")
        reached()
        come_to(workers, 503, 503)
    come_to(workers, 200, 200)

    server.stop()
    come_to(workers, 200, 503)
    stay_at(workers, 200, 503)
    server.start()
    come_to(workers, 200, 200)

    with holding(site, *(f"long-{name}" for name in workers)) as reached:
        results = send_to_each(app, workers, "long")
        reached()
        stay_at(workers, 200, 200)
        # Also where the task keeps the loop from noticing.
        server.stop()
        come_to(workers, 200, 503)
        server.start()
        come_to(workers, 200, 200)
        for worker in workers.values():
            worker.popen.send_signal(signal.SIGTERM)
        come_to(workers, 200, 503)
        stay_at(workers, 200, 503)
    assert {name: worker.popen.wait(60) for name, worker in workers.items()} == dict.fromkeys(workers, 0)
    assert [result.get(30) for result in results] == [f"long-{name}" for name in workers]


@pytest.mark.faults
def test_a_worker_that_starts_in_an_outage_is_live_and_not_ready(own_site, server):
    server.stop()
    worker = probed(own_site.worker)
    worker.wait_for_log("Cannot connect")
    assert answers({"worker": worker}) == {"worker": (200, 503)}
    server.start()
    come_to({"worker": worker}, 200, 200)


@pytest.mark.faults
def test_a_beat_fails_livez_only_on_a_stalled_tick_and_readyz_in_an_outage(own_site, server):
    site = own_site
    site.settings["broker_transport_options"] = SHORT_LEASE
    often = {"often": {"task": "held", "args": ["nothing"], "schedule": 1}}
    beats = {one: probed(site.beat, f"--scheduler={one}", beat_schedule=often) for one in SCHEDULERS}
    asleep = {"asleep": probed(site.beat)}
    come_to(beats | asleep, 200, 200)

    with holding(site, "send"):
        come_to(beats, 503, 503)
        assert answers(asleep) == {"asleep": (200, 200)}
    come_to(beats, 200, 200)

    beats |= asleep
    server.stop()
    come_to(beats, 200, 503)
    stay_at(beats, 200, 503)
    server.start()
    come_to(beats, 200, 200)
    assert [beat.stop() for beat in beats.values()] == [0, 0, 0]


@pytest.mark.faults
def test_a_server_that_falls_silent_fails_only_readyz(own_site, server):
    site = own_site
    with contextlib.closing(Proxy(server)) as proxy:
        url = proxy.url("site")
        site.settings.update(broker_url=url, result_backend=url, broker_transport_options=SHORT_LEASE)
        processes = {pool: probed(site.worker, f"--pool={pool}", "-c1") for pool in ("prefork", "gevent")}
        processes["beat"] = probed(site.beat, f"--scheduler={SCHEDULERS[1]}", "--max-interval=1")
        come_to(processes, 200, 200)
        proxy.fall_silent()

        def have_noticed():
            now = set(answers(processes).values())
            assert {live for live, _ in now} == {200}
            return now == {(200, 503)}

        wait_until(have_noticed)
        stay_at(processes, 200, 503)
        proxy.resume()
        come_to(processes, 200, 200)
