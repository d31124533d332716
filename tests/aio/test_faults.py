"""asyncio with a server that is silent, restarted, gone, or behind a pooler."""

import asyncio
import contextlib
import random
import uuid

import pytest
from celery import chord, exceptions, group
from sqlalchemy.ext.asyncio import AsyncSession

from celery_workhorse import ConnectionLost, aio, publish_on
from celery_workhorse.db import publishing
from celery_workhorse.db.database import Database
from celery_workhorse.embedded import Server
from tests.aio.helpers import KINDS, cancel, connect, engine_for, every_driver, transaction, until
from tests.aio.tasks import MODULE
from tests.support.site import Site
from tests.system.faults.servers import Proxy, pgbouncer

pytestmark = pytest.mark.faults


def database_of(site):
    return site.query("SELECT current_database()")[0][0]


@pytest.fixture
def proxy(postgres):
    with contextlib.closing(Proxy(postgres)) as proxy:
        yield proxy


@every_driver
async def test_a_silent_server_does_not_hold_up_a_cancelled_request(site, proxy, kind):
    echo = site.app(MODULE).tasks["echo"]

    async def request():
        async with transaction(connection), publish_on(connection):
            await aio.enqueue(echo.s())
            proxy.fall_silent()
            await asyncio.wait_for(aio.enqueue(echo.s()), 0.2)

    async with connect(kind, proxy.url(database_of(site))) as connection:
        with pytest.raises(asyncio.TimeoutError):
            await request()
    assert site.count("message") == 0
    await until(lambda: asyncio.all_tasks() == {asyncio.current_task()})


async def test_with_a_silent_server_the_loop_turns_and_all_goes_on_afterwards(site, proxy):
    url = proxy.url(database_of(site))
    app = site.app(MODULE, broker_url=url, result_backend=url, broker_transport_options={"lease_seconds": 2})
    echo = app.tasks["echo"]
    result = await aio.enqueue(echo.s("before"))
    waiting = asyncio.create_task(aio.get(result))
    await until(lambda: site.count("result"))

    proxy.fall_silent()
    enqueues = [asyncio.create_task(aio.enqueue(echo.s())) for _ in range(50)]
    with pytest.raises(exceptions.TimeoutError):
        await aio.get(app.AsyncResult("other"), timeout=0.1)
    for task in enqueues:
        await cancel(task)
    assert not waiting.done()

    proxy.resume()
    await asyncio.to_thread(site.worker, MODULE, "--pool=solo")
    assert await waiting == "before"
    assert await aio.get(await aio.enqueue(echo.s("after")), timeout=60) == "after"


async def test_a_wait_outlasts_a_restart_and_ends_in_an_outage_that_is_too_long(tmp_path, monkeypatch):
    with Server(settings={"fsync": "off"}) as server:
        site = Site(server.create_database("restarted"), tmp_path)
        app = site.app(MODULE)
        result = await aio.enqueue(app.tasks["echo"].s())
        waiting = asyncio.create_task(aio.get(result))
        await until(lambda: site.count("result"))
        await asyncio.to_thread(server.stop)
        with pytest.raises(ConnectionLost):
            await aio.get(app.AsyncResult("with a timeout"), timeout=3)
        await asyncio.to_thread(server.start)
        app.backend.mark_as_done(result.id, "after the restart")
        assert await waiting == "after the restart"

        monkeypatch.setattr(Database, "result_outage_seconds", 1)
        await asyncio.to_thread(server.stop)
        with pytest.raises(ConnectionLost):
            await aio.get(app.AsyncResult("with no timeout"))
        site.close()


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_it_works_through_pgbouncer(postgres, site, driver):
    # What SQLAlchemy's manual prescribes for each driver behind a pooler.
    settings = {
        "psycopg": {"prepare_threshold": None},
        "asyncpg": {
            "statement_cache_size": 0,
            "prepared_statement_cache_size": 0,
            "prepared_statement_name_func": lambda: f"s{uuid.uuid4().hex}",
        },
    }

    async def request(number):
        async with AsyncSession(engine) as session, session.begin(), publish_on(session):
            result = await aio.enqueue(group(echo.s(number), echo.s(-number)))
        return await aio.get(result, timeout=60)

    site.worker(MODULE, "--pool=solo")
    with pgbouncer(postgres, database_of(site), pool_size=5) as url:
        echo = site.app(MODULE, broker_url=url, result_backend=url).tasks["echo"]
        engine = engine_for(driver, url, connect_args=settings[driver], pool_size=3, max_overflow=0)
        assert await asyncio.gather(*map(request, range(40))) == [[number, -number] for number in range(40)]
        await engine.dispose()


def test_a_process_exits_though_its_loop_has_stopped_in_the_middle_of_an_enqueue(site):
    script = """
import asyncio, psycopg
from celery import signals
from celery_workhorse import aio, publish_on
from tests.support import libpq_url
from tests.support.app import app

async def main():
    async with publish_on(await psycopg.AsyncConnection.connect(libpq_url(app.conf.broker_url))):
        await aio.enqueue(app.signature("echo"))

loop = asyncio.new_event_loop()
signals.before_task_publish.connect(lambda **_: loop.call_soon_threadsafe(loop.stop), weak=False)
task = loop.create_task(main())
loop.run_forever()
assert not task.done()
"""
    site.python(None, script)
    assert site.count("message") == 0


async def test_a_flow_of_notifications_does_not_put_the_poll_off_for_ever(site):
    app = site.app(MODULE, result_backend_transport_options={"poll_seconds": 0.3})
    app.backend.database.check()
    missed = asyncio.create_task(aio.get(app.AsyncResult("missed"), timeout=60))
    busy = asyncio.create_task(aio.get(app.AsyncResult("busy")))
    await until(lambda: site.count("result") == 2)
    # This also deletes the record of who waits, so the store notifies nobody.
    app.backend.forget("missed")
    app.backend.mark_as_done("missed", "polled")
    while not missed.done():
        app.backend.store_result("busy", None, "PROGRESS")
        await asyncio.sleep(0.01)
    assert missed.result() == "polled"
    await cancel(busy)


@pytest.mark.parametrize("kind", [None, *KINDS])
async def test_a_chord_that_is_cancelled_at_any_moment_is_whole_or_absent(site, monkeypatch, kind):
    # Each chord then takes five statements.
    monkeypatch.setattr(publishing, "_CHUNK_MESSAGES", 2)
    echo, delays = site.app(MODULE).tasks["echo"], random.Random(17)

    async def send(number):
        call = chord([echo.s().set(queue=str(number)) for _ in range(6)], echo.s())
        task = asyncio.create_task(aio.enqueue(call))
        await asyncio.sleep(delays.uniform(0, 0.03) if number % 10 else 0)
        if number % 10 != 5:
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    async def request(number):
        if kind is None:
            await send(number)
            return
        with contextlib.suppress(ConnectionLost):
            async with connect(kind, site.url) as connection, transaction(connection), publish_on(connection):
                await send(number)

    def is_whole():
        sizes = [size for (size,) in site.query("SELECT count(*) FROM workhorse.message GROUP BY queue")]
        return sizes and sizes == [6] * site.count("chord")

    for number in range(60):
        await request(number)
    # Outside a transaction, the last ones may still be under way.
    await until(is_whole)
