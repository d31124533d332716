"""``async def`` tasks with the URL alone, under tracers, and under the pytest plugin."""

import asyncio
import json

from celery_workhorse import aio
from celery_workhorse.testing import Broker
from tests.aio import async_tasks, plain_async_tasks
from tests.contrib.telemetry_tasks import start_opentelemetry, start_sentry
from tests.support import wait_until

EAGER = """
from tests.support.app import app
print(app.tasks["shift"].delay({"x": 1}).get())
"""


def register(app):
    if app.conf.get("test_observers"):
        spans, events = start_opentelemetry(), start_sentry("unredacted")
    arrived = []

    @app.task(name="traced", bind=True)
    async def traced(self):
        import sentry_sdk
        from opentelemetry import trace

        def in_thread():
            trace.get_tracer("test").start_span(f"inside {self.request.id}").end()

        sentry_sdk.set_tag("mine", self.request.id)
        arrived.append(self.request.id)
        while len(arrived) < 3:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(in_thread)
        raise KeyError(self.request.id)

    @app.task(name="observed")
    def observed():
        return spans(), events()


def test_the_url_alone_is_enough_on_a_worker_and_in_eager_mode(site):
    site.worker(plain_async_tasks.MODULE, "--pool=solo")
    assert site.app(plain_async_tasks.MODULE).tasks["shift"].delay({"x": 1}).get(timeout=30) == {"x": 2}
    assert site.python(plain_async_tasks.MODULE, EAGER, task_always_eager=True).stdout == "{'x': 2}\n"


def test_each_call_has_its_own_trace_and_sentry_sees_its_error(site):
    site.worker(__name__, "--pool=threads", "--concurrency=3", test_observers=True)
    tasks = site.app(__name__).tasks
    results = [tasks["traced"].delay() for _ in range(3)]
    ids = {result.get(timeout=30, propagate=False).args[0] for result in results}

    def observed():
        spans, events = ([*map(json.loads, texts)] for texts in tasks["observed"].delay().get(timeout=30))
        runs = {
            span["context"]["span_id"]: span["attributes"]["messaging.message.id"]
            for span in spans
            if span["name"] == "run/traced"
        }
        return len(runs) == 3 and (spans, events, runs)

    spans, events, runs = wait_until(observed)
    inside = {span["name"]: runs[span["parent_id"]] for span in spans if span["name"].startswith("inside")}
    assert inside == {f"inside {one}": one for one in ids}
    errors = [(event["tags"]["mine"], event["exception"]["values"][-1]) for event in events]
    caught = {tag: error["value"] for tag, error in errors if error["mechanism"]["type"] == "celery"}
    assert caught == {one: repr(one) for one in ids}


async def test_drain_runs_them_from_an_async_test(site):
    with Broker(site.app(async_tasks.MODULE), site.url) as broker:
        result = await aio.enqueue(broker.app.tasks["winding"].s("one"))
        assert [call.task for call in broker.drain()] == ["winding"] * 3 + ["add"]
        assert await aio.get(result, timeout=10) == 3
