"""``async with publish_on(...)``."""

import asyncio
import contextlib
import logging
import threading

import anyio
import asyncpg
import psycopg
import pytest
from celery import chord, group
from celery.exceptions import TimeoutError
from fastapi import Depends, FastAPI
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker

from celery_workhorse import ConfigurationError, ConnectionLost, ContractValidationError, aio, publish_on
from celery_workhorse.beat import list_schedules
from tests.aio.helpers import (
    cancel,
    connect,
    engine_for,
    every_driver,
    every_kind,
    execute,
    locked,
    savepoint,
    stalled,
    transaction,
    until,
)
from tests.support import libpq_url


@pytest.fixture
def site(shared_site, app):
    return shared_site


@pytest.fixture
def send(echo, queue):
    return lambda value=None: aio.enqueue(echo.s(value), queue=queue.name)


def has_order(site, queue):
    return bool(site.query("SELECT FROM orders WHERE name = %s", queue.name))


@every_kind
async def test_a_task_exists_only_once_its_transaction_commits(site, queue, send, kind):
    async with connect(kind, site.url) as connection, publish_on(connection):
        # The enqueue is the first statement of each of these transactions.
        first = await send()
        assert queue.ids == []
        await connection.commit()
        assert queue.ids == [first.id]

        await send()
        await connection.rollback()
        third = await send()
        await connection.commit()
    assert queue.ids == [first.id, third.id]


@every_kind
async def test_a_savepoint_takes_back_only_its_own_tasks(site, queue, send, kind):
    async with connect(kind, site.url) as connection, transaction(connection), publish_on(connection):
        before = await send()
        with contextlib.suppress(ZeroDivisionError):
            async with savepoint(connection):
                await send()
                raise ZeroDivisionError
        async with savepoint(connection):
            after = await send()
    assert queue.ids == [before.id, after.id]


@every_kind
async def test_two_requests_on_one_loop_keep_to_their_own_transactions(site, queue, send, kind):
    turns, committed = [], []

    async def request(commits):
        async with connect(kind, site.url) as connection, publish_on(connection):
            for step in range(1, 4):
                result = await send()
                committed.extend([result.id] if commits else [])
                turns.append(commits)
                await until(lambda step=step: len(turns) >= 2 * step)
            await (connection.commit() if commits else connection.rollback())

    async def outside_both():
        await until(lambda: len(turns) >= 2)
        committed.append((await send()).id)

    await asyncio.gather(request(True), request(False), outside_both())
    assert (len(committed), sorted(queue.ids)) == (4, sorted(committed))


@every_driver
@pytest.mark.usefixtures("worker")
async def test_canvases_contracts_and_secrets_commit_and_roll_back_whole(site, app, kind):
    add, total, ship = app.tasks["add"], app.tasks["total"], app.tasks["ship"]

    async def send_all():
        calls = [
            add.s(1, 2) | add.s(3),
            group(ship.s(1), ship.s(2).set(countdown=0.1, priority=3)),
            chord([add.s(n, n) for n in range(3)], total.s()),
            ship.s(4),
            app.tasks["measure"].s("top secret").set(countdown=0.1),
        ]
        return [await aio.enqueue(call) for call in calls]

    chords = site.count("chord")
    async with connect(kind, site.url) as connection, publish_on(connection):
        dropped = await send_all()
        await connection.rollback()
        for call in (ship.s("one"), group(ship.s(1), ship.s("two"))):
            with pytest.raises(ContractValidationError):
                await aio.enqueue(call)
        results = await send_all()
        await connection.commit()
    assert [await aio.get(result, timeout=30) for result in results] == [6, [1, 2], 6, 4, 10]
    assert (dropped[3].state, site.count("chord")) == ("PENDING", chords + 1)


@every_driver
async def test_child_tasks_join_one_at_a_time_and_the_block_waits_for_them(site, queue, send, kind):
    async with connect(kind, site.url) as connection:
        async with transaction(connection), publish_on(connection):
            await send()
            threads = threading.active_count()
            await asyncio.gather(*(send() for _ in range(30)))
            assert threading.active_count() <= threads + 2
            unawaited = [asyncio.create_task(send()) for _ in range(3)]
            await asyncio.sleep(0)
            assert queue.ids == []
        assert all(task.done() for task in unawaited)
    assert len(queue.ids) == 34


@every_driver
async def test_when_one_of_a_gather_fails_no_other_escapes_the_rollback(site, app, queue, send, kind):
    async def request():
        async with transaction(connection), publish_on(connection):
            calls = [send(), aio.enqueue(app.tasks["ship"].s("bad")), *(send() for _ in range(5))]
            tasks.extend(map(asyncio.create_task, calls))
            await asyncio.gather(*tasks)

    tasks = []
    async with connect(kind, site.url) as connection:
        with pytest.raises(ContractValidationError):
            await request()
        with pytest.raises(ConfigurationError, match="block ended before this enqueue did"):
            await tasks[-1]
        await asyncio.gather(*tasks, return_exceptions=True)
        await connection.commit()
    assert queue.ids == []


