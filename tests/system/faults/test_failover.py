"""Patroni replaces a primary that is gone, while tasks are being sent and run."""

import collections
import contextlib
import itertools
import threading

import pytest
from celery import chord
from kombu.exceptions import OperationalError

from celery_workhorse import ConnectionLost
from tests.support import wait_until
from tests.support.site import Site
from tests.system.broker.tasks import open_gate, runs
from tests.system.faults.helpers import wait_for_pong, wait_until_empty
from tests.system.faults.patroni import cluster
from tests.system.faults.servers import commits_waiting_for_standby, pgbouncer
from tests.system.faults.tasks import MODULE

pytestmark = [pytest.mark.faults, pytest.mark.timeout(400)]

# Shorter than the failover, so that every lease is overdue when the new primary opens.
LEASE_SECONDS = 10

KINDS = ("early", "late", "chain", "chord")


class Load(threading.Thread):
    """Sends one kind of call, each with a number of its own, and remembers those that were accepted."""

    def __init__(self, app, kind):
        super().__init__(daemon=True)
        self.kind, self.accepted, self.stopping = kind, {}, threading.Event()
        self._early, self._late = app.tasks["note"], app.tasks["note_acked_late"]

    def _call(self, number):
        if self.kind == "chord":
            members = [self._late.si("member", number) for _ in range(3)]
            return chord(members, self._early.si("chord", number))
        if self.kind == "chain":
            return self._late.si("step", number) | self._early.si("chain", number)
        return (self._early if self.kind == "early" else self._late).si(self.kind, number)

    def run(self):
        for number in itertools.count():
            if self.stopping.wait(0.05 if self.kind in ("early", "late") else 0.2):
                return
            with contextlib.suppress(OperationalError, ConnectionLost):
                self.accepted[number] = self._call(number).delay()


def wait_for_more(loads, site):
    for load, before in [(load, len(load.accepted)) for load in loads]:
        wait_until(lambda load=load, before=before: len(load.accepted) > before + 15, 90, what=load.kind)
        newest = str(max(load.accepted.copy()))
        wait_until(lambda load=load, newest=newest: newest in runs(site, load.kind), 90, what=load.kind)


@pytest.fixture
def nodes(tmp_path):
    with cluster(tmp_path) as nodes:
        yield nodes


@pytest.fixture(params=["direct", "pgbouncer"])
def site(request, nodes, tmp_path):
    """Its URL lists both servers, or the PgBouncer that stands before each."""
    nodes[0].create_database("site")
    with contextlib.ExitStack() as stack:
        addresses = [node.address for node in nodes]
        if request.param == "pgbouncer":
            urls = [stack.enter_context(pgbouncer(node, "site", pool_size=20)) for node in nodes]
            addresses = [url.partition("@")[2].partition("/")[0] for url in urls]
        url = f"workhorse://postgres@{','.join(addresses)}/site"
        site = Site(url, tmp_path, broker_transport_options={"lease_seconds": LEASE_SECONDS})
        yield stack.enter_context(contextlib.closing(site))


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_failover_under_load_loses_no_task_and_no_worker(nodes, site, fault):
    old, new = nodes
    workers = [site.worker(MODULE, f"--pool={pool}", "--concurrency=3") for pool in ("prefork", "gevent")]
    app = site.app(MODULE)
    ends_meanwhile, ends_later = app.tasks["gated"].delay("meanwhile"), app.tasks["gated"].delay("later")
    wait_until(lambda: runs(site, "meanwhile") and runs(site, "later"))
    loads = [Load(app, kind) for kind in KINDS]
    with contextlib.ExitStack() as stack:
        for load in loads:
            load.start()
            stack.callback(load.join)
            stack.callback(load.stopping.set)
        wait_for_more(loads, site)

        # So the new primary lacks whatever did not wait for it.
        old.stall_replication()
        wait_until(lambda: commits_waiting_for_standby(site) >= len(loads))
        old.stop() if fault == "killed" else old.freeze()
        open_gate(site, "meanwhile")
        wait_until(new.is_primary, 90, what="the failover")
        site.url = new.url("site")
        wait_for_more(loads, site)

        # A frozen one takes itself for the primary at first.
        old.start() if fault == "killed" else old.thaw()
        wait_until(old.is_synchronous_standby, 120, what="the old primary to follow the new one")
        wait_for_more(loads, site)

    open_gate(site, "later")
    assert (ends_meanwhile.get(timeout=60), ends_later.get(timeout=60)) == ("meanwhile", "later")
    assert len(runs(site, "meanwhile")) == len(runs(site, "later")) == 1
    wait_until_empty(site, 60)
    assert site.query("SELECT task, reason FROM workhorse.dead_letter") == []
    for load in loads:
        assert {number: result.get(timeout=30) for number, result in load.accepted.items()} == {
            number: number for number in load.accepted
        }
        counts = collections.Counter(map(int, runs(site, load.kind)))
        assert counts.keys() >= load.accepted.keys()
        assert load.kind == "late" or set(counts.values()) == {1}
        print(f"{load.kind}: {len(load.accepted)} accepted, {counts.total() - len(counts)} ran again")
    for worker in workers:
        wait_for_pong(app, worker)
    # Each worker by itself still takes tasks.
    for worker in workers:
        app.control.add_consumer(worker.hostname, destination=[worker.hostname])
        assert app.tasks["add"].apply_async([1, 2], queue=worker.hostname).get(timeout=30) == 3
        assert worker.stop() == 0
