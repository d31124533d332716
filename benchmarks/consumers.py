"""Where one database ends: many consumers, of which one process drives all, so that they cost it little."""

import contextlib
import json
import os
import selectors
import statistics
import time
import uuid

from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig
from benchmarks.scale import fill
from benchmarks.servers import WAL_BYTES, Postgres
from benchmarks.tasks import ARGUMENTS, MODULE
from celery_workhorse.broker.index_cursor import IndexCursor
from celery_workhorse.db import claims, endings, leases
from celery_workhorse.db.connection import Statement
from celery_workhorse.db.database import Database
from celery_workhorse.db.results import Result
from tests.support import wait_until
from tests.system.faults.servers import pgbouncer

_COUNTS = (1, 8, 64, 256)
_TASKS = int(os.environ.get("CONSUMERS_TASKS", "10000"))
_POOL_SIZE = 8

# That of a worker with two processes.
_PREFETCH = 8

# Until each session has planned its statements.
_WARM_UP = 5000

# Two rounds of housekeeping, and six renewals of each lease.
_IDLE_SECONDS = 60

_RATE = "tasks/s"

_META = json.dumps({"status": "SUCCESS", "result": {"ok": True}, "task_id": str(uuid.uuid4())}).encode()

_WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = $1"


_START = "SELECT workhorse.start($1, 'bench', $2, true, true)"


class _Consumer:
    """A worker's transactions with Celery's defaults, one after the other.

    Each task is marked as started in one of its own. Then a turn writes its ending, and claims whenever half
    of the prefetch is free.
    """

    def __init__(self, database):
        self._id, self._cursor = str(uuid.uuid4()), IndexCursor()
        leases.register(database, self._id, "bench", ["celery"], {}, 3600)
        self.connection = database.connect()
        self._steps = self._work()

    def advance(self, replies=None):
        """Sends its next transaction, and returns how many tasks that one starts."""
        statements = self._steps.send(replies)
        self.connection.send(statements, prepare=True)
        return statements[0].sql is _START

    def _work(self):
        waiting, ended = [], []
        while True:
            if waiting:
                row = waiting.pop(0)
                yield [Statement(_START, (self._id, row.id))]
                ended.append(_success(row).encode())
            turn = [endings.finish_statement(self._id, "bench", ended, "utf-8", wake=True)]
            limit, sent_at = _PREFETCH - len(waiting), time.monotonic()
            if 2 * limit >= _PREFETCH:
                turn.append(claims.ready(self._id, "celery", limit, after=self._cursor.for_claim(sent_at)))
            refused, *claim = (yield turn)[-len(turn) :]
            # Another consumer's claim can lock a row for a moment as it passes. A worker tries again too.
            ended = [ending for ending in ended if ending.message_id in {row[0] for row in refused}]
            for rows in claim:
                claimed, now = sorted(claims.Claimed(*row) for row in rows), time.monotonic()
                last = (0, claimed[-1].id) if claimed else None
                self._cursor.after_claim(last, is_full=len(claimed) == limit, seconds=now - sent_at, now=now)
                waiting += claimed


def _success(row):
    ending = endings.Ending(
        row.id, "succeeded", acked_early=True, history=True, attempt=1, root_id=row.task_id, run_seconds=0.001
    )
    result = Result(row.task_id, "SUCCESS", row.task, 0, 86400, "application/json", _META)
    ending.writes.results[row.task_id] = result
    return ending


def _map_buffers(rig, connections):
    """A session's first touch of each shared buffer is a page fault. A worker's is long past those."""
    rig.query(
        "CREATE UNLOGGED TABLE pages (filler text) WITH (fillfactor = 10, parallel_workers = 0); "
        "INSERT INTO pages SELECT repeat('x', 900) FROM pg_settings, generate_series(1000, setting::int) "
        "WHERE name = 'shared_buffers'"
    )
    for connection in connections:
        connection.run("SELECT count(*) FROM pages")
    rig.query("DROP TABLE pages")


