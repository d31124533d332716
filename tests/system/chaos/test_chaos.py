"""Late-ack tasks and chords, sent and run while workers and the server are being killed.

The seed fixes the load and the order, victims and lengths of the faults. The scheduler does the rest.
CHAOS_SEED and CHAOS_TASKS change the seed and the size.
"""

import collections
import contextlib
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chord, group
from kombu.exceptions import OperationalError

from celery_workhorse.embedded import Server
from celery_workhorse.store.errors import ConnectionLost
from tests.support import wait_until
from tests.support.site import Site
from tests.system.chaos.fault_injection import FAULTS, FaultInjector
from tests.system.chaos.tasks import LINE_BYTES, MODULE, trace_file

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(3600)]

SEED = int(os.environ.get("CHAOS_SEED", "1"))
TASKS = int(os.environ.get("CHAOS_TASKS", "50000"))
ROUNDS = 40
CHORDS_PER_ROUND = 5
MEMBERS = 10
LEASE_SECONDS = 5

# In the transaction of the insert itself, so that it counts exactly the enqueues that were committed.
AUDIT = """
CREATE TABLE enqueued_body (task_id text);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO public.enqueued_body VALUES (NEW.task_id); RETURN NULL; END $$;
CREATE TRIGGER audit AFTER INSERT ON workhorse.message FOR EACH ROW WHEN (NEW.task = 'body')
    EXECUTE FUNCTION audit();
"""


class Producer:
    """A call is accepted when it returns. One that raises is made again, under a new id."""

    def __init__(self, app):
        self._work, self._body = app.tasks["work"], app.tasks["body"]
        self._random = random.Random(SEED)
        self.tasks = {}
        self.chords = {}
        self.refusals = 0

    def send_round(self):
        """Half of the tasks at once, so that every prefetch is full when the fault lands; half one by one."""
        calls = [
            (len(self.tasks) + n, 0.2 if self._random.random() < 0.01 else 0) for n in range(TASKS // ROUNDS)
        ]
        together, apart = calls[::2], calls[1::2]
        results = self._insist(self._send_group, together).results
        self.tasks.update((result.id, value) for result, (value, _) in zip(results, together, strict=True))
        for share in range(CHORDS_PER_ROUND):
            values = [self._random.randrange(1000) for _ in range(MEMBERS)]
            members = [(value, self._random.choice([0, 0.05])) for value in values]
            self.chords[self._insist(self._send_chord, members).id] = values
            for value, seconds in apart[share::CHORDS_PER_ROUND]:
                self.tasks[self._insist(self._work.delay, value, seconds).id] = value

    def _send_group(self, calls):
        return group([self._work.s(*call) for call in calls]).delay()

    def _send_chord(self, calls):
        return chord([self._work.s(*call) for call in calls], self._body.s()).delay()

    def _insist(self, send, *arguments):
        give_up_at = time.monotonic() + 300
        while True:
            try:
                return send(*arguments)
            except (OperationalError, ConnectionLost):
                if time.monotonic() > give_up_at:
                    raise
                self.refusals += 1
                time.sleep(0.2)


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def site(server, tmp_path):
    settings = {"task_acks_late": True, "task_reject_on_worker_lost": True}
    with contextlib.closing(Site(server.create_database("chaos"), tmp_path, **settings)) as site:
        yield site


def run(site, server, capsys, faults, lease_seconds):
    """Checks the promises, and returns the number of repeated runs."""
    site.settings["broker_transport_options"] = {"lease_seconds": lease_seconds}
    dice, traces = random.Random(SEED), trace_file(site.folder)
    traces.touch()
    producer = Producer(site.app(MODULE))
    inflicted, started = collections.Counter(), time.monotonic()
    with (
        contextlib.closing(FaultInjector(site, server, dice, lease_seconds)) as injector,
        ThreadPoolExecutor(1) as sender,
    ):
        site.query(AUDIT)
        for fault in faults:
            # Each fault lands when the workers are part of the way through a round that is still being sent.
            mark = traces.stat().st_size + dice.uniform(0.1, 0.5) * TASKS / ROUNDS * LINE_BYTES
            sending = sender.submit(producer.send_round)
            wait_until(lambda mark=mark: traces.stat().st_size >= mark, 300, what="progress")
            if fault:
                wait_until(lambda fault=fault: getattr(injector, fault)() is not False, 120, what=fault)
                inflicted[fault] += 1
            sending.result()
    wait_until_drained(site)
    assert {worker.alive for worker in injector.workers} == {True}

    runs = collections.Counter(traces.read_text().split())
    repeats = runs.total() - len(runs)
    stored = {
        task_id: json.loads(meta)["result"]
        for task_id, meta in site.query("SELECT task_id, meta FROM workhorse.result WHERE state = 'SUCCESS'")
    }
    enqueued = collections.Counter(task_id for (task_id,) in site.query("SELECT * FROM enqueued_body"))
    expected = producer.tasks | producer.chords
    unfinished = [task_id for task_id, value in expected.items() if stored.get(task_id) != value]
    with capsys.disabled():
        print(
            f"\nSeed {SEED}, {time.monotonic() - started:.0f} s, "
            f"{inflicted.total()} faults {dict(inflicted)}\n"
            f"Accepted: {len(producer.tasks)} tasks, {len(producer.chords)} chords of {MEMBERS}. "
            f"Refused calls: {producer.refusals}. Unfinished: {len(unfinished)}.\n"
            f"Bodies enqueued once: {sum(enqueued[body] == 1 for body in producer.chords)}. "
            f"Runs: {runs.total()}, of which repeats: {repeats}."
        )
    assert (len(producer.tasks), len(producer.chords)) == (TASKS, ROUNDS * CHORDS_PER_ROUND)
    assert unfinished == []
    assert expected.keys() <= runs.keys()
    assert producer.chords.keys() <= enqueued.keys()
    assert set(enqueued.values()) == {1}
    assert site.query("SELECT task_id, reason, error FROM workhorse.dead_letter") == []
    return repeats


def wait_until_drained(site):
    """For as long as the queue keeps getting shorter."""
    left, shrank_at = None, time.monotonic()
    while now_left := site.count("message WHERE task IS NOT NULL"):
        if now_left != left:
            left, shrank_at = now_left, time.monotonic()
        assert time.monotonic() < shrank_at + 90, site.query(
            "SELECT m.task_id, m.losses, m.claimed_at, c.hostname, c.queues FROM workhorse.message m "
            "LEFT JOIN workhorse.consumer c ON c.id = m.consumer WHERE task IS NOT NULL LIMIT 10"
        )
        time.sleep(0.5)


def test_every_accepted_task_finishes_and_every_chord_body_is_enqueued_once(site, server, capsys):
    faults = list(FAULTS) * (ROUNDS // len(FAULTS))
    random.Random(SEED).shuffle(faults)
    run(site, server, capsys, faults, LEASE_SECONDS)


def test_with_no_faults_nothing_runs_twice(site, server, capsys):
    assert run(site, server, capsys, [None] * ROUNDS, LEASE_SECONDS) == 0
