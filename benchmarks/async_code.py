"""What asyncio's calls cost, how long they hold up the event loop, and the drain of ``async def`` tasks."""

import asyncio
import contextlib
import os
import statistics
import threading
import time

import psycopg

from benchmarks.report import Samples, number, print_ratios, print_table
from benchmarks.rig import Rig
from benchmarks.scale import fill
from benchmarks.tasks import ARGUMENTS, MODULE
from celery_workhorse import aio, publish_on
from tests.support import libpq_url

CALLS = int(os.environ.get("BENCH_ASYNC_CALLS", "1000"))

TASKS = int(os.environ.get("BENCH_ASYNC_TASKS", "3000"))

_POOLS = {"prefork": ["--pool=prefork"], "threads": ["--pool=threads", "--concurrency=8"]}

_TICK_SECONDS = 0.001

_CONNECTIONS = "SELECT FROM pg_stat_activity WHERE application_name = 'celery-workhorse'"


async def _timed(work):
    """The calls a second, and the loop's longest pause meanwhile in milliseconds."""
    task, started, pauses = asyncio.create_task(work), time.monotonic(), []
    while not task.done():
        before = time.monotonic()
        await asyncio.sleep(_TICK_SECONDS)
        pauses.append(time.monotonic() - before - _TICK_SECONDS)
    await task
    return CALLS / (time.monotonic() - started), 1000 * max(pauses)


async def _enqueues(rig, rounds):
    task = rig.app(MODULE).tasks["work"]

    async def blocking():
        for _ in range(CALLS):
            task.delay(**ARGUMENTS)

    async def awaited():
        for _ in range(CALLS):
            await aio.enqueue(task.s(**ARGUMENTS))

    async def in_transaction():
        connection = await psycopg.AsyncConnection.connect(libpq_url(rig.url))
        async with connection, publish_on(connection):
            await awaited()

    ways = {
        "`delay()`": blocking,
        "`aio.enqueue`": awaited,
        "`aio.enqueue`, all in one transaction": in_transaction,
    }
    await aio.enqueue(task.s(**ARGUMENTS))
    rows = []
    for name, way in ways.items():
        figures = [await _timed(way()) for _ in range(rounds)]
        rows.append([name, *(number(statistics.median(column)) for column in zip(*figures, strict=True))])
    print_table([f"{CALLS:,} enqueues in a row", "A second", "The loop's longest pause, ms"], rows)


async def _waiters(rig, count):
    app = rig.app(MODULE)
    ids = [f"{count} {each}" for each in range(count)]
    tasks = [asyncio.create_task(aio.get(app.AsyncResult(task_id))) for task_id in ids]
    while rig.count("result WHERE state IS NULL") < count:
        await asyncio.sleep(0.1)
    threads = sum(thread.name.startswith("workhorse") for thread in threading.enumerate())
    connections, delays = len(rig.query(_CONNECTIONS)), []
    for task_id, task in zip(ids, tasks, strict=True):
        started = time.monotonic()
        app.backend.mark_as_done(task_id, None)
        await task
        delays.append(time.monotonic() - started)
    return [f"{count:,}", threads, connections, number(1000 * statistics.median(delays))]


def cost(postgres, folder, options):
    with contextlib.closing(Rig(folder, postgres.create_database("async_code"))) as rig:
        rig.app(MODULE).backend.database.check()
        rows = [asyncio.run(_waiters(rig, count)) for count in (1, CALLS, 10 * CALLS)]
        print_table(["Waiters", "Threads", "Connections", "From a store to its waiter, ms"], rows)
        asyncio.run(_enqueues(rig, options.rounds))


def tasks(postgres, folder, options):
    samples, url = Samples(), postgres.create_database("async_tasks")
    for turn in range(options.rounds):
        for pool, arguments in _POOLS.items():
            for kind, task in [("plain", "work"), ("async", "awaited")][:: -1 if turn % 2 else 1]:
                with contextlib.closing(Rig(folder, url)) as rig:
                    fill(rig, TASKS, task=task)
                    with rig.working(*arguments):
                        samples.add(f"drain/s on {pool}", kind, rig.drain_rate(TASKS))
                    rig.query("DELETE FROM workhorse.message")
    samples.print_medians()
    print_ratios(
        (f"async to plain, on {pool}", samples.ratio(f"drain/s on {pool}", "async", "plain"), (">=", 0.8))
        for pool in _POOLS
    )
