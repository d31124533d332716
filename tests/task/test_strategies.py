"""A task with a contract runs only through Celery's default strategy. Any other task may have any."""

from types import SimpleNamespace

import pytest
from celery.concurrency.solo import TaskPool
from celery.worker import state
from celery.worker.consumer import Consumer

from celery_workhorse import Concurrency, ContractDefinitionError, ContractTask
from tests.task.strategy_tasks import BYPASSING, CONTRACT, WRAPPING, Batching, declare

TASKS = "tests.task.strategy_tasks"


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.worker(TASKS, "--concurrency=1")
    return shared_site.app(TASKS)


def start_strategies(app):
    controller = SimpleNamespace(use_eventloop=False, state=state)
    timer = SimpleNamespace(call_at=None)
    consumer = Consumer(None, app=app, pool=TaskPool(1, app=app), timer=timer, controller=controller)
    consumer.event_dispatcher = None
    consumer.update_strategies()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("base", BYPASSING)
def test_a_contract_on_a_class_that_handles_messages_by_itself_is_refused(eager_app, base, order):
    declare(eager_app, "job", (base, ContractTask)[::order], contract=CONTRACT, shared=False)
    with pytest.raises(
        ContractDefinitionError, match=rf"job has a contract, but {base.__name__}\.\w*trategy"
    ):
        start_strategies(eager_app)


def test_so_are_limits(eager_app):
    declare(eager_app, "job", (Batching, ContractTask), limits=[Concurrency(1)], shared=False)
    with pytest.raises(ContractDefinitionError, match=r"job has the option limits, but Batching\.Strategy"):
        start_strategies(eager_app)


def test_the_refusal_stops_a_worker_before_it_takes_a_message(site):
    site.settings["test_bypassing_contract"] = True
    site.app(TASKS).tasks["job"].apply_async([3], contract_version=1)
    worker = site.worker(TASKS, "--pool=solo", wait=False)
    assert worker.popen.wait(60) != 0
    assert "job has a contract, but MentionsTheDefault.Strategy" in worker.log
    assert (site.count("message"), site.count("result")) == (1, 0)


@pytest.mark.parametrize("base", WRAPPING)
def test_a_strategy_that_builds_on_the_default_is_accepted(app, base):
    assert app.tasks[base.__name__].apply_async([3], contract_version=1).get(30) == 300
    assert app.send_task(f"old.{base.__name__}", [3], contract_version=2).get(30) == 3


@pytest.mark.parametrize("base", BYPASSING)
def test_without_a_contract_any_strategy_is_accepted(app, base):
    assert app.tasks[base.__name__].delay(3).get(30) == 3
