"""``aio.get``."""

import asyncio
import gc
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chord, exceptions, group
from celery.result import ResultSet
from kombu.exceptions import ContentDisallowed, DecodeError

from celery_workhorse import ConfigurationError, WorkhorseError, aio
from tests.aio.helpers import cancel, locked, stalled, until
from tests.aio.tasks import MODULE
from tests.support import wait_until
from tests.system.faults.servers import drop_connections


def pending(app, count=1):
    return [app.AsyncResult(str(uuid.uuid4())) for _ in range(count)]


def watched(site, results):
    return site.count("result WHERE task_id = ANY (%s) AND waiters <> '{}'", [one.id for one in results])


def is_waiting_thread_alive():
    return any(thread.name == "workhorse-waiters" for thread in threading.enumerate())


@pytest.fixture
def without_polls(shared_site, app):
    """Within a test's time, only a notification can tell this app's waiters."""
    return shared_site.app(MODULE, result_backend_transport_options={"poll_seconds": 3600})


@pytest.mark.usefixtures("worker")
@pytest.mark.parametrize("propagate", [True, False])
async def test_it_returns_and_raises_what_get_does(app, propagate):
    add, fail, echo = app.tasks["add"], app.tasks["fail"], app.tasks["echo"]

    def calls():
        return [
            echo.s({"large": "x" * 20_000}),
            echo.s(1).set(ignore_result=True),
            fail.s(),
            fail.s() | echo.s(),
            group(add.s(1, 2), fail.s()),
            group(add.s(1, 2), add.s(1, 1) | group(echo.s(), add.s(1))),
            chord([add.s(1, 2), fail.s()], echo.s()),
            echo.s().set(expires=0.001, countdown=0.05),
        ]

    async def outcome(awaitable):
        try:
            return repr(await awaitable)
        except Exception as error:
            return f"raised {error!r}"

    async def with_get(result):
        return await asyncio.to_thread(result.get, timeout=30, propagate=propagate)

    for one, other in zip(calls(), calls(), strict=True):
        expected = await outcome(with_get(one.delay()))
        found = await outcome(aio.get(await aio.enqueue(other), timeout=30, propagate=propagate))
        assert "TimeoutError" not in expected
        # A chord's error names its member's id.
        assert found.partition("Dependency")[0] == expected.partition("Dependency")[0]


async def test_the_outcome_is_cached_on_the_result_and_fires_its_callbacks(shared_site, app):
    (result,), fired = pending(app), []
    result.then(fired.append)
    app.backend.mark_as_done(result.id, 7)
    assert await aio.get(result, timeout=30) == 7
    with locked(shared_site, "result"):
        assert (result.state, await aio.get(result), fired) == ("SUCCESS", 7, [result])


async def test_a_failed_member_or_earlier_step_ends_the_wait_for_the_rest(app):
    never, failed, step = pending(app, 3)
    step.parent = app.AsyncResult(failed.id)
    tasks = [asyncio.create_task(aio.get(one, timeout=30)) for one in (ResultSet([never, failed]), step)]
    app.backend.store_result(failed.id, KeyError("first"), "FAILURE")
    for task in tasks:
        with pytest.raises(KeyError, match="first"):
            await task


async def test_a_timeout_is_celerys_error_and_a_stored_result_needs_no_time(app):
    (result,) = pending(app)
    app.backend.store_result(result.id, {"done": 1}, "PROGRESS")
    for timeout in (0, 0.05):
        with pytest.raises(exceptions.TimeoutError):
            await aio.get(result, timeout=timeout)
    app.backend.mark_as_done(result.id, 1)
    assert await aio.get(result, timeout=0) == 1


async def test_a_thousand_waiters_use_the_threads_and_connections_of_one(shared_site):
    url = f"{shared_site.url}&application_name=thousand"
    app = shared_site.app(MODULE, result_backend=url, result_backend_transport_options={"poll_seconds": 3600})
    results = pending(app, 1000)

    def used():
        connections = shared_site.query(
            "SELECT pid FROM pg_stat_activity WHERE application_name = 'thousand'"
        )
        return set(threading.enumerate()), set(connections)

    tasks = [asyncio.create_task(aio.get(results[0]))]
    await until(lambda: watched(shared_site, results) == 1)
    threads, connections = used()
    tasks += [asyncio.create_task(aio.get(result)) for result in results[1:]]
    await until(lambda: watched(shared_site, results) == 1000)
    assert used()[0] <= threads
    assert (used()[1], len(connections)) == (connections, 2)

    storing = shared_site.app(MODULE).backend
    for result in results:
        storing.mark_as_done(result.id, result.id)
    assert await asyncio.gather(*tasks) == [result.id for result in results]
    assert used()[1] == connections


async def test_a_cancelled_wait_leaves_nothing_behind(shared_site, app):
    unknown, started = results = pending(app, 2)
    app.backend.store_result(started.id, None, "STARTED")
    ids, references = [unknown.id, started.id], [weakref.ref(result) for result in results]
    tasks = [asyncio.create_task(aio.get(result, timeout=3600)) for result in results]
    await until(lambda: shared_site.count("result WHERE task_id = ANY (%s) AND waiters <> '{}'", ids) == 2)
    while tasks:
        await cancel(tasks.pop())
    # Without a turn of the loop, so that the outcome does not depend on how soon the thread ends.
    wait_until(lambda: not is_waiting_thread_alive())

    rows = shared_site.query("SELECT state, waiters FROM workhorse.result WHERE task_id = ANY (%s)", ids)
    assert rows == [("STARTED", [])]
    assert asyncio.all_tasks() == {asyncio.current_task()}
    del unknown, started, results
    gc.collect()
    assert [reference() for reference in references] == [None, None]


