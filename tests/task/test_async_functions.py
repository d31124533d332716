"""``async def`` tasks in eager mode and in direct calls, and what is refused."""

import asyncio
import functools
import inspect

import flask
import pydantic
import pytest
from celery import Celery, Task, chord, current_app, current_task

from celery_workhorse import (
    ConfigurationError,
    Contract,
    ContractDefinitionError,
    ContractTask,
    ContractValidationError,
    Version,
    aio,
    contract_task,
)
from celery_workhorse.task import event_loop, lifespans

REFUSAL = "rows is an async generator function"


async def rows():
    yield 1


class Point(pydantic.BaseModel):
    x: int


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setattr(lifespans, "_registered", [])
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.update(task_always_eager=True, workhorse_history="off")
    app.task = functools.partial(app.task, shared=False)
    yield app
    event_loop.close()


def register(app):
    app.task(name="rows", ignore_result=True)(rows)


def test_an_async_generator_is_refused_where_it_is_defined(app):
    with pytest.raises(ContractDefinitionError, match=REFUSAL):
        contract_task(app, name="rows", lazy=False)(rows)
    app.task(name="opts_in", base=ContractTask, lazy=False)(register)
    with pytest.raises(ContractDefinitionError, match=REFUSAL):
        app.task(name="plain.rows", lazy=False)(rows)


def test_with_only_the_url_an_async_generator_is_refused_by_a_producer_and_by_a_worker(site):
    with pytest.raises(ContractDefinitionError, match=REFUSAL):
        site.app(__name__).tasks["rows"].delay()
    worker = site.worker(__name__, "--pool=solo", wait=False)
    worker.wait_for_log(REFUSAL)
    assert worker.popen.wait(30) != 0


def test_an_eager_call_is_awaited_and_a_direct_call_returns_the_coroutine(app):
    @app.task(bind=True)
    async def whoami(self):
        await asyncio.sleep(0)
        return self.request.id, self.request.called_directly

    assert whoami.apply_async(task_id="mine").get() == ("mine", False)
    assert inspect.iscoroutinefunction(whoami.run)
    assert asyncio.run(whoami()) == asyncio.run(whoami.s()()) == (None, True)

    async def from_another_loop():
        return whoami.apply(task_id="theirs").get()

    assert asyncio.run(from_another_loop()) == ("theirs", False)


def test_a_coroutine_has_its_callers_app_and_a_direct_call_in_it_has_its_own_task(app):
    @app.task(name="inner")
    async def inner():
        await asyncio.sleep(0)
        return current_task.name

    @app.task(name="outer", bind=True)
    async def outer(self, depth):
        names = [await inner(), current_task.name, current_app._get_current_object() is app]
        return await self(depth - 1) if depth else names

    before = current_app._get_current_object()
    app.set_current()
    try:
        assert outer.delay(2).get() == ["inner", "outer", True]
    finally:
        before.set_current()


def test_eager_calls_from_a_coroutine_run_on_its_own_loop(app):
    @app.task(bind=True)
    async def child(self, number):
        await asyncio.sleep(0.001)
        return number, id(asyncio.get_running_loop()), self.request.args[0]

    @app.task
    async def parent():
        async def send(number):
            return child.delay(number).result

        found = await asyncio.gather(*map(send, range(100)))
        found.append((await aio.enqueue(child.s(100))).result)
        return found == [(number, id(asyncio.get_running_loop()), number) for number in range(101)]

    assert parent.delay().get() is True


def test_eager_enqueues_nest_deeper_than_there_are_threads_for_enqueues(app):
    @app.task
    async def count(down):
        return down and 1 + (await aio.enqueue(count.s(down - 1))).result

    assert count.delay(10).get() == 10


def test_an_eager_call_can_wait_for_a_coroutine_that_its_caller_has_started(app):
    released = asyncio.Event()

    @app.task
    async def child():
        return await released.wait()

    @app.task
    async def parent():
        async def release():
            released.set()

        releasing = asyncio.create_task(release())
        return child.delay().result and releasing.done()

    assert parent.delay().get() is True


