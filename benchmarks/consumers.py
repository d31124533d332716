"""Where one database ends: many consumers, of which one process drives all, so that they cost it little."""

import contextlib
import heapq
import json
import os
import selectors
import statistics
import time
import uuid

from celery_workhorse.broker.crowding import Crowding
from celery_workhorse.broker.dead_entries import Floor

from benchmarks.report import Samples, print_ratios
from benchmarks.rig import Rig
from benchmarks.scale import fill
from benchmarks.servers import WAL_BYTES, Postgres
from benchmarks.tasks import ARGUMENTS, MODULE
from celery_workhorse.db import claims, endings
from celery_workhorse.db.connection import wait_for_sockets
from celery_workhorse.db.database import Database
from celery_workhorse.db.results import Result
from tests.support import wait_until
from tests.system.faults.servers import pgbouncer

_COUNTS = (1, 8, 64, 256)
_TASKS = int(os.environ.get("CONSUMERS_TASKS", "30000"))
_POOL_SIZE = 8

# That of a worker with two processes.
_PREFETCH = 8

# Until each session has planned its statements, and the rests have settled.
_FIRST_TURNS, _WARM_UP = 4, 15_000

# Two rounds of housekeeping, and six renewals of each lease.
_IDLE_SECONDS = 60

_RATE = "tasks/s"

_ARGUMENTS = json.dumps([[], ARGUMENTS]).encode()
_META = json.dumps({"status": "SUCCESS", "result": {"ok": True}, "task_id": str(uuid.uuid4())}).encode()

_WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = $1"


class _Consumer:
    """A worker's statement with Celery's defaults: it ends the last claim's tasks, and starts the next."""

    def __init__(self, database, count):
        self._id, self._floor = str(uuid.uuid4()), Floor()
        claims.register(database, self._id, "bench", ["celery"], {}, 3600, ())
        self.connection = database.connect()
        self._ended = []
        # As a worker that listens decides it.
        crowding = self.crowding = Crowding(database.options, 0)
        crowding.note_counts([("celery", count)] if self.connection.direct else [], 0)
        self._floor.pace.stretch = crowding.stretch("celery")

    def begin(self):
        """Workers start one by one, so each has seen the server at ease. Returns its last claim."""
        claimed = []
        for _ in range(_FIRST_TURNS):
            self.send(claimed)
            while (claimed := self.receive()) is None:
                wait_for_sockets((self.connection.fd,), (), 1)
        return claimed

    def send(self, claimed):
        ended = self._ended = [*self._ended, *(_success(row).encode() for row in claimed)]
        arguments = endings.statement_arguments(ended, "utf-8") if ended else [None] * 4
        self._sent_at = time.monotonic()
        floor = self._floor.for_claim(self._sent_at)
        wanted = claims.Wanted(
            self._id, "celery", _PREFETCH, claims.CLAIM_BYTES, False, *floor, False, ["work"], _PREFETCH
        )
        # While it rests, it still writes its endings.
        self._claims = self._sent_at >= self.crowding.rests_until
        wanted = wanted if self._claims else claims.Wanted()
        params = [self._id, "bench", *arguments, "coalesced", None, None, *wanted]
        self.connection.send(claims.CLAIM, params, prepare=True)

    def receive(self):
        """What it has claimed, or None if the reply is not yet whole."""
        if (rows := self.connection.receive()) is None:
            return None
        # Another consumer's claim can lock a row for a moment as it passes. A worker tries again too.
        busy, now = {row[0] for row in rows if row[1] == "busy"}, time.monotonic()
        size = len(self._ended)
        self._ended = [ending for ending in self._ended if ending.message_id in busy]
        claimed = sorted(claims.Claimed(*row) for row in rows if row[1] != "busy")
        assert all(row.verdict == claims.STARTED for row in claimed)
        if not self._claims:
            return claimed
        seconds = now - self._sent_at
        self.crowding.note_claim(seconds, now, size=size + len(claimed), durable=True, waited=seconds)
        last = (0, claimed[-1].id) if claimed else None
        self._floor.after_claim(last, is_full=len(claimed) == _PREFETCH, seconds=seconds, now=now)
        return claimed


def _success(row):
    ending = endings.Ending(row.id, "succeeded", True, True, 1, None, row.task_id, _ARGUMENTS, 0.001)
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
    consumers = {one.connection.fd: one for one in (_Consumer(Database.at(url), count) for _ in range(count))}
    _map_buffers(rig, [one.connection for one in consumers.values()])
    # The same for every count, or the larger ones would also have the larger tables.
    fill(rig, _WARM_UP + _TASKS + (_FIRST_TURNS + 2) * _PREFETCH * _COUNTS[-1])
    rig.query("VACUUM ANALYZE")
    # So that none begins within some runs and not within others.
    rig.query("CHECKPOINT")
    poller, resting = selectors.DefaultSelector(), []
    for fd, consumer in consumers.items():
        poller.register(fd, selectors.EVENT_READ)
        heapq.heappush(resting, (0, fd, consumer.begin()))

    def run(tasks, sample=lambda: None):
        done, sample_at = 0, 0
        while done < tasks:
            for key, _ in poller.select(resting[0][0] - time.monotonic() if resting else None):
                if (claimed := consumers[key.fd].receive()) is not None:
                    send_at = 0 if claimed else consumers[key.fd].crowding.rests_until
                    heapq.heappush(resting, (send_at, key.fd, claimed))
                    done += len(claimed)
            while resting and resting[0][0] <= time.monotonic():
                _, fd, claimed = heapq.heappop(resting)
                consumers[fd].send(claimed)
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

    print_ratios(
        (f"{_COUNTS[-1]} consumers, {route}, to the peak", to_peak(route), (">=", 0.7)) for route in urls
    )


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
            (f"server's cores that {count} idle workers use", [resting], ("<=", 0.1)),
            ("connections of each", [sessions / count], None),
            ("server's CPU for one task that wakes them all, ms", [1000 * woken], None),
        ]
    )