async def test_cancelling_one_waiter_does_not_disturb_another_of_the_same_task(shared_site, without_polls):
    app = without_polls
    shared, blocking, alone = results = pending(app, 3)
    cancelled = asyncio.create_task(aio.get(ResultSet([app.AsyncResult(one.id) for one in results])))
    staying = asyncio.create_task(aio.get(shared, timeout=30))
    in_thread = asyncio.create_task(asyncio.to_thread(blocking.get, timeout=30))
    await until(lambda: watched(shared_site, results) == 3)
    await cancel(cancelled)
    await until(lambda: not watched(shared_site, [alone]))
    for result in (shared, blocking):
        app.backend.mark_as_done(result.id, "still heard")
    assert [await staying, await in_thread] == ["still heard"] * 2


async def test_with_the_database_stalled_the_loop_turns_and_waits_can_end(shared_site, app):
    cancelled, timed, patient = pending(app, 3)
    with locked(shared_site, "result"):
        tasks = [asyncio.create_task(aio.get(result)) for result in (cancelled, patient)]
        await until(lambda: stalled(shared_site))
        await cancel(tasks[0])
        with pytest.raises(exceptions.TimeoutError):
            await aio.get(timed, timeout=0.1)
        assert stalled(shared_site)
    app.backend.mark_as_done(patient.id, 1)
    assert await tasks[1] == 1


async def test_a_wait_outlasts_the_loss_of_its_connections(site):
    app = site.app(MODULE, result_backend_transport_options={"poll_seconds": 3600})
    results = pending(app, 2)
    app.backend.database.check()
    tasks = [asyncio.create_task(aio.get(result, timeout=60)) for result in results]
    await until(lambda: watched(site, results) == 2)
    assert drop_connections(site) >= 2
    for result, task in zip(results, tasks, strict=True):
        await asyncio.to_thread(app.backend.mark_as_done, result.id, "after the loss")
        assert await task == "after the loss"


async def test_without_notifications_a_flow_of_new_waiters_does_not_put_the_poll_off(shared_site, app):
    polling = shared_site.app(MODULE, result_backend_transport_options={"notify": False})
    (result,) = pending(polling)
    task, others = asyncio.create_task(aio.get(result, timeout=30)), []
    with pytest.raises(exceptions.TimeoutError):
        await aio.get(result, timeout=0)
    app.backend.mark_as_done(result.id, 1)
    while not task.done():
        others.append(asyncio.create_task(aio.get(pending(polling)[0])))
        await asyncio.sleep(0.001)
    assert task.result() == 1
    for other in others:
        await cancel(other)


async def test_a_bad_id_or_an_unreadable_result_fails_only_its_own_waiter(shared_site, app):
    good, pickled = pending(app, 2)
    shared_site.app(MODULE, result_serializer="pickle").backend.mark_as_done(pickled.id, 1)
    too_long = "".join(uuid.uuid4().hex for _ in range(300))
    results = [good, pickled, *map(app.AsyncResult, ["nul \0", "surrogate \ud800", too_long])]
    first, second, *rest = (asyncio.create_task(aio.get(result, timeout=30)) for result in results)
    with pytest.raises((ContentDisallowed, DecodeError)):
        await second
    for task in rest:
        with pytest.raises(WorkhorseError, match=r"cannot be stored as text|index row"):
            await task
    app.backend.mark_as_done(good.id, "unharmed")
    assert await first == "unharmed"


def test_loops_in_several_threads_share_one_watch_and_a_closed_loop_harms_none(shared_site, without_polls):
    app = without_polls
    orphan, *results = pending(app, 4)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    left_pending = loop.create_task(aio.get(orphan))
    loop.run_until_complete(until(lambda: watched(shared_site, [orphan])))
    loop.close()
    threads = set(threading.enumerate())
    with ThreadPoolExecutor(3, "loop") as pool:
        values = [pool.submit(asyncio.run, aio.get(result, timeout=30)) for result in results]
        wait_until(lambda: watched(shared_site, results) == 3)
        assert all(thread.name.startswith("loop") for thread in set(threading.enumerate()) - threads)
        for result in (orphan, *results):
            app.backend.mark_as_done(result.id, result.id)
    assert [value.result() for value in values] == [result.id for result in results]
    wait_until(lambda: not is_waiting_thread_alive())
    assert not left_pending.done()


@pytest.mark.parametrize(
    ("backend", "name"), [(None, "DisabledBackend"), ("cache+memory://", "CacheBackend")]
)
async def test_another_result_backend_is_refused(shared_site, backend, name):
    (result,) = pending(shared_site.app(MODULE, result_backend=backend))
    with pytest.raises(ConfigurationError, match=f"{name}.*asyncio.to_thread"):
        await aio.get(result, timeout=30)


async def test_a_database_that_does_not_exist_is_reported_at_once(postgres, shared_site):
    (result,) = pending(shared_site.app(MODULE, result_backend=postgres.url("missing")))
    with pytest.raises(WorkhorseError, match='"missing" does not exist'):
        await aio.get(result)
