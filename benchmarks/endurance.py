"""What time does to it: a long run, an old snapshot, a mass of expired results, and idleness."""

import contextlib
import itertools
import json
import time

import psutil
import psycopg

from benchmarks.report import number, print_ratios, print_table
from benchmarks.rig import Rig, rate
from benchmarks.scale import fill
from benchmarks.tasks import ARGUMENTS, MODULE
from tests.support import libpq_url

_SIZE = """
SELECT sum(pg_total_relation_size(oid))::float8 / 1e6 FROM pg_class
WHERE relnamespace = 'workhorse'::regnamespace AND relkind = 'r'
"""

_HISTORY_ROWS = 5_000_000

_FILL_HISTORY = """
INSERT INTO workhorse.attempt
    (enqueued_at, started_at, finished_at, attempt, task, task_id, queue, worker, root_id, outcome, arguments)
SELECT now(), now(), now(), 1, 'stored', id, 'celery', 'worker1@test', id, 'succeeded', %s
FROM (SELECT gen_random_uuid()::text AS id FROM generate_series(1, %s)) ids
"""

_BLOCKED = "SELECT count(*) FROM pg_stat_activity WHERE wait_event IN ('transactionid', 'tuple', 'relation')"


def _load(rig):
    """Each ``next`` publishes a few tasks that store results, staying at most 500 ahead of the worker."""
    stored, published = rig.app(MODULE).tasks["stored"], rig.started
    while True:
        if published - rig.started > 500:
            time.sleep(0.02)
        else:
            for _ in range(20):
                stored.delay(**ARGUMENTS)
            published += 20
        yield


def _rate_under(load, rig, goes_on):
    start, before = time.monotonic(), rig.started
    while goes_on(time.monotonic() - start):
        next(load)
    return (rig.started - before) / (time.monotonic() - start)


def _memory(worker):
    main = psutil.Process(worker.pid)
    return sum(process.memory_info().rss for process in (main, *main.children())) / 1e6


def steady(postgres, folder, options):
    """With Celery's defaults, and a history that is at its default row limit from the start."""
    rates, sizes, memory = [], [], []
    rig = Rig(folder, postgres.create_database("steady"), result_expires=30)
    rig.measure("delay_rate", 2)
    rig.query(_FILL_HISTORY, json.dumps([[], ARGUMENTS]).encode(), _HISTORY_ROWS)
    rig.query("VACUUM ANALYZE")
    rig.query("CHECKPOINT")
    with contextlib.closing(rig), rig.working(task_acks_late=False) as worker:
        load = _load(rig)
        for _ in range(options.minutes):
            rates.append(_rate_under(load, rig, lambda seconds: seconds < 60))
            sizes.append(rig.query(_SIZE)[0][0])
            memory.append(_memory(worker))
        kept = rig.count("attempt")
    print_table(
        ["Minute", *range(1, options.minutes + 1)],
        [
            [name, *map(number, values)]
            for name, values in (("tasks/s", rates), ("tables, MB", sizes), ("worker's memory, MB", memory))
        ],
    )
    print_ratios(
        [
            ("the last minute's rate, to the first's", [rates[-1] / rates[0]], (">=", 0.9)),
            ("the tables at the end, to halfway", [sizes[-1] / sizes[(len(sizes) - 1) // 2]], ("<=", 1.1)),
            ("the worker's memory, to the first minute's", [memory[-1] / memory[0]], ("<=", 1.05)),
            ("the history's rows at the end, to its limit", [kept / _HISTORY_ROWS], ("<=", 1.01)),
        ]
    )


def snapshot(postgres, folder, options):
    def drained(count):
        fill(rig, count)
        with rig.working():
            starts = rig.starts(count + 2, seconds=900)
            # Here the queue is empty between any two tasks.
            return rate(starts[-10_000:]), rig.measure("round_trip_ms", 300)

    with contextlib.closing(Rig(folder, postgres.create_database("snapshot"))) as rig:
        usual = drained(10_000)
        with psycopg.connect(libpq_url(rig.url)) as blocker:
            blocker.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            blocker.execute("SELECT count(*) FROM workhorse.message")
            held = drained(200_000)
            named = str(blocker.info.backend_pid) in rig.celery(MODULE, "workhorse", "doctor").stdout
        recovered = drained(10_000)
    print(f"`doctor` {'named' if named else 'did NOT name'} the session that held the snapshot.\n")
    print_ratios(
        [
            (
                "drain of the last 10,000 of 200,000 under an old snapshot, to usual",
                [held[0] / usual[0]],
                (">=", 0.6),
            ),
            ("a round trip's time after those, to usual", [held[1] / usual[1]], None),
            ("drain once the snapshot is gone, to usual", [recovered[0] / usual[0]], (">=", 0.8)),
        ]
    )


def expiry(postgres, folder, options):
    with contextlib.closing(Rig(folder, postgres.create_database("expiry"))) as rig, rig.working():
        load = _load(rig)
        usual = _rate_under(load, rig, lambda seconds: seconds < 10)
        rig.query(
            "INSERT INTO workhorse.result (task_id, state, expires_at, meta) "
            "SELECT gen_random_uuid(), 'SUCCESS', now(), (SELECT meta FROM workhorse.result LIMIT 1) "
            "FROM generate_series(1, 200000)"
        )
        with psycopg.connect(libpq_url(rig.url), autocommit=True) as observer:
            # They all expired at one moment, so the table's physical order is the order of their removal.
            first, last = observer.execute(
                "SELECT (array_agg(task_id ORDER BY ctid))[1], (array_agg(task_id ORDER BY ctid DESC))[1] "
                "FROM workhorse.result WHERE expires_at <= now()"
            ).fetchone()
            blocked = []

            def remains(task_id):
                blocked.append(observer.execute(_BLOCKED).fetchone()[0])
                return observer.execute("SELECT FROM workhorse.result WHERE task_id = %s", [task_id]).rowcount

            _rate_under(load, rig, lambda _: remains(first))
            rig.forget_starts()
            load, blocked[:] = _load(rig), []
            during = _rate_under(load, rig, lambda _: remains(last))
        starts = rig.starts()
        left = rig.count("result WHERE expires_at <= now()")
    pause = max(later - earlier for earlier, later in itertools.pairwise(starts))
    print(
        f"200,000 expired results went in {starts[-1] - starts[0]:.0f} s ({left} left). "
        f"{sum(blocked)} waits for a lock showed in {len(blocked)} looks. "
        f"The longest gap between two tasks was {1000 * pause:.0f} ms.\n"
    )
    print_ratios([("tasks/s meanwhile, to usual", [during / usual], None)])


def idle(postgres, folder, options):
    seconds, log = 30, postgres.folder / "server.log"
    with contextlib.closing(Rig(folder, postgres.create_database("idle"))) as rig:
        rig.query("ALTER DATABASE idle SET log_statement = 'all'")
        rig.worker(MODULE, "--with-mingle")
        before = log.read_text().count(" LOG:  execute ")
        time.sleep(seconds)
        queries = log.read_text().count(" LOG:  execute ") - before
    print_ratios([("queries of an idle worker, to seconds", [queries / seconds], ("<=", 3))])
