"""A task that is ended from outside keeps its slot for as long as its function runs."""

import os
import signal
import time

import pytest

from tests.support import wait_until
from tests.system.flow.tasks import MODULE, most_at_once, open_gate, runs

LEASE_SECONDS = 3


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.worker(MODULE, broker_transport_options={"lease_seconds": LEASE_SECONDS})
    return shared_site.app(MODULE)


def start_two(site, app, key, **options):
    first = app.tasks["one"].apply_async((key, "first", f"clean up:{key}"), **options)
    wait_until(lambda: runs(site, key=key))
    return first, app.tasks["one"].delay(key, "next")


def test_a_terminated_task_keeps_its_slot_while_it_cleans_up_for_longer_than_a_lease(shared_site, app):
    first, following = start_two(shared_site, app, "cleans up")
    first.revoke(terminate=True, signal="SIGUSR1")
    wait_until(lambda: first.state == "REVOKED")
    revoked_at = time.monotonic()
    wait_until(lambda: following.ready() or time.monotonic() > revoked_at + LEASE_SECONDS + 1)
    open_gate(shared_site, "cleans up")
    assert following.get(timeout=60) == "next"
    assert most_at_once(runs(shared_site, key="cleans up")) == 1
    assert first.state == "REVOKED"


def test_the_slot_is_free_once_the_process_is_gone(shared_site, app):
    first, following = start_two(shared_site, app, "killed")
    first.revoke(terminate=True, signal="SIGUSR1")
    wait_until(lambda: first.state == "REVOKED")
    killed_at = time.time()
    os.kill(runs(shared_site, key="killed")[0].pid, signal.SIGKILL)
    assert following.get(timeout=60) == "next"
    assert runs(shared_site, key="killed")[1].began > killed_at


def test_a_hard_time_limit_frees_the_slot(shared_site, app):
    first, following = start_two(shared_site, app, "too slow", time_limit=0.5)
    assert (following.get(timeout=60), first.state) == ("next", "FAILURE")


@pytest.mark.faults
def test_the_slot_comes_back_if_the_worker_dies_meanwhile(site):
    site.settings["broker_transport_options"] = {"lease_seconds": LEASE_SECONDS}
    worker = site.worker(MODULE)
    first, following = start_two(site, site.app(MODULE), "key")
    first.revoke(terminate=True, signal="SIGUSR1")
    wait_until(lambda: first.state == "REVOKED")
    worker.kill()
    site.worker(MODULE)
    assert following.get(timeout=60) == "next"