async def test_a_plain_delay_is_refused_and_none_enqueues_at_once(site, echo, queue, send):
    async with connect("session on asyncpg", site.url) as session, publish_on(session):
        for call in (echo.s(), group(echo.s(), echo.s()), chord([echo.s(), echo.s()], echo.s())):
            with pytest.raises(ConfigurationError, match=r"await aio\.enqueue"):
                call.apply_async(queue=queue.name)
        with pytest.raises(ConfigurationError, match=r"await aio\.enqueue"):
            await asyncio.to_thread(echo.apply_async, queue=queue.name)
        with pytest.raises(ConfigurationError, match="event loop has copied the context"):
            await asyncio.to_thread(lambda: asyncio.run(send()))
        async with publish_on(None):
            apart = [await send(), echo.apply_async(queue=queue.name)]
        await send()
    assert queue.ids == [result.id for result in apart]


async def test_as_a_decorator_it_covers_all_of_a_coroutine(site, queue, send):
    @publish_on(None)
    async def alert():
        return await send()

    async with connect("psycopg", site.url) as connection:

        @publish_on(connection)
        async def order():
            await send()
            return await alert()

        sent = await order()
        await connection.rollback()
    assert queue.ids == [sent.id]


@pytest.mark.parametrize("path", ["/plain", "/coroutine", "/awaited"])
async def test_a_block_in_a_plain_dependency_of_fastapi_raises_before_a_task_is_sent(site, echo, queue, path):
    web, call = FastAPI(), echo.s().set(queue=queue.name)

    def transaction():
        with psycopg.connect(libpq_url(site.url)) as connection, publish_on(connection):
            yield

    @web.get("/plain", dependencies=[Depends(transaction)])
    def plain():
        call.delay()

    @web.get("/coroutine", dependencies=[Depends(transaction)])
    async def coroutine():
        call.delay()

    @web.get("/awaited", dependencies=[Depends(transaction)])
    async def awaited():
        await aio.enqueue(call)

    for _ in range(20):
        with pytest.raises(ConfigurationError, match="in the endpoint"):
            await request(web, path)
    assert queue.ids == []
    assert [call.delay().id] == queue.ids


async def test_a_block_in_a_plain_endpoint_of_fastapi_joins_and_disturbs_no_other_request(site, echo, queue):
    web, call = FastAPI(), echo.s().set(queue=queue.name)
    is_open, may_end = threading.Event(), threading.Event()

    @web.get("/")
    def endpoint():
        with psycopg.connect(libpq_url(site.url)) as connection, publish_on(connection):
            call.delay()
            is_open.set()
            may_end.wait(30)

    serving = asyncio.create_task(request(web, "/"))
    await until(is_open.is_set)
    assert [(await aio.enqueue(call)).id] == queue.ids
    may_end.set()
    await serving
    assert len(queue.ids) == 2


async def request(web, path):
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
    await web(scope, asyncio.Event().wait, lambda _: asyncio.sleep(0))


@every_kind
async def test_a_block_that_ends_with_only_tasks_after_its_commit_raises(site, send, kind):
    async with connect(kind, site.url) as connection:
        await execute(connection, "SELECT 1")

        @publish_on(connection)
        async def commit_and_send():
            await connection.commit()
            await send()

        with pytest.raises(ConfigurationError, match="enqueued after a commit"):
            await commit_and_send()


@every_driver
async def test_awaiting_a_task_of_the_callers_open_transaction_raises(site, send, kind):
    async with connect(kind, site.url) as connection:
        async with publish_on(connection):
            (result,) = await asyncio.gather(send())
        with pytest.raises(ConfigurationError, match="Commit first"):
            await aio.get(result, timeout=2)
        with pytest.raises(TimeoutError):
            # Another asyncio task may wait for this one's commit.
            await asyncio.create_task(aio.get(result, timeout=0))
        await connection.commit()
        with pytest.raises(TimeoutError):
            await aio.get(result, timeout=0)


async def test_a_task_that_outlives_the_block_enqueues_at_once(site, queue, send):
    async def later():
        await ended.wait()
        return await send()

    ended = asyncio.Event()
    async with connect("psycopg", site.url) as connection:
        async with publish_on(connection):
            task = asyncio.create_task(later())
        ended.set()
        assert [(await task).id] == queue.ids


@every_driver
async def test_in_autocommit_a_task_is_enqueued_at_once(site, queue, send, kind):
    async with connect(kind, site.url, autocommit=True) as connection, publish_on(connection):
        result = await send()
        assert queue.ids == [result.id]
        await execute(connection, "BEGIN")
        await send()
        await execute(connection, "ROLLBACK")
    assert queue.ids == [result.id]


