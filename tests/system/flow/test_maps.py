"""``map``, ``starmap`` and ``chunks`` call their task with no message, which no limit or key would hold."""

import pytest

from celery_workhorse import Concurrency, ConfigurationError, ContractTask, Rate, Unique
from tests.system.contracts import journal

MODULE = __name__

OPTIONS = {
    "rated": {"limits": [Rate(1, per=60)]},
    "single": {"limits": [Concurrency(1)]},
    "unique": {"unique": Unique()},
}


def register(app):
    def call(value):
        journal.note(app, "call", value)
        return value

    for name, options in OPTIONS.items():
        app.task(name=name, base=ContractTask, **options)(call)

    @app.task(name="plain")
    def plain(value):
        return app.tasks["rated"](value)


def maps_of(task):
    return [task.map([1, 2]), task.starmap([(1,), (2,)]), task.chunks([(1,), (2,)], 1)]


@pytest.mark.parametrize("is_eager", [False, True])
def test_the_caller_is_refused_and_nothing_is_sent(site, is_eager):
    site.app().send_task("installs the schema")
    tasks = site.app(MODULE, task_always_eager=is_eager).tasks
    for name in OPTIONS:
        for signature in maps_of(tasks[name]):
            for canvas in (signature, tasks["plain"].si(0) | signature):
                with pytest.raises(ConfigurationError, match=f"{name} has the option .* Use a group"):
                    canvas.apply_async()
    assert site.count("message") == 1


def test_a_worker_refuses_the_map_of_a_producer_that_lacks_the_task(site):
    site.worker(MODULE, "--pool=solo")
    producer = site.app()
    sent = producer.send_task("celery.map", kwargs={"task": producer.signature("rated"), "it": [1, 2]})
    with pytest.raises(ConfigurationError, match="rated has the option limits"):
        sent.get(timeout=30)
    assert journal.noted(site, "call") == []
    assert site.app(MODULE).tasks["plain"].map([3]).delay().get(timeout=30) == [3]
