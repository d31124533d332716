"""``aio.enqueue`` outside a transaction."""

import asyncio
import contextvars
import threading

import psycopg
import pytest
import redis
from celery import chord, group, signals, signature

from celery_workhorse import ConfigurationError, ContractValidationError, aio, publish_on
from tests.aio.helpers import cancel, connect, locked, stalled, until
from tests.aio.tasks import MODULE
from tests.contrib import transaction_tasks
from tests.support import libpq_url

pytestmark = pytest.mark.usefixtures("worker")


async def test_tasks_and_canvases_run(app):
    add, total = app.tasks["add"], app.tasks["total"]
    results = await asyncio.gather(
        aio.enqueue(add.s(1, 2), countdown=0.1, task_id="chosen"),
        aio.enqueue(add.s(1), args=[5]),
        aio.enqueue(add.s(1, 2) | add.s(4)),
        aio.enqueue(group(add.s(n, n) for n in range(3))),
        aio.enqueue(chord([add.s(n, n) for n in range(3)], total.s())),
        aio.enqueue(add.chunks([(1, 1), (2, 2), (3, 3)], 2)),
        aio.enqueue(group([])),
    )
    assert results[0].id == "chosen"
    values = [await aio.get(result, timeout=30) for result in results]
    assert values == [3, 6, 7, [0, 2, 4], 6, [[2, 4], [6]], []]


async def test_a_contract_is_checked_and_a_group_is_refused_whole(app, queue):
    ship = app.tasks["ship"]
    for call in (ship.s("one"), group(ship.s(1), ship.s("two"))):
        with pytest.raises(ContractValidationError):
            await aio.enqueue(call, queue=queue.name)
    good = await aio.enqueue(ship.s(3), queue=queue.name)
    assert queue.ids == [good.id]


async def test_a_secret_is_encrypted_and_reaches_the_task(shared_site, app, queue):
    call = app.tasks["measure"].s("top secret")
    await aio.enqueue(call, queue=queue.name)
    [(row,)] = shared_site.query(
        "SELECT envelope || encode(body, 'escape') FROM workhorse.message WHERE queue = %s", queue.name
    )
    assert "contract_key_ids" in row
    assert "top secret" not in row
    assert await aio.get(await aio.enqueue(call), timeout=30) == 10


async def test_the_current_app_and_the_context_go_along(app, queue):
    request, seen = contextvars.ContextVar("request"), []

    def note(**_):
        seen.append(request.get())

    app.set_current()
    request.set("this one")
    # Once a weak receiver has died, Celery 5.5 overlooks new ones in an app that has already published.
    signals.before_task_publish.connect(note, weak=False)
    try:
        result = await aio.enqueue(signature("of.no.app"), queue=queue.name)
    finally:
        signals.before_task_publish.disconnect(note)
    assert (queue.ids, seen) == ([result.id], ["this one"])


async def test_in_a_task_the_child_knows_its_parent_and_waiting_for_it_is_refused(app):
    parent = await aio.enqueue(app.tasks["enqueue_child"].s())
    child = app.AsyncResult(await aio.get(parent, timeout=30))
    assert await aio.get(child, timeout=30) == parent.id
    with pytest.raises(RuntimeError, match="Never call"):
        await aio.get(await aio.enqueue(app.tasks["await_child"].s()), timeout=30)


async def test_cancelled_enqueues_return_at_once_and_are_whole_or_absent(shared_site, echo, queue):
    def members(number):
        return [f"{queue.name} {number} {member}" for member in range(3)]

    await aio.enqueue(echo.s(), queue=queue.name, task_id="declares the queue")
    calls = [group(echo.s().set(task_id=name, queue=queue.name) for name in members(n)) for n in range(20)]
    with locked(shared_site, "message"):
        tasks = [asyncio.create_task(aio.enqueue(call)) for call in calls]
        await until(lambda: stalled(shared_site) == 4)
        # The loop's own threads are still free.
        assert await asyncio.to_thread(lambda: True)
        for task in tasks:
            await cancel(task)
    await until(lambda: len(queue.ids) == 13)
    last = await aio.enqueue(echo.s(), queue=queue.name)
    assert sorted(queue.ids[1:-1]) == [name for number in range(4) for name in members(number)]
    assert queue.ids[-1] == last.id


async def test_a_thousand_at_once_share_a_few_threads(echo, queue):
    before = threading.active_count()
    results = await asyncio.gather(*(aio.enqueue(echo.s(n), queue=queue.name) for n in range(1000)))
    assert sorted(queue.ids) == sorted(result.id for result in results)
    assert threading.active_count() <= before + 4


async def test_eager_mode_runs_the_task(shared_site):
    tasks = shared_site.app(MODULE, task_always_eager=True, result_backend=None).tasks
    assert await aio.get(await aio.enqueue(group(tasks["add"].s(1, 2), tasks["ship"].s(4)))) == [3, 4]
    failed = await aio.enqueue(tasks["fail"].s())
    assert isinstance(await aio.get(failed, propagate=False), KeyError)
    with pytest.raises(KeyError):
        await aio.get(failed)


async def test_another_broker_gets_the_task_but_not_from_a_transaction(shared_site, redis_url):
    echo = shared_site.app(transaction_tasks.MODULE, broker_url=redis_url).tasks["echo"]
    await aio.enqueue(echo.s())
    async with connect("psycopg", shared_site.url) as connection, publish_on(connection):
        with pytest.raises(ConfigurationError, match="The broker is redis"):
            await aio.enqueue(echo.s())
        with pytest.raises(ConfigurationError, match=r"aio\.enqueue"):
            echo.delay()
    with redis.Redis.from_url(redis_url) as client:
        assert client.llen("celery") == 1


async def test_a_synchronous_transaction_is_not_left_out_silently(shared_site, echo, queue):
    with psycopg.connect(libpq_url(shared_site.url)) as connection, publish_on(connection):
        with pytest.raises(ConfigurationError, match="a synchronous connection"):
            await aio.enqueue(echo.s(), queue=queue.name)
        with publish_on(None):
            apart = await aio.enqueue(echo.s(), queue=queue.name)
        assert queue.ids == [apart.id]


async def test_what_is_no_signature_or_no_result_is_named(echo):
    with pytest.raises(TypeError, match=r"task\.s\(1, 2\), and not a "):
        await aio.enqueue(echo)
    with pytest.raises(TypeError, match="not a str"):
        await aio.get("an id")


def test_a_forked_child_enqueues_and_waits_beside_its_parent(shared_site):
    script = """
import asyncio, multiprocessing, os, threading
from celery_workhorse import aio, publish_on
from tests.aio.helpers import connect
from tests.support.app import app

async def echo(value):
    async with connect("psycopg", app.conf.broker_url) as connection, publish_on(connection):
        joined = await aio.enqueue(app.tasks["echo"].s(value))
        await connection.commit()
    alone = await aio.enqueue(app.tasks["echo"].s(value))
    assert [await aio.get(result, timeout=30) for result in (joined, alone)] == [value, value]

values = []
late = app.AsyncResult("after the fork")
waiter = threading.Thread(target=lambda: values.append(asyncio.run(aio.get(late, timeout=90))))
waiter.start()
asyncio.run(echo("before"))
if not (pid := os.fork()):
    asyncio.run(echo("child"))
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(echo("process")))
child.start()
child.join()
assert child.exitcode == 0
asyncio.run(aio.enqueue(app.tasks["echo"].s("parent"), task_id=late.id))
waiter.join()
assert values == ["parent"]
"""
    shared_site.python(MODULE, script)
