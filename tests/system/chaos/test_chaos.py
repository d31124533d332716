"""Tasks of each kind, chains and chords, sent and run while workers and the server are being killed.

The seed fixes the load and the order, victims and lengths of the faults. The scheduler does the rest.
CHAOS_SEED and CHAOS_ROUNDS change the seed and the size. Each round has one fault.

Each run of a task is recorded in a file, and each enqueue by a trigger. The test requires that:

- every message ends exactly once, and no follow-up is enqueued twice;
- no early-ack task starts twice, and none is a dead letter without having been given to a process;
- every write under ``finish_on``, and every batch that checkpoints under ``publish_on``, is there exactly
  once;
- each task that hangs is ended by its time limit, and no other is;
- no unique key or slot is held at the end.
"""

import collections
import contextlib
import functools
import itertools
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_workhorse.db.database import Database
from tests.support import wait_until
from tests.system.chaos.fault_injection import FAULTS, FaultInjector
from tests.system.chaos.producer import CHECKPOINTING, Producer
from tests.system.chaos.tasks import (
    BATCHES,
    LINE_BYTES,
    MODULE,
    given_file,
    order_file,
    saved_file,
    trace_file,
)
from tests.system.faults.servers import SteppingServer
from tests.system.flow.tasks import held_keys, wait_until_no_slot_is_held

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(3600)]

SEED = int(os.environ.get("CHAOS_SEED", "1"))
ROUNDS = int(os.environ.get("CHAOS_ROUNDS", "100"))
TASKS_PER_ROUND = 2000
LEASE_SECONDS = 5

# In the transaction of the insert itself, so that it counts exactly the enqueues that were committed.
AUDIT = """
CREATE TABLE ledger (task_id text, cents integer);
CREATE TABLE exported (task_id text, batch integer);
CREATE TABLE enqueued (task_id text, attempt integer, message_id bigint);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO public.enqueued
        VALUES (NEW.task_id, (NEW.envelope::json #>> '{headers,retries}')::int + 1, NEW.id);
        RETURN NULL;
    END $$;
CREATE TRIGGER audit AFTER INSERT ON workhorse.message FOR EACH ROW WHEN (NEW.task IS NOT NULL)
    EXECUTE FUNCTION audit();
"""


@pytest.fixture
def server():
    with SteppingServer() as server:
        yield server
        Database.close_all()


def run(site, server, capsys, faults):
    """Checks the promises, and returns the numbers of repeated runs and of lost tasks."""
    site.settings["broker_transport_options"] = {"lease_seconds": LEASE_SECONDS}
    dice, traces = random.Random(SEED), trace_file(site.folder)
    traces.touch()
    producer = Producer(site.app(MODULE), SEED)
    inflicted, started = collections.Counter(), time.monotonic()
    with (
        contextlib.closing(FaultInjector(site, server, dice, LEASE_SECONDS)) as injector,
        ThreadPoolExecutor(1) as sender,
    ):
        site.query(AUDIT)
        for number, fault in enumerate(faults):
            # Each fault lands when the workers are part of the way through a round, and little is behind.
            mark = (0.98 * number + dice.uniform(0.1, 0.5)) * TASKS_PER_ROUND * LINE_BYTES
            sending = sender.submit(producer.send_round, TASKS_PER_ROUND)
            wait_until(functools.partial(has_progressed, traces, mark, sending), 300, what="progress")
            if fault:
                wait_until(lambda fault=fault: getattr(injector, fault)() is not False, 120, what=fault)
                inflicted[fault] += 1
            sending.result()
    wait_until_drained(site)
    assert {worker.alive for worker in injector.workers} == {True}

    runs = collections.Counter(traces.read_text().split())
    repeats = runs.total() - len(runs)
    lost = dict(site.query("SELECT task_id, reason FROM workhorse.dead_letter"))
    assert lost.keys() - set(given_file(site.folder).read_text().split()) == set()
    for task_id in check_time_limits(site, producer):
        del lost[task_id]
    with capsys.disabled():
        print(
            f"\nSeed {SEED}, {time.monotonic() - started:.0f} s, "
            f"{inflicted.total()} faults {dict(inflicted)}\n"
            f"Accepted: {len(producer.accepted)} tasks, with {len(producer.chains)} chains. "
            f"Refused calls: {len(producer.refused)}. Repeats of unique tasks: {producer.duplicates}. "
            f"Runs: {runs.total()}, of which repeats: {repeats}. "
            f"Dead letters: {dict(collections.Counter(lost.values()))}. "
            f"Interrupted: {site.count('attempt WHERE outcome = %s', 'interrupted')}. "
            f"Batches: {site.query('SELECT count(*) FROM exported')[0][0]}. "
            f"Credits: {site.query('SELECT count(*), sum(cents) FROM ledger')[0]}."
        )
    assert len(producer.accepted) == len(faults) * TASKS_PER_ROUND
    check_endings(site, producer, runs, lost)
    check_checkpoints(site, producer, lost)
    check_order(site, producer)
    assert producer.duplicates > 0
    assert held_keys(site) == 0
    wait_until_no_slot_is_held(site)
    return repeats, len(lost)


