"""Every kind of work at a fixed rate, and how much each table still grows once all of it is being pruned."""

import contextlib
import itertools
import os
import statistics
import time

import psutil
from celery import chord

from benchmarks.report import number, print_ratios, print_table
from benchmarks.rig import Rig
from benchmarks.tasks import ARGUMENTS, STAMP

MODULE = __name__

# The runs of a function that one round trip and one call of ``_send`` cause.
_RUNS_A_SECOND = 30

_KEPT_SECONDS = 60

# How many times in a run a worker is replaced by one on a new host.
_NEW_NAMES = 6

_SIZES = """
SELECT relname, pg_table_size(oid), pg_indexes_size(oid) FROM pg_class
WHERE relnamespace = 'workhorse'::regnamespace AND relkind = 'r'
"""

_FILL_HISTORY = """
INSERT INTO workhorse.attempt
    (enqueued_at, started_at, finished_at, attempt, task, task_id, queue, worker, root_id, outcome)
SELECT now(), now(), now(), 1, 'plain', id, 'celery', 'worker@host0', id, 'succeeded'
FROM (SELECT gen_random_uuid()::text AS id FROM generate_series(1, %s)) ids
"""


def register(app):
    from celery_workhorse import Concurrency, ContractTask, Rate, Unique

    stamps = os.open(f"{app.conf.test_folder}/stamps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def work(order_id=None, **_):
        os.write(stamps, STAMP.pack(time.monotonic()))
        return {"ok": True}

    limits = [Concurrency(2, by=["order_id"]), Rate(100)]
    app.task(work, name="plain")
    app.task(work, name="tagged", tags=["order_id"])
    app.task(work, name="limited", base=ContractTask, limits=limits)
    app.task(work, name="unique", base=ContractTask, unique=Unique(by=["order_id"], seconds=10))

    @app.task(name="retried", bind=True)
    def retried(self):
        work()
        if not self.request.retries:
            raise self.retry(countdown=1)

    @app.task(name="failing")
    def failing():
        work()
        raise ValueError("as asked")


def _send(tasks, second):
    plain, arguments = tasks["plain"], {**ARGUMENTS, "order_id": second}
    for name in ("plain",) * 9 + ("tagged", "tagged", "limited", "limited"):
        tasks[name].delay(**arguments)
    # The second is a repeat.
    tasks["unique"].delay(**arguments)
    tasks["unique"].delay(**arguments)
    tasks["retried"].delay()
    tasks["failing"].delay()
    for countdown in (2, 20):
        plain.apply_async(kwargs=arguments, countdown=countdown)
    (plain.si(**arguments) | plain.si() | plain.si()).delay()
    members = [plain.si(**arguments) for _ in range(6)]
    # One chord in ten fails, and its body does not run.
    chord(members if second % 10 else [*members, tasks["failing"].si()], plain.si()).delay()


def _sizes(rig):
    return {table: (rows, indexes) for table, rows, indexes in rig.query(_SIZES)}


def _total(sizes):
    return sum(map(sum, sizes.values()))


def _cpu_seconds(postgres, workers):
    """A worker that has ended counts among the children of this process."""
    live = [psutil.Process(worker.pid) for worker in workers]
    processes = [psutil.Process(), *live, *(child for main in live for child in main.children())]
    return postgres.cpu_seconds() + sum(sum(process.cpu_times()[:4]) for process in processes)


def growth(postgres, folder, options):
    """The history is full from the start, and all of its rows have been replaced by halfway."""
    seconds = 60 * options.minutes
    history_rows = _RUNS_A_SECOND * seconds // 2
    rig = Rig(
        folder,
        postgres.create_database("mixed"),
        result_expires=_KEPT_SECONDS,
        workhorse_dead_letter_days=_KEPT_SECONDS / 86400,
        workhorse_history_rows=history_rows,
    )
    rig.settings["task_acks_late"] = False
    names = (f"--hostname=worker@host{n}" for n in itertools.count(1))
    with contextlib.closing(rig):
        workers = [rig.worker(MODULE, next(names), "--loglevel=CRITICAL") for _ in range(2)]
        rig.query(_FILL_HISTORY, history_rows)
        tasks, sizes, runs, trips = rig.app(MODULE).tasks, [_sizes(rig)], [(time.monotonic(), 0)], []
        start, cpu_before = time.monotonic(), _cpu_seconds(postgres, workers)
        for second in range(1, seconds + 1):
            sent = time.monotonic()
            tasks["plain"].delay().get(timeout=60)
            trips.append(time.monotonic() - sent)
            _send(tasks, second)
            if second % (seconds // _NEW_NAMES) == 30:
                workers.pop(0).popen.terminate()
                workers.append(rig.worker(MODULE, next(names), "--loglevel=CRITICAL", wait=False))
            time.sleep(max(0, start + second - time.monotonic()))
            if second % 20 == 0:
                sizes.append(_sizes(rig))
                runs.append((time.monotonic(), rig.started))
                for process in rig.processes:
                    process.popen.poll()
        cores = (_cpu_seconds(postgres, workers) - cpu_before) / (time.monotonic() - start)
        kept, waiting = rig.count("attempt"), rig.count("message WHERE task IS NOT NULL")

    # There are three samples for each minute, so a third of the run has as many as it has minutes.
    third = options.minutes
    before, after = sizes[2 * third], sizes[-1]
    _print_growth(before, after)
    every = 3 * max(1, options.minutes // 12)
    print_table(
        ["Minute", *(sample // 3 for sample in range(0, len(sizes), every))],
        [["all tables, MB", *(f"{_total(sample) / 1e6:.2f}" for sample in sizes[::every])]],
    )
    (from_time, from_runs), (to_time, to_runs) = runs[2 * third], runs[-1]
    first_trip, last_trip = (
        statistics.median(part) for part in (trips[: seconds // 3], trips[-seconds // 3 :])
    )
    print(f"{runs[-1][1]:,} runs took {cores:.2f} of a core in all. {waiting} tasks were left waiting.\n")
    print_ratios(
        [
            (
                "growth of all tables in the last third, in %",
                [100 * (_total(after) / _total(before) - 1)],
                ("<=", 2),
            ),
            (
                f"runs a second in the last third, to the {_RUNS_A_SECOND} that were due",
                [(to_runs - from_runs) / (to_time - from_time) / _RUNS_A_SECOND],
                (">=", 0.99),
            ),
            ("a round trip's time in the last third, to the first", [last_trip / first_trip], None),
            ("the history's rows at the end, to its limit", [kept / history_rows], None),
        ]
    )


def _print_growth(before, after):
    rows = []
    for table in sorted(after, key=lambda table: -sum(after[table])):
        grown = [now - then for now, then in zip(after[table], before[table], strict=True)]
        share = sum(grown) / sum(before[table]) if sum(before[table]) else 0
        rows.append(
            [table, number(sum(after[table]) / 1024), *(size // 1024 for size in grown), f"{share:.1%}"]
        )
    print_table(["Table", "At the end, KB", "Last third: rows and TOAST, KB", "indexes, KB", "growth"], rows)
