import pytest
from kombu.exceptions import EncodeError
from pydantic import SecretStr

from celery_workhorse import ContractValidationError
from tests.contrib.typed_tasks import MODULE, Login, Session, digest

SECRET = "canary-in-a-secret-type"
LOGIN = Login(user="ada", password=SECRET)
ACCEPT = {"accept_content": ["json", "pickle"], "result_extended": True}


def run_everything(app):
    check, renew, open_session, visit, pickled = map(
        app.tasks.get, ("check", "renew", "open", "visit", "pickled")
    )
    token, session = SecretStr(SECRET), Session("ada", SecretStr(SECRET))
    calls = [
        (check.delay(LOGIN), digest(SECRET)),
        (check.delay(login={"user": "ada", "password": token}), digest(SECRET)),
        ((renew.s(LOGIN) | check.s()).delay(), digest(SECRET + "!")),
        ((open_session.s("ada", token) | visit.s(token)).delay(), digest(f"{SECRET}?{SECRET}")),
        (visit.delay(session, token), digest(2 * SECRET)),
        (pickled.delay(session, token), digest(2 * SECRET)),
        (renew.delay(LOGIN), {"user": "ada"}),
        (open_session.delay(**dict(LOGIN)), {"user": "ada"}),
    ]
    assert [result.get(timeout=30) for result, _ in calls] == [expected for _, expected in calls]


def test_handlers_and_chain_steps_get_the_real_secrets_and_nobody_else_does(site):
    worker = site.worker(MODULE, "--pool=solo", "--loglevel=DEBUG", **ACCEPT)
    run_everything(site.app(MODULE, **ACCEPT))
    worker.stop()
    assert "'user': 'ada'" in worker.log
    assert SECRET not in worker.log
    assert site.count("result WHERE position('ada' IN meta) > 0")
    assert not site.count("result WHERE position(%s IN meta) > 0", SECRET.encode())


def test_eager_mode_gives_the_same(site):
    run_everything(site.app(MODULE, task_always_eager=True, **ACCEPT))


def test_a_secret_is_validated_by_its_value(site):
    with pytest.raises(ContractValidationError, match="minLength") as refused:
        site.app(MODULE).tasks["open"].delay("ada", SecretStr("too short"))
    assert "too short" not in str(refused.value)


def test_a_secret_under_a_key_that_is_not_sensitive_is_never_unwrapped(site):
    with pytest.raises(EncodeError, match="SecretStr"):
        site.app(MODULE).tasks["open"].delay(SecretStr(SECRET), "a long password")
    assert site.count("message") == 0
