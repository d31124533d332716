"""What tags cost a publish and a drain, and how long a search by tag takes in a very full database."""

import contextlib
import functools
import itertools
import os
import statistics
import time

from benchmarks.contract import TASKS, TURNS
from benchmarks.report import Samples, print_ratios, print_table
from benchmarks.rig import Rig
from benchmarks.tasks import ARGUMENTS, MODULE
from celery_workhorse import Operator
from celery_workhorse.operations import paging
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.tasks import tasks

_SCALE = float(os.environ.get("TAGS_SCALE", "1"))
_QUEUED, _HISTORY, _DRAINED = (int(_SCALE * rows) for rows in (1_000_000, 5_000_000, 5000))

_KINDS = {"no tags": "work", "two tags": "tagged"}
_DELAY, _DRAIN = "`delay()`/s", "drain/s"

# An order has about five rows, and a customer a thousandth of all.
_TAGS = f"ARRAY['order_id=' || n % {_QUEUED}, 'customer=c' || n % 1000]"

_MESSAGES = f"""
INSERT INTO workhorse.message (queue, task, task_id, envelope, body, tags)
SELECT queue, task, new_id, replace(envelope, task_id, new_id), body, {_TAGS}
FROM (SELECT * FROM workhorse.message LIMIT 1) first,
    (SELECT n, md5('queued' || n)::uuid::text AS new_id FROM generate_series(1, {_QUEUED}) n) copies
"""

_ATTEMPTS = f"""
INSERT INTO workhorse.attempt
    (enqueued_at, started_at, finished_at, attempt, task, task_id, queue, outcome, tags)
SELECT now(), now(), now(), 1, 'work', md5(n::text)::uuid, 'celery',
    CASE WHEN n % 53 = 7 THEN 'failed' ELSE 'succeeded' END, {_TAGS}
FROM generate_series(1, {_HISTORY}) n
"""

_INDEXES = """
SELECT indexname, indexdef FROM pg_indexes
WHERE schemaname = 'workhorse' AND tablename IN ('message', 'attempt') AND indexname NOT LIKE '%pkey'
"""

_SEARCHES = {
    "an order, in any state": tasks.Filter(tags={"order_id": "471"}, state="any"),
    "its bare value": tasks.Filter(tag_value="471", state="any"),
    "an order that nobody has": tasks.Filter(tags={"order_id": "none"}, state="any"),
    "a customer, in any state": tasks.Filter(tags={"customer": "c7"}, state="any"),
    "a customer's ready tasks": tasks.Filter(tags={"customer": "c7"}, state="ready"),
    "a customer's failed tasks": tasks.Filter(tags={"customer": "c7"}, state="failed"),
}


def cost(postgres, folder, options):
    _rates(postgres, folder, options.rounds)
    _searches(postgres, folder)


def _rates(postgres, folder, rounds):
    samples = Samples()
    with contextlib.ExitStack() as stack:
        publishing, *draining = (
            stack.enter_context(
                contextlib.closing(Rig(folder, postgres.create_database(f"rates{n}"), bench_tags=True))
            )
            for n in range(3)
        )
        turns = max(1, int(_SCALE * TURNS // 2))
        for _ in range(rounds):
            rates = publishing.measure("delay_rates_with_new_keys", list(_KINDS.values()), turns, TASKS)
            for kind, column in zip(_KINDS, rates, strict=True):
                samples.add(_DELAY, kind, statistics.median(column))
        rigs = dict(zip(_KINDS, draining, strict=True))
        # A worker drains a little more than is timed, so each gets twice as many.
        for kind, rig in rigs.items():
            rig.measure("send_many", _KINDS[kind], 2 * _DRAINED * rounds, 2 * _DRAINED * rounds)
        for _, kinds in zip(range(rounds), itertools.cycle([list(rigs), list(rigs)[::-1]])):
            for kind in kinds:
                with rigs[kind].working():
                    samples.add(_DRAIN, kind, rigs[kind].drain_rate(_DRAINED))
    samples.print_medians()
    print_ratios(
        (f"{measure} with two tags, to none", samples.ratio(measure, *reversed(_KINDS)), (">=", 0.85))
        for measure in (_DELAY, _DRAIN)
    )


def _searches(postgres, folder):
    with contextlib.closing(Rig(folder, postgres.create_database("search"))) as rig:
        app = rig.app(MODULE)
        app.tasks["work"].delay(**ARGUMENTS)
        # Building an index afterwards is several times faster than filling it row by row.
        indexes = rig.query(_INDEXES)
        rig.query("; ".join(f"DROP INDEX workhorse.{name}" for name, _ in indexes))
        for statement in (_MESSAGES, _ATTEMPTS, *(definition for _, definition in indexes)):
            rig.query(f"SET maintenance_work_mem = '512MB'; {statement}")
        rig.query("VACUUM ANALYZE")
        rows = []
        for name, chosen in _SEARCHES.items():
            search = functools.partial(tasks.page, Admin.of(app), chosen, paging.Position(quick=True))
            times, pages = zip(*(_timed(search) for _ in range(3)), strict=True)
            assert pages[0].total_is_exact
            rows.append([name, f"{pages[0].total:,}", f"{statistics.median(times):.3f}"])
        seconds, erased = _timed(lambda: Operator(app).erase({"customer": "c7"}))
        rows.append(["erasing that customer", f"{sum(erased):,}", f"{seconds:.3f}"])
    print(f"{_QUEUED:,} queued tasks and {_HISTORY:,} history rows. The goal for a search is 0.5 s.\n")
    print_table(["First page and exact total of", "Tasks", "Seconds"], rows)


def _timed(action):
    began = time.perf_counter()
    answer = action()
    return time.perf_counter() - began, answer
