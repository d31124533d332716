"""``async def`` tasks. Each writes what it has done to a file, by the name that its call gives."""

import asyncio
import functools
import os
import time
from pathlib import Path

import psycopg
from celery import current_task
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from celery_workhorse import Concurrency, Contract, Unique, Version, aio, contract_task, publish_on
from tests.support import libpq_url, wait_until

MODULE = __name__


def notes(site, name):
    path = site.folder / f"{name}.notes"
    return path.read_text().split() if path.exists() else []


def wait_for_note(site, name, note, count=1):
    wait_until(lambda: notes(site, name).count(note) >= count, what=f"{name} to note {note}")


def register(app):
    def note(name, what):
        with Path(app.conf.test_folder, f"{name}.notes").open("a") as file:
            file.write(f"{what}\n")

    if app.conf.get("test_lifespan"):

        @aio.lifespan
        async def clients():
            note("lifespan", "opened")
            yield
            await asyncio.to_thread(note, "lifespan", "closed")

    _register_basics(app, note)
    _register_endings(app, note)
    _register_transactions(app, note)


def _register_basics(app, note):
    arrived = []

    @app.task(name="add")
    async def add(*numbers):
        await asyncio.sleep(0)
        return sum(sum(one) if isinstance(one, list) else one for one in numbers)

    @app.task(name="where")
    async def where():
        return os.getpid(), id(asyncio.get_running_loop())

    @app.task(name="parent", bind=True)
    async def parent(self):
        return self.request.parent_id

    @app.task(name="meet", bind=True)
    async def meet(self, count):
        def seen():
            return [self.request.id, current_task.request.id]

        async def later():
            await asyncio.sleep(0)
            return seen()

        arrived.append(self.request.id)
        while len(arrived) < count:
            await asyncio.sleep(0.01)
        ids = await asyncio.gather(later(), asyncio.create_task(later()), asyncio.to_thread(seen))
        children = [parent.delay(), await aio.enqueue(parent.s()), await asyncio.to_thread(parent.delay)]
        return [one for pair in [seen(), *ids] for one in pair], [child.id for child in children]

    @app.task(name="winding", bind=True, autoretry_for=[KeyError], default_retry_delay=0)
    async def winding(self, name):
        note(name, f"{self.request.retries}:{self.stopping}")
        self.update_state(state="PROGRESS")
        if self.request.retries == 0:
            raise KeyError
        if self.request.retries == 1:
            raise self.retry()
        return self.replace(add.s(1, 2))

    @app.task(name="fail")
    async def fail():
        raise KeyError("on purpose")

    @app.task(name="errback")
    async def errback(request, error, traceback, name):
        await asyncio.sleep(0)
        note(name, type(error).__name__)

    versions = [
        Version(1, parameters=["pin"], result={"maximum": 20}, sensitive_payload_keys=["pin"]),
        Version(
            2, sensitive_payload_keys=["pin"], result={"maximum": 20}, migrate=lambda old: old | {"more": 1}
        ),
    ]

    @contract_task(
        app, name="measure", contract=Contract(*versions[: app.conf.get("test_release", 2)]), max_retries=0
    )
    async def measure(pin, more=0):
        await asyncio.sleep(0)
        if pin.endswith("!"):
            raise ValueError(pin)
        return len(pin) + more

    @app.task(name="block")
    async def block(name):
        async def blocking():
            note(name, "blocking")
            wait_until(Path(app.conf.test_folder, name).exists)

        await asyncio.create_task(blocking())

    @app.task(name="unmarked", ignore_result=True)
    def unmarked():
        return asyncio.sleep(0)


def _register_endings(app, note):
    async def hang(self, name, *, stubborn=False, blocks=False):
        note(name, "started")
        try:
            if blocks:
                time.sleep(60)
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            if stubborn:
                await asyncio.Event().wait()
            raise
        finally:
            await asyncio.sleep(0.2)
            note(name, "finally")

    task = functools.partial(contract_task, app, bind=True)
    task(name="hang")(hang)
    task(name="hang_late", acks_late=True)(hang)
    task(name="hang_retrying", autoretry_for=[Exception], max_retries=1, default_retry_delay=0)(hang)
    task(name="hang_secretly", contract=Contract(Version(1, sensitive_payload_keys=["name"])))(hang)
    if app.conf.broker_url.startswith("workhorse"):
        task(name="hang_alone", limits=[Concurrency(1)])(hang)

    @task(name="finish_anyway")
    async def finish_anyway(self, name):
        note(name, "started")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return self.stopping

    @task(name="until_stopping")
    async def until_stopping(self, name):
        note(name, "started")
        while not self.stopping:
            await asyncio.sleep(0.01)
        return self.stopping

    @app.task(name="sleep")
    def sleep(name, seconds):
        note(name, "started")
        time.sleep(seconds)


def _register_transactions(app, note):
    if not app.conf.broker_url.startswith("workhorse"):
        return
    url = libpq_url(app.conf.broker_url)
    engine = create_async_engine(url.replace("://", "+asyncpg://", 1))

    async def connect(driver):
        return AsyncSession(engine) if driver == "asyncpg" else await psycopg.AsyncConnection.connect(url)

    async def write(connection, name, number):
        statement = f"INSERT INTO written VALUES ('{name}', {number})"
        await connection.execute(text(statement) if isinstance(connection, AsyncSession) else statement)

    @app.task(name="batches", bind=True, autoretry_for=[KeyError], default_retry_delay=0)
    async def batches(self, name, driver, after=0):
        for number in range(after + 1, 5):
            async with await connect(driver) as connection, publish_on(connection):
                await write(connection, name, number)
                await aio.checkpoint(self, after=number - 1)
                await aio.checkpoint(self, after=number)
                self.update_state(state="PROGRESS", meta={"current": number, "total": 4})
                if number == 3 and not self.request.retries:
                    raise KeyError
                await connection.commit()
        return after

    @app.task(name="count", bind=True)
    async def count(self, name, after=0):
        note(name, f"from{after}")
        for number in range(after + 1, 10**6):
            await asyncio.sleep(0.02)
            await aio.checkpoint(self, after=number)
            note(name, "saved")

    @app.task(name="finish", bind=True)
    async def finish(self, name, driver, then):
        if then == "direct":
            await self(name, driver, "return")
            return "its own"
        connection = await connect(driver)
        left_open.append(connection)
        await write(connection, name, 1)
        await aio.finish_on(connection, "recorded")
        if then == "leave open":
            return None
        await (connection.rollback() if then == "roll back" else connection.commit())
        await connection.close()
        if then == "hang":
            note(name, "committed")
            await asyncio.Event().wait()
        if then != "return":
            raise KeyError
        return "returned"

    left_open = []

    @contract_task(app, name="once", unique=Unique(seconds=600))
    def once(name): ...

    @app.task(name="race_for_key")
    async def race_for_key(name):
        is_taken = asyncio.Event()

        async def hold():
            async with await connect("psycopg") as connection, publish_on(connection):
                first = await aio.enqueue(once.s(name))
                is_taken.set()
                await asyncio.sleep(0.05)
            return first.id

        async def repeat():
            await is_taken.wait()
            return once.delay(name).id

        return await asyncio.gather(hold(), repeat(), repeat())
