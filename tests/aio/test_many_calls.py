"""One worker has 500 calls in flight, through one HTTP client and one SQLAlchemy engine."""

import asyncio

import httpx
import psutil
import pytest
from celery import group
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from celery_workhorse import aio, publish_on
from tests.support import libpq_url

CALLS, ENGINE_CONNECTIONS = 500, 5

CONNECTIONS = """
SELECT count(*) FILTER (WHERE application_name = 'worker'),
       count(*) FILTER (WHERE application_name = 'engine')
FROM pg_stat_activity WHERE datname = current_database()
"""


def register(app):
    client = httpx.AsyncClient(limits=httpx.Limits(max_connections=CALLS), timeout=120, trust_env=False)
    engine = create_async_engine(
        libpq_url(app.conf.broker_url).replace("://", "+asyncpg://", 1),
        pool_size=ENGINE_CONNECTIONS,
        max_overflow=0,
        pool_timeout=120,
        connect_args={"server_settings": {"application_name": "engine"}},
    )

    if app.conf.get("test_lifespan"):

        @aio.lifespan
        async def clients():
            async with client:
                yield
            await engine.dispose()

    @app.task(name="follow_up")
    def follow_up(number): ...

    @app.task(name="fetch", bind=True)
    async def fetch(self, url, number):
        answer = (await client.get(f"{url}/{self.request.id}")).text
        async with engine.connect() as connection, publish_on(connection):
            row = {"id": self.request.id, "answer": answer}
            await connection.execute(text("INSERT INTO answers VALUES (:id, :answer)"), row)
            await aio.enqueue(follow_up.s(number), queue="kept", task_id=f"after {self.request.id}")
            await aio.finish_on(connection, answer)
            await (connection.commit() if number % 2 else connection.rollback())
        return answer


@pytest.mark.faults
async def test_500_calls_wait_together_and_each_has_its_own_request_and_transaction(site, record_property):
    waiting, may_answer = [], asyncio.Event()

    async def answer(reader, writer):
        waiting.append(task_id := (await reader.readuntil(b"\r\n\r\n")).split()[1][1:])
        await may_answer.wait()
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 36\r\n\r\n" + task_id)
        writer.close()

    site.query("CREATE TABLE answers (task_id text, answer text)")
    site.environment["PGAPPNAME"] = "worker"
    worker = site.worker(__name__, "--pool=threads", f"--concurrency={CALLS}", test_lifespan=True)
    process, samples = psutil.Process(worker.pid), []

    async def sample():
        samples.append((process.memory_info().rss // 10**6, *site.query(CONNECTIONS)[0]))
        await asyncio.sleep(0.1)

    await sample()
    async with await asyncio.start_server(answer, "127.0.0.1", 0, backlog=CALLS) as server:
        url, fetch = (
            f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}",
            site.app(__name__).tasks["fetch"],
        )
        results = await aio.enqueue(group(fetch.s(url, number) for number in range(CALLS)))
        ended = asyncio.create_task(aio.get(results, timeout=150))
        while len(waiting) < CALLS and not ended.done():
            await sample()
        await sample()
        in_flight = samples[-1]
        may_answer.set()
        while not ended.done():
            await sample()

    ids = [result.id for result in results.results]
    assert ended.result() == ids
    committed = sorted(ids[1::2])
    assert sorted(site.query("SELECT * FROM answers")) == [(one, one) for one in committed]
    follow_ups = site.query("SELECT task_id FROM workhorse.message WHERE queue = 'kept'")
    assert sorted(follow_ups) == [(f"after {one}",) for one in committed]

    most = tuple(map(max, zip(*samples, strict=True)))
    figures = f"idle {samples[0]}, all in flight {in_flight}, most {most}"
    record_property("MB, the worker's connections and the engine's", figures)
    print(f"MB, the worker's connections and the engine's: {figures}")
    assert most[0] <= 300
    # The pool of four, and those of the loop, the lease, the endings and remote control.
    assert 0 < most[1] <= 10
    assert most[2] == ENGINE_CONNECTIONS
    assert worker.stop() == 0
    assert "Traceback" not in worker.log
