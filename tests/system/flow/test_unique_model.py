"""Calls, transactions and a worker's steps in a seeded random order, on a real server.

Every call that was accepted is served by a run that starts after its commit, or ends in a state that says why
not. The worker's statements run in this thread, with a timeout that fails the test if one waits for a lock.
"""

import collections
import contextlib
import dataclasses
import itertools
import json
import random
import types
import uuid

import psycopg
import pytest

from celery_workhorse import publish_on
from celery_workhorse.broker import outcomes
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.db import claims, endings, housekeeping, leases, revocations
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Ending
from celery_workhorse.db.publishing import Outgoing
from tests.support import libpq_url
from tests.system.flow.tasks import MODULE

TASKS = ("unique", "until_started", "debounced")

STEPS = {
    "call": 8,
    "call_in_transaction": 10,
    "send_next_run": 1,
    "commit": 4,
    "roll_back": 1,
    "let_time_pass": 6,
    "claim": 12,
    "start": 12,
    "succeed": 4,
    "fail": 1,
    "retry": 3,
    "hand_back": 1,
    "revoke": 1,
    "expire": 1,
}

_DUE = """
UPDATE workhorse.message SET due_at = NULL WHERE id IN (
    SELECT id FROM workhorse.message WHERE due_at IS NOT NULL AND ($1 OR deferrals > 0)
    FOR UPDATE SKIP LOCKED)
"""


@dataclasses.dataclass
class Call:
    task: str
    label: int
    id: str
    # A repeat of a task with until="finished" that a worker had taken up. Its `duplicate` says why not.
    came_too_late: bool
    committed_at: int | None = None


@dataclasses.dataclass
class Transaction:
    connection: psycopg.Connection
    calls: list = dataclasses.field(default_factory=list)
    # The tasks whose key it has taken, or whose message it has rewritten. Another call would wait for it.
    locked: set = dataclasses.field(default_factory=set)


Run = collections.namedtuple("Run", "task id label started_at")


