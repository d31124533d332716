"""``contract_task``, and contracts that come from ``task_annotations``."""

import abc

import pytest
from celery import Celery, Task

from celery_workhorse import Contract, ContractTask, ContractValidationError, Version, contract_task

MODULE = __name__

CHARGE = Contract(
    Version(1, payload={"properties": {"euros": {"type": "integer"}}}),
    Version(
        2,
        payload={"properties": {"cents": {"type": "integer"}}},
        migrate=lambda payload: {"cents": payload["euros"] * 100},
    ),
)


class Labelled(Task, abc.ABC):
    def __call__(self, *args, **kwargs):
        return ["labelled", super().__call__(*args, **kwargs)]


def charge(cents):
    return cents


def bound(self, cents):
    return [self.name, cents]


def register(app):
    app.conf.task_annotations = {"annotated": {"contract": CHARGE}}
    contract_task(app, name="plain base", contract=CHARGE)(charge)
    contract_task(app, name="own base", base=Labelled, contract=CHARGE)(charge)
    contract_task(app, name="bound", base=ContractTask, bind=True, contract=CHARGE)(bound)
    app.task(name="annotated", base=Labelled)(charge)


def test_a_worker_migrates_the_call_and_keeps_the_tasks_own_base(site):
    site.worker(MODULE, "--pool=solo")
    tasks = site.app(MODULE).tasks
    expected = {
        "plain base": 500,
        "own base": ["labelled", 500],
        "bound": ["bound", 500],
        "annotated": ["labelled", 500],
    }
    sent = {name: tasks[name].apply_async([5], contract_version=1) for name in expected}
    assert {name: result.get(timeout=30) for name, result in sent.items()} == expected


def test_an_annotation_gives_any_task_a_contract(site):
    with pytest.raises(ContractValidationError):
        site.app(MODULE).tasks["annotated"].delay("five")
    assert not issubclass(Labelled, ContractTask)


def test_without_a_base_it_keeps_the_task_class_that_the_app_has_in_the_end():
    app = Celery(broker="memory://", set_as_current=False)
    task = contract_task(app, shared=False)(charge)
    # As Flask's recipe does.
    app.Task = Labelled
    assert (task(1), isinstance(app.tasks[task.name], ContractTask)) == (["labelled", 1], True)


def test_without_an_app_it_is_a_shared_task(site):
    # In a process of its own, since a shared task reaches every later app.
    script = """
from celery import Celery, Task
from celery_workhorse import ContractTask, contract_task

@contract_task
def bare(): ...

@contract_task(name="named", acks_late=True)
def named(): ...

class Own(Task): ...

for app in Celery(task_cls=Own), Celery():
    app.set_current()
    print([isinstance(app.tasks[t.name], base) for t in (bare, named) for base in (ContractTask, Own)])
assert named.acks_late and named.app is app
"""
    said = site.python(None, script).stdout.splitlines()
    assert said == ["[True, True, True, True]", "[True, False, True, False]"]


def test_a_name_in_the_place_of_the_app_is_refused():
    with pytest.raises(TypeError, match="name="):
        contract_task("mail.send")
