"""Base classes and decorators that stand between a message and the task's function."""

import functools

import pytest
from celery import Task
from celery.worker import strategy
from celery.worker.strategy import default

from celery_workhorse import Contract, ContractDefinitionError, ContractTask, Version


def own_handler(task, app, consumer, **_):
    return lambda message, *_, **__: task.run(*message.payload[0])


def wrapping_handler(task, app, consumer, **options):
    return default(task, app, consumer, **options)


class Batching(Task):
    def Strategy(self, task, app, consumer):
        return lambda message, *_, **__: self.run([message])


class ByName(Task):
    Strategy = f"{__name__}:own_handler"


class OwnStart(Task):
    def start_strategy(self, app, consumer, **options):
        return own_handler(self, app, consumer)


class OverBatching(Batching):
    def Strategy(self, task, app, consumer):
        return super().Strategy(task, app, consumer)


class WrapsByName(Task):
    Strategy = f"{__name__}:wrapping_handler"


class WrapsAsMethod(Task):
    def Strategy(self, task, app, consumer, **options):
        return strategy.default(task, app, consumer, **options)


class WrapsStart(Task):
    def start_strategy(self, app, consumer, **options):
        return super().start_strategy(app, consumer, **options)


def job(value):
    return value


def declare(app, bases, **options):
    return app.task(name="job", base=type("Base", bases, {}), shared=False, lazy=False, **options)(job)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("base", [Batching, ByName, OwnStart, OverBatching])
def test_a_contract_on_a_class_that_handles_messages_by_itself_is_refused(eager_app, base, order):
    with pytest.raises(ContractDefinitionError, match=r"job has a contract, but \w+\.\w*trategy handles"):
        declare(eager_app, (base, ContractTask)[::order], contract=Contract(Version(1)))


@pytest.mark.parametrize("base", [WrapsByName, WrapsAsMethod, WrapsStart])
def test_a_strategy_that_builds_on_the_default_is_accepted(eager_app, base):
    assert declare(eager_app, (base, ContractTask), contract=Contract(Version(1))).delay(1).get() == 1


def test_without_a_contract_any_strategy_is_accepted(eager_app):
    assert declare(eager_app, (Batching, ContractTask)).delay(1).get() == 1


def supplying(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


def supplying_by_position_only(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function("session", *args)

    return wrapper


def supplying_without_wraps(function):
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


def greet(session, greeting, *names):
    return [session, greeting, *names]


def greet_with_defaults(session=None, greeting="hi", *names):
    return [session, greeting, *names]


def greet_by_position(session, greeting, /, *names):
    return [session, greeting, *names]


@pytest.mark.parametrize("args", [("hello",), ("hello", "ann"), ("hello", "ann", "bob")])
@pytest.mark.parametrize("function", [greet, greet_with_defaults, greet_by_position])
@pytest.mark.parametrize("decorator", [supplying, supplying_by_position_only, supplying_without_wraps])
def test_a_decorator_may_supply_the_first_argument(eager_app, define, decorator, function, args):
    version = Version(1, parameters=["greeting", "*names"])
    task = define(eager_app, version, typing=False)(decorator(function))
    assert task.delay(*args).get() == ["session", *args]


def test_a_decorator_may_supply_it_by_keyword(eager_app, define):
    @functools.wraps(greet)
    def wrapper(*args, **kwargs):
        return greet(*args, session="session", **kwargs)

    task = define(eager_app, Version(1, parameters=["greeting"]), typing=False)(wrapper)
    assert task.delay("hello").get() == ["session", "hello"]


def test_behind_a_decorator_a_retry_and_redaction_use_the_callers_names(eager_app, define):
    eager_app.conf.update(task_store_eager_result=True, result_extended=True)
    version = Version(1, parameters=["token", "*names"], sensitive_payload_keys=["token"])

    @define(eager_app, version, typing=False)
    @supplying
    def task(session, token, *names, again=True):
        return task.retry(kwargs={"again": False}) if again else [session, len(token), *names]

    result = task.delay("secret", "ann")
    assert result.get() == ["session", 6, "ann"]
    stored = str(task.backend.get_task_meta(result.id))
    assert "ann" in stored
    assert "secret" not in stored