def has_progressed(traces, mark, sending):
    if sending.done():
        sending.result()
    return traces.stat().st_size >= mark


def check_time_limits(site, producer):
    """Each task that hangs is ended by its limit, and no other is. Returns their ids."""
    ended = site.query("SELECT task_id FROM workhorse.dead_letters_view WHERE error_type LIKE '%TimeLimit%'")
    enqueued = {task_id for (task_id,) in site.query("SELECT task_id FROM enqueued")}
    hanging = {task_id for task_id in enqueued if producer.signed[task_id][0] == "hangs"}
    assert {task_id for (task_id,) in ended} == hanging != set()
    return hanging


def check_endings(site, producer, runs, lost):
    def named(name, ids):
        return [task_id for task_id in ids if producer.signed[task_id][0].startswith(name)]

    enqueued = collections.Counter(site.query("SELECT task_id, attempt FROM enqueued"))
    attempts = site.query("SELECT task_id, attempt, outcome FROM workhorse.attempts_view")
    # A late-ack run that was lost or handed back is an attempt too, but its message goes on.
    ended = collections.Counter(
        (task_id, attempt)
        for task_id, attempt, outcome in attempts
        if outcome not in ("worker_lost", "requeued", "interrupted")
        or (task_id in lost and outcome == "worker_lost")
    )
    assert [key for key, count in enqueued.items() if count > 1] == []
    assert (enqueued - ended, ended - enqueued) == ({}, {})
    assert site.query("SELECT sum(attempts) FROM workhorse.stats_view") == [(len(attempts),)]
    assert [task_id for task_id in named("early", runs) if runs[task_id] > 1] == []

    # Only a task with early ack can be lost, and it takes the rest of its chain with it.
    assert set(lost.values()) <= {"worker_lost", "killed_worker"}
    assert named(("early", *CHECKPOINTING), lost) == list(lost)
    failed = {*lost, *(ids[n] for ids in producer.chains for n in (1, 2) if lost.keys() & ids[:n])}
    failed.update(named("hangs", producer.accepted))
    rows = site.query("SELECT task_id, state, meta FROM workhorse.result WHERE state IS NOT NULL")
    stored = {key: json.loads(meta)["result"] if state == "SUCCESS" else state for key, state, meta in rows}
    expected = {key: "FAILURE" if key in failed else producer.signed[key][1] for key in producer.accepted}
    assert {key: stored.get(key) for key, value in expected.items() if stored.get(key) != value} == {}
    assert producer.accepted - failed <= runs.keys()

    credits = named("credit", {task_id for task_id, _ in enqueued})
    ledger = collections.Counter(site.query("SELECT task_id, cents FROM ledger"))
    due = collections.Counter((task_id, producer.signed[task_id][1]) for task_id in credits)
    assert (bool(due), ledger - due, due - ledger) == (True, {}, {})
    assert site.count("finish_record") == site.count("chord_part WHERE group_id NOT LIKE 'failed:%'") == 0


def check_checkpoints(site, producer, lost):
    """A task is lost only before its first checkpoint, and never goes back behind one."""
    ended = {task_id for (task_id,) in site.query("SELECT task_id FROM enqueued")} - lost.keys()
    exports = [task_id for task_id in ended if producer.signed[task_id][0] == "export"]
    written = collections.Counter(site.query("SELECT task_id, batch FROM exported"))
    due = collections.Counter((task_id, batch + 1) for task_id in exports for batch in range(BATCHES))
    assert (bool(due), written - due, due - written) == (True, {}, {})

    saved = collections.Counter(saved_file(site.folder).read_text().splitlines())
    assert max(saved.values()) == 1
    assert lost.keys().isdisjoint(line.split()[0] for line in saved)


def check_order(site, producer):
    """The calls of each key began in the order of their enqueue, and none came between another's attempts."""
    rows = site.query("SELECT task_id, message_id FROM enqueued WHERE attempt = 1")
    place = {task_id: number for task_id, number in rows if producer.signed[task_id][0] == "ordered"}
    # An ending enqueues a chain's next step, and its transaction can overlap the producer's.
    later_steps = {task_id for ids in [*producer.chains, *producer.refused] for task_id in ids[1:]}
    began = collections.defaultdict(list)
    for task_id in order_file(site.folder).read_text().split():
        began[producer.signed[task_id][1]].append(task_id)
    assert {task_id for ids in began.values() for task_id in ids} == place.keys() != set()
    for ids in began.values():
        calls = [task_id for task_id, _ in itertools.groupby(ids)]
        assert len(calls) == len(set(calls))
        places = [place[task_id] for task_id in calls if task_id not in later_steps]
        assert places == sorted(places)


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


def test_every_task_has_one_ending_and_every_write_happens_once(own_site, server, capsys):
    faults = [FAULTS[number % len(FAULTS)] for number in range(ROUNDS)]
    random.Random(SEED).shuffle(faults)
    run(own_site, server, capsys, faults)


def test_with_no_faults_nothing_runs_twice_and_nothing_is_lost(own_site, server, capsys):
    assert run(own_site, server, capsys, [None] * 10) == (0, 0)
