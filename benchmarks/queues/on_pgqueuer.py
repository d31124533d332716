"""On asyncpg, and on uvloop as under ``pgq run``."""

import asyncio
import contextlib
import json

import asyncpg
import uvloop
from pgqueuer import PgQueuer
from pgqueuer.db import AsyncpgDriver
from pgqueuer.queries import Queries

from benchmarks.queues import workload


@contextlib.asynccontextmanager
async def _driver(url):
    connection = await asyncpg.connect(url)
    try:
        yield AsyncpgDriver(connection)
    finally:
        await connection.close()


def install(url):
    async def main():
        async with _driver(url) as driver:
            await Queries(driver).install()

    uvloop.run(main())


def produce(url, calls):
    async def main():
        async with _driver(url) as driver:
            queries = Queries(driver)
            for arguments in calls:
                await queries.enqueue("work", json.dumps(arguments).encode())

    uvloop.run(main())


def work(url, concurrency, prefetch_multiplier):
    """Its own limit counts claimed tasks. When it may claim more than may run, they wait at a semaphore."""

    async def main():
        async with _driver(url) as driver:
            queuer, running = PgQueuer(driver), asyncio.Semaphore(concurrency)

            @queuer.entrypoint("work")
            async def _(job):
                async with running:
                    await workload.run_async(json.loads(job.payload)["order_id"])

            # It refuses a batch of more than half of its limit.
            limit = concurrency * prefetch_multiplier
            await queuer.run(max_concurrent_tasks=limit, batch_size=limit // 2)

    uvloop.run(main())
