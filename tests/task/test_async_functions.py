"""Celery never awaits an ``async def`` task, so it is refused."""

import asyncio
import functools

import pytest
from celery import Celery, Task

from celery_workhorse import ContractDefinitionError, ContractTask, contract_task

REFUSAL = "later is an `async def` function"


async def later():
    await asyncio.sleep(0)
    return "awaited"


class Awaiting(Task):
    def __call__(self, *args, **kwargs):
        return asyncio.run(self.run(*args, **kwargs))


def register(app):
    if app.conf.get("test_async"):
        app.task(name="later", ignore_result=True)(later)
    app.task(name="awaited", base=Awaiting)(later)
    app.task(name="hidden", ignore_result=True)(functools.wraps(later)(lambda: later()))


def test_an_async_task_is_refused_where_it_is_defined():
    app = Celery(set_as_current=False)
    with pytest.raises(ContractDefinitionError, match=REFUSAL):
        contract_task(app, name="later", shared=False, lazy=False)(later)
    app.task(name="opts_in", base=ContractTask, shared=False, lazy=False)(register)
    with pytest.raises(ContractDefinitionError, match=REFUSAL):
        app.task(name="plain.later", shared=False, lazy=False)(later)


def test_with_only_the_url_it_is_refused_by_a_producer_and_by_a_worker_that_starts(site):
    with pytest.raises(ContractDefinitionError, match=REFUSAL):
        site.app(__name__, test_async=True).tasks["later"].delay()
    worker = site.worker(__name__, "--pool=solo", wait=False, test_async=True)
    worker.wait_for_log(REFUSAL)
    assert worker.popen.wait(30) != 0


def test_a_base_class_may_await_it_and_a_coroutine_that_nothing_awaits_is_a_failure(site):
    site.worker(__name__, "--pool=solo")
    tasks = site.app(__name__).tasks
    tasks["hidden"].delay()
    assert tasks["awaited"].delay().get(timeout=20) == "awaited"
    assert site.query("SELECT task, error_type FROM workhorse.dead_letters_view") == [
        ("hidden", "ContractDefinitionError")
    ]
