"""Unique and debounced tasks on every driver."""

import asyncio
import contextlib
import inspect
import uuid

import psycopg2
import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from celery_workhorse import aio, publish_on
from tests.aio.helpers import KINDS, connect, every_driver, stalled, tables_holding, until
from tests.support import libpq_url

pytestmark = pytest.mark.usefixtures("app")


@contextlib.asynccontextmanager
async def block(kind, url):
    """Yields how to enqueue a signature, to commit and to roll back, all as coroutines."""

    def awaitable(function):
        async def call(*args, **kwargs):
            return function(*args, **kwargs)

        return function if inspect.iscoroutinefunction(function) else call

    async with contextlib.AsyncExitStack() as stack:
        if kind in KINDS:
            connection, enqueue = await stack.enter_async_context(connect(kind, url)), aio.enqueue
            await stack.enter_async_context(publish_on(connection))
        else:
            if kind == "psycopg2":
                connection = psycopg2.connect(libpq_url(url))
            else:
                address = url.replace("workhorse://", "postgresql+psycopg2://")
                connection = Session(sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool))
            stack.callback(connection.close)
            stack.enter_context(publish_on(connection))
            enqueue = awaitable(lambda call, **options: call.apply_async(**options))
        yield enqueue, awaitable(connection.commit), awaitable(connection.rollback)


every_connection = pytest.mark.parametrize("kind", [*KINDS, "psycopg2", "session on psycopg2"])


@every_connection
async def test_a_repeat_gets_the_first_calls_id_and_a_rollback_frees_the_key(shared_site, app, queue, kind):
    def call():
        return app.tasks["once"].s(queue.name).set(queue=queue.name)

    async with block(kind, shared_site.url) as (enqueue, commit, rollback):
        dropped = await enqueue(call())
        await rollback()
        first, repeat = await enqueue(call()), await enqueue(call())
        await commit()
        later = await enqueue(call())
        keyed = [await enqueue(app.signature("echo"), queue=queue.name, unique_key=queue.name) for _ in "ab"]
        await commit()
    assert [one.duplicate for one in (dropped, first, repeat, later, *keyed)] == [0, 0, 1, 1, 0, 1]
    assert first.id == repeat.id == later.id != dropped.id
    assert queue.ids == [first.id, keyed[1].id]


@every_connection
@pytest.mark.usefixtures("worker")
async def test_an_encrypted_argument_can_be_the_key_and_is_stored_nowhere(shared_site, app, queue, kind):
    token = f"secret-{uuid.uuid4()}"
    call = app.tasks["measure_once"].s
    async with block(kind, shared_site.url) as (enqueue, commit, rollback):
        dropped = await enqueue(call(token), queue=queue.name)
        await rollback()
        first, repeat = [await enqueue(call(token), queue=queue.name) for _ in range(2)]
        other = await enqueue(call(f"{token}!"))
        await commit()
    assert [one.duplicate for one in (dropped, first, repeat, other)] == [False, False, True, False]
    assert queue.ids == [first.id] == [repeat.id] != [dropped.id]
    assert await aio.get(other, timeout=30) == len(token) + 1
    assert tables_holding(shared_site, token) == []
    assert "message" in tables_holding(shared_site, first.id)


@every_connection
async def test_a_debounced_task_keeps_the_last_calls_arguments(shared_site, app, queue, kind):
    async with block(kind, shared_site.url) as (enqueue, commit, rollback):
        results = []
        for text, end in [("first", commit), ("second", commit), ("third", rollback)]:
            results.append(await enqueue(app.tasks["settle"].s(queue.name, text), queue=queue.name))
            await end()
    assert [result.id for result in results] == queue.ids * 3
    [(body,)] = shared_site.query("SELECT body FROM workhorse.message WHERE queue = %s", queue.name)
    assert b"second" in body


async def test_concurrent_calls_enqueue_one_task_and_each_knows_whether_it_was_the_repeat(app, queue):
    calls = [app.tasks["once"].s(f"{queue.name} {number % 5}") for number in range(50)]
    results = await asyncio.gather(*(aio.enqueue(call, queue=queue.name) for call in calls))
    assert sorted(result.id for result in results if not result.duplicate) == sorted(queue.ids)
    assert [result.id for result in results] == [result.id for result in results[:5]] * 10
    assert len(queue.ids) == 5


@every_driver
async def test_requests_that_wait_for_a_key_do_not_hold_up_its_holder(shared_site, app, queue, kind):
    def send(key):
        return aio.enqueue(app.tasks["once"].s(f"{queue.name} {key}"), queue=queue.name)

    async def request():
        async with block(kind, shared_site.url) as (_, commit, _):
            result = await send("contended")
            await commit()
        return result

    async with block(kind, shared_site.url) as (_, commit, _):
        first = await send("contended")
        others = asyncio.gather(*(request() for _ in range(12)))
        await until(lambda: stalled(shared_site) == 12)
        second = await send("another")
        await commit()
    assert {(result.id, result.duplicate) for result in await others} == {(first.id, True)}
    assert queue.ids == [first.id, second.id]
