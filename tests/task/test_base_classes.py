"""Decorators that stand between a message and the task's function."""

import functools

import pytest

from celery_workhorse import Version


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