class Model:
    """Each task has one key."""

    def __init__(self, app, worker, connections, seed):
        self.app, self.worker, self.random = app, worker, random.Random(seed)
        self.holder = str(uuid.uuid4())
        leases.register(worker, self.holder, "worker", ["celery"], {}, 3600, ())
        self.transactions = [Transaction(connection) for connection in connections]
        self.clock = itertools.count()
        self.calls, self.runs, self.claimed, self.running = [], [], [], []
        # By task id.
        self.outcomes, self.taken_up, self.revoked, self.expired = {}, set(), set(), set()
        self.seen = collections.Counter()

    def step(self):
        getattr(self, self.random.choices(list(STEPS), list(STEPS.values()))[0])()

    def is_locked(self, task, own=None):
        return any(task in one.locked for one in self.transactions if one is not own)

    def take(self, rows):
        return rows.pop(self.random.randrange(len(rows)))

    def send(self, task, transaction=None):
        if self.is_locked(task, transaction):
            return None
        label = next(self.clock)
        with publish_on(transaction and transaction.connection):
            result = self.app.tasks[task].delay("key", label)
        self.seen["repeat" if result.duplicate else "first call"] += 1
        if result.duplicate:
            assert result.id not in self.revoked
            assert result.id not in self.expired
        elif task == "unique" and not endings.current_ending.get():
            live = {one.id for one in self.calls if one.task == task and one.id not in self.outcomes}
            # Only its own next run can have taken the key from one that lives.
            assert live <= self.revoked | self.expired | {run.id for run in self.runs}
        call = Call(task, label, result.id, task == "unique" and result.id in self.taken_up)
        if transaction is None:
            self.accept([call])
        else:
            transaction.calls.append(call)
            if task == "debounced" or not result.duplicate:
                transaction.locked.add(task)
        return result

    def accept(self, calls):
        for call in calls:
            call.committed_at = next(self.clock)
        self.calls += calls

    def call(self):
        self.send(self.random.choice(TASKS))

    def call_in_transaction(self):
        self.send(self.random.choice(TASKS), self.random.choice(self.transactions))

    def send_next_run(self):
        if self.running:
            row = self.random.choice(self.running)
            token = endings.current_ending.set(types.SimpleNamespace(task_id=row.task_id, tags={}))
            result = self.send(row.task)
            endings.current_ending.reset(token)
            assert result is None or result.id != row.task_id

    def commit(self, transaction=None):
        transaction = transaction or self.random.choice(self.transactions)
        transaction.connection.commit()
        self.accept(transaction.calls)
        transaction.calls, transaction.locked = [], set()

    def roll_back(self):
        transaction = self.random.choice(self.transactions)
        transaction.connection.rollback()
        transaction.calls, transaction.locked = [], set()

    def let_time_pass(self, *, long=False):
        self.worker.run(_DUE, long or self.random.random() < 0.5)

    def claim(self):
        self.claimed += claims.claim(self.worker, claims.ready(self.holder, "celery", 2))

    def start(self):
        if self.claimed:
            self.take_up(self.take(self.claimed))

    def take_up(self, row):
        if row.task_id in self.expired:
            return self.end(row, Event.EXPIRED)
        # A retry that was sent after the revoke is the worker's to recognize.
        verdict = "revoked" if row.revoked is False else self.mark_as_started(row)
        self.seen[verdict] += 1
        if verdict == "revoked":
            assert row.task_id in self.revoked or self.is_superseded(row)
            return self.end(row, Event.REVOKED)
        self.taken_up.add(row.task_id)
        if verdict == "unique key":
            return claims.postpone(self.worker, self.holder, row.id, verdict, wake=False)
        assert (verdict, row.task_id in self.revoked) == ("started", False)
        assert row.task == "until_started" or row.task not in [other.task for other in self.running]
        self.running.append(row)
        self.runs.append(Run(row.task, row.task_id, json.loads(row.body)[0][1], next(self.clock)))
        return None

    def mark_as_started(self, row):
        options = {"early": False, "durable": False, "frees_key": row.task == "until_started"}
        return claims.start(self.worker, self.holder, "worker", row.id, **options)

    def is_superseded(self, row):
        self.seen["superseded"] += 1
        last = [call for call in self.calls if call.task == "debounced"][-1]
        return (
            row.task == "debounced"
            and last.id != row.task_id
            and row.task_id in {run.id for run in self.runs}
        )

    def end(self, row, event):
        ending = outcomes.decide(Ending(row.id, attempt=1), event)
        if event is Event.RETRIED:
            ((due_at,),) = self.worker.run("SELECT now() + interval '1 hour'")
            retry = Outgoing("", "celery", 0, due_at, row.task, row.task_id, None, row.envelope, row.body)
            ending.writes.messages.append(retry)
        else:
            self.outcomes[row.task_id] = ending.outcome
        statement = endings.finish_statement(self.holder, "worker", [ending.encode()], "utf-8", wake=False)
        assert self.worker.run(statement.sql, *statement.params) == []

    def succeed(self, event=Event.RETURNED):
        if self.running:
            self.end(self.take(self.running), event)

    def fail(self):
        self.succeed(Event.RAISED)

    def retry(self):
        self.succeed(Event.RETRIED)

    def hand_back(self):
        if rows := self.random.choice([self.claimed, self.running]):
            claims.release(
                self.worker, self.holder, [self.take(rows).id], lost=False, unstarted=False, wake=False
            )

    def live_task(self):
        live = [
            call.id for call in self.calls if call.id not in self.outcomes and not self.is_locked(call.task)
        ]
        return self.random.choice(live) if live else None

    def revoke(self):
        if task_id := self.live_task():
            revocations.revoke(self.worker, [task_id])
            self.revoked.add(task_id)

    def expire(self):
        task_id = self.live_task()
        if task_id and task_id not in [row.task_id for row in self.running]:
            for table in ("unique_key", "unique_task"):
                self.worker.run(
                    f"UPDATE workhorse.{table} SET expires_at = now() WHERE task_id = $1", task_id
                )
            self.expired.add(task_id)

    def drain(self):
        for transaction in self.transactions:
            self.commit(transaction)
        for _ in range(100):
            self.let_time_pass(long=True)
            self.claimed += claims.claim(self.worker, claims.ready(self.holder, "celery", 100))
            while self.claimed:
                self.start()
            while self.running:
                self.succeed()
        housekeeping.prune_keys(Database.at(self.app.conf.broker_url))

    def check(self):
        for call in self.calls:
            served = [run for run in self.runs if run.id == call.id and run.started_at > call.committed_at]
            if call.task == "debounced":
                assert all(run.label >= call.label for run in served), call
            says_why_not = self.outcomes[call.id] in ("revoked", "expired") or call.came_too_late
            assert served or says_why_not, call
        labels = [run.label for run in self.runs if run.task == "debounced"]
        assert labels == sorted(labels)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.faults) for n in range(3, 12))]
)
def test_every_accepted_call_is_served_after_its_commit_or_says_why_not(site, seed):
    app, database = site.app(MODULE), Database.at(site.url)
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(contextlib.closing(database.connect()))
        worker.run("SELECT set_config('lock_timeout', '1s', false)")
        connections = [
            stack.enter_context(psycopg.connect(libpq_url(site.url), options="-c lock_timeout=1s"))
            for _ in range(3)
        ]
        model = Model(app, worker, connections, seed)
        for _ in range(1500):
            model.step()
        model.drain()
    model.check()
    assert {"first call", "repeat", "started", "unique key", "revoked"} <= set(model.seen)
    assert {"succeeded", "failed", "revoked", "expired"} == set(model.outcomes.values())
    assert (site.count("message"), site.count("unique_task")) == (0, 0)
