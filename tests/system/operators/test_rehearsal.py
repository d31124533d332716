"""A release's whole life under steady load, by the manual's own commands."""

import collections
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support import wait_until
from tests.support.operating import Console
from tests.system.operators.releases import MODULE, received

TASKS = ("mail.send", "mail.log")


class Producer:
    """Sends calls, delayed calls and chains with the code in ``app``, each under a name of its own."""

    def __init__(self, app):
        self.app = app
        self.names = []
        self._sending = threading.Lock()
        self._stop = threading.Event()

    def deploy(self, app):
        with self._sending:
            self.app = app

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(1) as threads:
            done = threads.submit(self._run)
            try:
                yield
            finally:
                self._stop.set()
        done.result()

    def _run(self):
        for number in itertools.count():
            if self._stop.wait(0.08):
                return
            with self._sending:
                send, log = (self.app.tasks[task] for task in TASKS)
                names = [f"{kind} {number}" for kind in ("now", "later", "first", "step", "last")]
                send.delay(names[0])
                send.apply_async([names[1]], countdown=2)
                (send.s(names[2]) | log.s(names[3]) | send.si(names[4])).delay()
                self.names += names


def runs(site):
    """The name and the release of each run. The releases call their arguments differently."""
    releases = {"to": 1, "tag": 1, "recipient": 2, "label": 2}
    return [
        (call[key], release) for call in received(site) for key, release in releases.items() if key in call
    ]


def test_a_version_is_rolled_out_and_back_and_out_again_and_the_old_one_retired(site):
    one, two, retired = (site.app(MODULE, release=name) for name in ("one", "two", "dropped"))
    producer = Producer(one)

    def contracts(app, *words):
        return Console(app)("contracts", *words)

    def worker(release):
        return site.worker(MODULE, "--loglevel=WARNING", release=release)

    def wait_for_runs_on(release):
        goal = [on for _, on in runs(site)].count(release) + 40
        wait_until(lambda: [on for _, on in runs(site)].count(release) >= goal, 60)

    def first_versions():
        return [contract["versions"][0] for contract in Console(two).json("contracts", "list")["contracts"]]

    old = worker("one")
    with producer.running():
        wait_for_runs_on(1)

        # Version 2 beside version 1. The producer comes first, so its calls must wait.
        assert "Safe to deploy" in contracts(two, "check")
        producer.deploy(two)
        wait_until(lambda: site.count("tasks_view WHERE state = 'blocked'"))
        new = worker("two")
        wait_for_runs_on(2)

        # Back again. The second round takes what release 2 has sent until it stopped.
        for task in TASKS:
            site.celery(MODULE, "workhorse", "contracts", "rollback", task, "--to", 1, release="two")
        assert site.count("contract_policy WHERE pinned = '1'") == 2
        producer.deploy(one)
        assert new.stop() == 0
        for task in reversed(TASKS):
            contracts(two, "rollback", task, "--to", 1)
        assert site.count("audit WHERE action = 'downgrade'")
        assert "Safe to deploy" in contracts(one, "check")
        wait_for_runs_on(1)
        assert Console(one).json("status")["blocked"] == []

        # Out again.
        new = worker("two")
        for task in TASKS:
            contracts(two, "unpin", task)
        producer.deploy(two)
        assert old.stop() == 0
        wait_for_runs_on(2)

        # Version 1 is retired, once a day has passed since its last call.
        wait_until(lambda: not any(use["total"] for use in first_versions()), 60)
        assert all("within the last day" in use["needed_because"] for use in first_versions())
        wait_until(
            lambda: (
                site.internal("SELECT workhorse.count_attempts()")
                and not site.count("uncounted_attempt WHERE contract_version = '1'")
            )
        )
        site.query(
            "UPDATE workhorse.attempt_total SET minute = minute - interval '1 day' "
            "WHERE contract_version = '1'"
        )
        assert all(use["safe_to_retire"] for use in first_versions())
        assert "Safe to deploy" in contracts(retired, "check")
        producer.deploy(retired)
        worker("dropped")
        assert new.stop() == 0
        for task in TASKS:
            contracts(retired, "forget", task, 1)
        wait_for_runs_on(2)

    wait_until(lambda: site.count("tasks_view") == 0, 60)
    assert collections.Counter(name for name, _ in runs(site)) == dict.fromkeys(producer.names, 1)
    assert site.query("SELECT DISTINCT outcome FROM workhorse.attempts_view") == [("succeeded",)]
    assert site.count("dead_letter") == 0
