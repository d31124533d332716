import asyncio
import inspect
import uuid

import pytest

from tests.aio.tasks import KEY, MODULE


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs an ``async def`` test on a new loop, and fails it for an error that asyncio would only log."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    unhandled = []

    async def run():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        await test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})

    asyncio.run(run())
    assert unhandled == []
    return True


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.settings["workhorse_encryption_keys"] = [KEY]
    app = shared_site.app(MODULE)
    app.tasks["echo"].apply_async(queue="installs the schema")
    shared_site.query("CREATE TABLE orders (name text PRIMARY KEY)")
    return app


@pytest.fixture(scope="module")
def worker(shared_site, app):
    shared_site.environment["PGAPPNAME"] = "worker"
    return shared_site.worker(MODULE, "--pool=solo", "--queues=celery")


@pytest.fixture
def echo(app):
    return app.tasks["echo"]


class Queue:
    """A queue that only one test uses, and no worker reads."""

    def __init__(self, site):
        self.site = site
        self.name = str(uuid.uuid4())

    @property
    def ids(self):
        rows = self.site.query(
            "SELECT task_id FROM workhorse.message WHERE queue = %s ORDER BY id", self.name
        )
        return [task_id for (task_id,) in rows]


@pytest.fixture
def queue(shared_site, app):
    return Queue(shared_site)