def _drain(postgres, rig, url, count, add):
    own = Database.at(rig.url)
    own.check()
    consumers = {one.connection.fd: one for one in (_Consumer(Database.at(url)) for _ in range(count))}
    _map_buffers(rig, [one.connection for one in consumers.values()])
    # The same for every count, or the larger ones would also have the larger tables.
    fill(rig, _WARM_UP + _TASKS + 2 * _PREFETCH * _COUNTS[-1])
    rig.query("VACUUM ANALYZE")
    # So that none begins within some runs and not within others.
    rig.query("CHECKPOINT")
    poller = selectors.DefaultSelector()
    for fd, consumer in consumers.items():
        poller.register(fd, selectors.EVENT_READ)
        consumer.advance()

    def run(tasks, sample=lambda: None):
        done, sample_at = 0, 0
        while done < tasks:
            for key, _ in poller.select():
                if (replies := consumers[key.fd].connection.receive()) is not None:
                    done += consumers[key.fd].advance(replies)
            if time.monotonic() > sample_at:
                sample()
                sample_at = time.monotonic() + 0.25
        return done

    def measures():
        ((wal,),) = own.run(WAL_BYTES)
        return time.monotonic(), postgres.cpu_seconds(), wal

    run(_WARM_UP)
    waits, before = [], measures()
    done = run(_TASKS, lambda: waits.append([own.run(_WAITING, kind)[0][0] for kind in ("Lock", "LWLock")]))
    seconds, cpu, wal = (after - first for first, after in zip(before, measures(), strict=True))
    add(_RATE, done / seconds)
    add("server's CPU, µs a task", 1e6 * cpu / done)
    add("WAL, bytes a task", wal / done)
    for kind, column in zip(("a lock", "a lightweight lock"), zip(*waits, strict=True), strict=True):
        add(f"sessions that wait for {kind}", statistics.mean(column))
    for consumer in consumers.values():
        if not consumer.connection.is_idle:
            consumer.connection.wait()
        consumer.connection.close()
    Database.close_all()
    rig.query("TRUNCATE workhorse.message, workhorse.consumer, workhorse.result")


def throughput(_postgres, folder, options):
    samples = Samples()
    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(Postgres(max_connections=300))
        rig = stack.enter_context(contextlib.closing(Rig(folder, postgres.create_database("many"))))
        urls = {
            "direct": rig.url,
            "PgBouncer": stack.enter_context(pgbouncer(postgres, "many", _POOL_SIZE, 300)),
        }
        for _ in range(options.rounds):
            for route, url in urls.items():
                for count in _COUNTS:
                    name = f"{count}, {route}"
                    _drain(
                        postgres,
                        rig,
                        url,
                        count,
                        lambda what, value, name=name: samples.add(what, name, value),
                    )
    samples.print_medians()

    def to_peak(route):
        ratios = (samples.ratio(_RATE, f"{_COUNTS[-1]}, {route}", f"{count}, {route}") for count in _COUNTS)
        return [min(of_round) for of_round in zip(*ratios, strict=True)]

    print_ratios((f"{_COUNTS[-1]} consumers, {route}, to the peak", to_peak(route), None) for route in urls)


def idle(_postgres, folder, options):
    """Real workers on the solo pool, which uses the database as a prefork worker's main process does."""
    count = int(os.environ.get("IDLE_WORKERS", _COUNTS[-1]))
    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(Postgres(max_connections=5 * count + 20))
        rig = stack.enter_context(contextlib.closing(Rig(folder, postgres.create_database("idle"))))
        task = rig.app(MODULE).tasks["work"]
        task.app.backend.database.check()
        rig.fork_workers(count)
        wait_until(lambda: rig.count("retention") == count, 600, what=f"{count} workers")
        # Until each has counted the others, and each session has polled often enough to keep its plans.
        time.sleep(_IDLE_SECONDS + 5)

        def server_cores(seconds, each_second=bool):
            began, before = time.monotonic(), postgres.cpu_seconds()
            for _ in range(seconds):
                each_second()
                time.sleep(1)
            return (postgres.cpu_seconds() - before) / (time.monotonic() - began)

        resting = server_cores(_IDLE_SECONDS)
        sessions = rig.query("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")[0][0]
        server_cores(3, lambda: task.delay(**ARGUMENTS))
        woken = server_cores(_IDLE_SECONDS // 4, lambda: task.delay(**ARGUMENTS)) - resting
    print_ratios(
        [
            (f"server's cores that {count} idle workers use", [resting], None),
            ("connections of each", [sessions / count], None),
            ("server's CPU for one task that wakes them all, ms", [1000 * woken], None),
        ]
    )