def test_eager_retries_canvases_contracts_and_models(app):
    @app.task(bind=True, autoretry_for=[KeyError])
    async def double(self, number):
        if self.request.retries == 0:
            raise KeyError
        if self.request.retries == 1:
            raise self.retry()
        return 2 * number

    @contract_task(
        app, max_retries=0, contract=Contract(Version(1, result={"type": "integer", "maximum": 9}))
    )
    async def total(numbers):
        return sum(numbers)

    @app.task(pydantic=True, autoretry_for=[KeyError])
    async def shift(point: Point) -> Point:
        return Point(x=point.x + 1)

    assert chord([double.s(1), double.s(2)], total.s()).delay().get() == 6
    assert total.map([[1, 2], [3, 4]]).delay().get() == [3, 7]
    assert isinstance(total.delay([5, 5]).result, ContractValidationError)
    assert shift.delay({"x": 1}).get() == {"x": 2}


class RunsItItself(Task):
    def __call__(self, *args, **kwargs):
        return asyncio.run(self.run(*args, **kwargs))


class InFlask(Task):
    def __call__(self, *args, **kwargs):
        with flask.Flask("shop").app_context():
            return self.run(*args, **kwargs)


class AwaitsInFlask(Task):
    async def __call__(self, *args, **kwargs):
        with flask.Flask("shop").app_context():
            return await self.run(*args, **kwargs)


@pytest.mark.parametrize("base", [InFlask, AwaitsInFlask])
@pytest.mark.parametrize("contract", [None, Contract(Version(1, result={"type": "array"}))])
def test_a_base_class_with_its_own_call_gives_the_coroutine_its_context(app, base, contract):
    @contract_task(app, base=base, bind=True, contract=contract, autoretry_for=[KeyError])
    async def in_context(self):
        await asyncio.sleep(0)
        if not self.request.retries:
            raise KeyError
        return [flask.current_app.name, self.request.retries]

    assert in_context.delay().get() == ["shop", 1]


def test_a_base_class_or_a_decorator_may_run_the_coroutine_itself(app):
    async def later():
        return "awaited"

    assert app.task(name="by base", base=RunsItItself)(later).delay().get() == "awaited"
    runs = functools.wraps(later)(lambda: asyncio.run(later()))
    assert app.task(name="by decorator")(runs).delay().get() == "awaited"
    assert app.task(name="hidden")(functools.wraps(later)(lambda: later())).delay().get() == "awaited"


def test_a_cancellation_or_an_exit_inside_fails_one_call_and_leaves_the_loop_running(app):
    @app.task
    async def cancels_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(10)

    @app.task
    async def exits_in_background():
        async def leave():
            raise SystemExit

        await asyncio.wait([task := asyncio.create_task(leave())])
        return type(task.exception()).__name__

    with pytest.raises(RuntimeError, match="cancelled by its own code"):
        cancels_itself.delay().get()
    assert exits_in_background.delay().get() == "SystemExit"


def test_a_lifespan_is_tried_again_after_an_error_and_closes_before_what_was_left_running(app):
    events = []

    @aio.lifespan
    async def clients():
        events.append(f"opening in {(current_task and current_task.name) or 'no task'}")
        if len(events) == 1:
            raise ConnectionError
        yield
        await asyncio.sleep(0)
        events.append("closed")

    async def background():
        try:
            await asyncio.Event().wait()
        finally:
            events.append("cancelled")

    @app.task
    async def start():
        started.append(asyncio.create_task(background()))

    started = []
    assert isinstance(start.delay().result, ConnectionError)
    assert [start.delay().state, start.delay().state] == ["SUCCESS"] * 2
    event_loop.close()
    assert events == ["opening in no task"] * 2 + ["closed"] + ["cancelled"] * 2
    assert started[0].get_loop().is_closed()
    with pytest.raises(ConfigurationError, match="one `yield`"):
        aio.lifespan(background)
