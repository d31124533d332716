"""It exports no metrics unless ``init_telemetry`` is called."""

import asyncio
import dataclasses
import json

import awa

from benchmarks.queues import workload
from benchmarks.tasks import ARGUMENTS

Work = dataclasses.make_dataclass("Work", [(name, type(value)) for name, value in ARGUMENTS.items()])


async def _started(client, concurrency):
    @client.task(Work)
    async def _(job):
        await workload.run_async(job.args.order_id)

    await client.start([("default", concurrency)])


def install(url):
    async def main():
        async with awa.AsyncClient(url) as client:
            await client.migrate()
            # It stays on its older storage engine unless its first worker finds the database empty.
            await _started(client, 1)
            await client.shutdown()
            status = json.loads(await client.storage_status())
            if status["active_engine"] != "queue_storage":
                raise SystemExit(f"Awa is not on its current storage engine: {status}")

    asyncio.run(main())


def produce(url, calls):
    client = awa.Client(url)
    for arguments in calls:
        client.insert(Work(**arguments))
    client.close()


def work(url, concurrency):
    async def main():
        async with awa.AsyncClient(url) as client:
            await _started(client, concurrency)
            await asyncio.Event().wait()

    asyncio.run(main())
