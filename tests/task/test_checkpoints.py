"""In eager mode and in a direct call, a checkpoint only checks its arguments."""

import pytest
from celery import Task
from kombu.exceptions import EncodeError

from celery_workhorse import ContractValidationError, SizeLimitError, Version

SCHEMA = {
    "type": "object",
    "properties": {"tenant": {"type": "string"}, "after": {"type": "integer"}},
    "required": ["tenant"],
}


@pytest.fixture(params=["eager", "direct", "run"])
def call(request, eager_app):
    """Runs the task with a checkpoint of these arguments."""
    eager_app.conf.workhorse_max_payload_bytes = 1000

    def run(task, /, **arguments):
        task.arguments = arguments
        if request.param == "eager":
            return task.delay("acme").get()
        return (task if request.param == "direct" else task.run)("acme")

    return run


def export(self, tenant, after=0):
    self.checkpoint(**self.arguments)
    return [self.stopping, (self.request.kwargs or {}).get("after")]


def test_with_a_contract(eager_app, define, call):
    task = define(eager_app, Version(1, payload=SCHEMA), bind=True)(export)
    assert call(task, after=5) == call(task) == [None, None]
    with pytest.raises(ContractValidationError, match="/properties/after/type"):
        call(task, after="five")
    with pytest.raises(ContractValidationError, match="does not take 'afterwards'"):
        call(task, afterwards=5)
    with pytest.raises(SizeLimitError):
        call(task, tenant="x" * 2000)


def test_without_one(eager_app, call):
    task = eager_app.task(export, bind=True, shared=False, lazy=False)
    assert call(task, after="five") == [None, None]
    with pytest.raises(TypeError, match="does not take 'task'"):
        call(task, task=5)
    with pytest.raises(EncodeError):
        call(task, after=object())
    with pytest.raises(SizeLimitError):
        call(task, after="x" * 2000)


def test_a_task_class_may_use_the_two_names_for_itself(eager_app):
    class Own(Task):
        def __init__(self):
            self.stopping = "never"

        def checkpoint(self):
            return "its own"

    @eager_app.task(name="own", bind=True, base=Own, shared=False)
    def task(self):
        return [self.stopping, self.checkpoint()]

    assert task.delay().get() == ["never", "its own"]