@every_driver
async def test_an_enqueue_that_is_cancelled_halfway_is_finished(site, echo, queue, send, kind):
    members = [echo.s().set(queue=queue.name) for _ in range(3)]
    async with connect(kind, site.url) as connection, transaction(connection), publish_on(connection):
        await execute(connection, f"INSERT INTO orders VALUES ('{queue.name}')")
        # A chord's second statement is the first one that needs this table.
        with locked(site, "message"):
            task = asyncio.create_task(aio.enqueue(chord(members, echo.s())))
            not_begun = asyncio.create_task(send())
            await until(lambda: stalled(site))
            await cancel(not_begun)
            task.cancel()
            await asyncio.sleep(0)
        await cancel(task)
    assert (len(queue.ids), has_order(site, queue)) == (3, True)


@every_driver
async def test_a_cancelled_enqueue_that_cannot_be_finished_ends_its_transaction(site, echo, queue, kind):
    async def request():
        async with transaction(connection), publish_on(connection):
            await execute(connection, f"INSERT INTO orders VALUES ('{queue.name}')")
            members = [echo.s().set(queue=queue.name) for _ in range(3)]
            task = asyncio.create_task(aio.enqueue(chord(members, echo.s())))
            await until(lambda: stalled(site))
            await cancel(task)

    await aio.enqueue(echo.s(), queue=queue.name)
    chords = site.count("chord")
    async with connect(kind, site.url) as connection:
        with locked(site, "message"):
            with pytest.raises(ConnectionLost, match="its whole transaction rolled back"):
                await request()
            await until(lambda: not stalled(site))
    assert (len(queue.ids), has_order(site, queue), site.count("chord")) == (1, False, chords)


async def test_a_request_that_anyio_cancels_gives_its_pool_a_working_connection(site, queue, send):
    async def request():
        async with sessions.begin() as session, publish_on(session):
            return await send()

    engine = engine_for("asyncpg", site.url, pool_size=1, max_overflow=0)
    sessions = async_sessionmaker(engine)
    before = await request()
    with locked(site, "message"):
        async with anyio.create_task_group() as requests:
            requests.start_soon(request)
            await until(lambda: stalled(site))
            requests.cancel_scope.cancel()
    after = await request()
    await engine.dispose()
    assert queue.ids == [before.id, after.id]


@every_driver
async def test_a_failed_statement_raises_the_drivers_error_and_is_not_repeated(site, queue, send, kind):
    error = asyncpg.LockNotAvailableError if "asyncpg" in kind else psycopg.errors.LockNotAvailable
    before = await send()
    async with connect(kind, site.url) as connection, publish_on(connection):
        await execute(connection, "SET LOCAL lock_timeout = 1")
        with locked(site, "message"), pytest.raises(error):
            await send()
        await connection.rollback()
        after = await send()
        await connection.commit()
    assert queue.ids == [before.id, after.id]


@every_driver
async def test_another_database_is_refused_and_its_transaction_stays_usable(postgres, queue, send, kind):
    async with connect(kind, postgres.url()) as connection, publish_on(connection):
        with pytest.raises(ConfigurationError, match='database "postgres", but the broker is'):
            await send()
        await execute(connection, "SELECT 1")
    assert queue.ids == []


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_a_scoped_session_joins_and_sqlalchemy_logs_no_payload(site, queue, send, caplog, driver):
    caplog.set_level(logging.DEBUG, "sqlalchemy")
    engine = engine_for(driver, site.url)
    session = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
    async with publish_on(session):
        result = await send("not for the log")
        assert queue.ids == []
        await session.commit()
    await session.remove()
    await engine.dispose()
    assert queue.ids == [result.id]
    assert "COMMIT" in caplog.text
    assert "not for the log" not in caplog.text


async def test_a_connection_of_the_wrong_kind_is_told_which_block_to_use(site, echo):
    advice = r"psycopg\.Connection\. .* write `with publish_on"
    with psycopg.connect(libpq_url(site.url)) as connection, pytest.raises(ConfigurationError, match=advice):
        await publish_on(connection).__aenter__()
    async with connect("session on asyncpg", site.url) as session:
        with pytest.raises(ConfigurationError, match=r"AsyncSession\. .* write `async with publish_on"):
            publish_on(session).__enter__()

        def on_its_synchronous_side(inner):
            with publish_on(inner):
                echo.delay()

        with pytest.raises(ConfigurationError, match=r"asynchronous driver postgresql\+asyncpg"):
            await session.run_sync(on_its_synchronous_side)


@every_driver
async def test_a_schedule_is_set_and_deleted_in_the_transaction(site, app, echo, kind):
    await aio.set_schedule(f"{kind}: old", echo.s(1), 60)
    async with connect(kind, site.url) as connection, publish_on(connection):
        for end, left in ((connection.rollback, "old"), (connection.commit, "new")):
            await aio.set_schedule(f"{kind}: new", echo.s(1), "0 9 * * 1", timezone="Asia/Tokyo")
            assert await aio.delete_schedule(f"{kind}: old", app=app)
            await end()
            assert [one.name for one in list_schedules(prefix=kind, app=app)] == [f"{kind}: {left}"]
