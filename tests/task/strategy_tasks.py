"""Task classes with a strategy of their own, and a task on each of those that a worker accepts."""

from celery import Task
from celery.worker import strategy
from celery.worker.strategy import default

from celery_workhorse import Contract, ContractTask, Version


def own_handler(task, app, consumer, **_):
    def handle(message, _body, ack, *_, **__):
        result = task.run(*message.payload[0], **message.payload[1])
        task.backend.mark_as_done(message.headers["id"], result)
        message.ack()

    return handle


def wrapping_handler(task, app, consumer, **options):
    return default(task, app, consumer, **options)


class Batching(Task):
    def Strategy(self, task, app, consumer):
        return own_handler(task, app, consumer)


class ByName(Task):
    Strategy = f"{__name__}:own_handler"


class OwnStart(Task):
    def start_strategy(self, app, consumer, **options):
        return own_handler(self, app, consumer)


class OverBatching(Batching):
    def Strategy(self, task, app, consumer):
        return super().Strategy(task, app, consumer)


class MentionsTheDefault(Task):
    def Strategy(self, task, app, consumer):
        assert task.Strategy is not default
        return own_handler(task, app, consumer)


class WrapsByName(Task):
    Strategy = f"{__name__}:wrapping_handler"


class WrapsAsMethod(Task):
    def Strategy(self, task, app, consumer, **options):
        return strategy.default(task, app, consumer, **options)


class WrapsThroughAHelper(Task):
    def Strategy(self, task, app, consumer, **options):
        return wrapping_handler(task, app, consumer, **options)


class WrapsStart(Task):
    def start_strategy(self, app, consumer, **options):
        return super().start_strategy(app, consumer, **options)


class StartsTheDefault(Task):
    def start_strategy(self, app, consumer, **options):
        return default(self, app, consumer, **options)


BYPASSING = [Batching, ByName, OwnStart, OverBatching, MentionsTheDefault]
WRAPPING = [WrapsByName, WrapsAsMethod, WrapsThroughAHelper, WrapsStart, StartsTheDefault]

CONTRACT = Contract(
    Version(1, parameters=["euros"]), Version(2, migrate=lambda old: {"cents": old["euros"] * 100})
)


def job(cents):
    return cents


def declare(app, name, bases, **options):
    return app.task(name=name, base=type("Base", bases, {}), lazy=False, **options)(job)


def register(app):
    for base in WRAPPING:
        name = base.__name__
        declare(app, name, (base, ContractTask), contract=CONTRACT, previous_names=[f"old.{name}"])
    for base in BYPASSING:
        declare(app, base.__name__, (base, ContractTask))
    if app.conf.get("test_bypassing_contract"):
        declare(app, "job", (MentionsTheDefault, ContractTask), contract=CONTRACT)
