"""Running a contracted task. Eager mode uses the same tracer as a worker."""

import logging

import pytest
from celery import Celery, Task, _state, chord, shared_task
from celery.exceptions import MaxRetriesExceededError

from celery_workhorse import (
    Contract,
    ContractDefinitionError,
    ContractTask,
    ContractValidationError,
    RedactedTaskError,
    SizeLimitError,
    Version,
    unchanged,
)

INTEGER = {"type": "integer"}

OLD = Version(1, parameters=["euros", "note"], result=INTEGER)
NEW = Version(
    2,
    payload={"properties": {"cents": INTEGER}},
    result={"type": "object"},
    migrate=lambda old: {"cents": old.pop("euros") * 100, "currency": "EUR", **old},
    downgrade_result=lambda result: result["cents"],
)


def as_old(task, *args, **kwargs):
    return task.apply_async(args, kwargs, contract_version=1)


def test_it_composes_with_every_way_of_defining_a_task(monkeypatch):
    # A shared task would otherwise appear in the app of every later test.
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))
    contract, seen = Contract(OLD, NEW), []

    class Forgetful(Task):
        def before_start(self, task_id, args, kwargs):
            seen.append((args, kwargs))

        def __call__(self, *args, **kwargs):
            return self.run(*args, **kwargs)

        def on_success(self, retval, task_id, args, kwargs):
            seen.append((args, kwargs))

    class Mixed(Forgetful, ContractTask):
        pass

    class Pay(ContractTask):
        def run(self, cents, currency):
            return {"cents": cents}

    Pay.contract = contract

    def pay(cents, currency):
        return {"cents": cents}

    def bound(self, cents, currency):
        return {"cents": cents + self.request.retries}

    with Celery(task_cls=ContractTask, broker="memory://") as app:
        app.conf.task_always_eager = True
        tasks = [
            app.task(name="default base", contract=contract, shared=False)(pay),
            app.task(name="bound", bind=True, contract=contract, shared=False)(bound),
            app.task(name="own base", base=Mixed, contract=contract, shared=False)(pay),
            app.register_task(Pay()),
            shared_task(name="tests.shared", base=ContractTask, contract=contract)(pay),
        ]
        assert [as_old(task, 3).get() for task in tasks] == [300] * 5
        assert [task.delay(3, "EUR").get() for task in tasks] == [{"cents": 3}] * 5
        assert seen[:2] == [([], {"cents": 300, "currency": "EUR"})] * 2
        plain = app.task(name="no contract", shared=False)(pay)
        assert plain.delay(float("inf"), None).get() == {"cents": float("inf")}


def test_a_contract_on_another_base_class_or_of_another_type_is_refused(eager_app):
    def job(): ...

    with pytest.raises(ContractDefinitionError, match="job has a contract but is no ContractTask"):
        eager_app.task(name="job", contract=Contract(Version(1)), shared=False, lazy=False)(job)
    with pytest.raises(ContractDefinitionError, match="must be a Contract"):
        eager_app.task(name="job", base=ContractTask, contract=Version(1), shared=False, lazy=False)(job)


def test_a_class_with_a_contract_cannot_be_registered_under_two_names(eager_app):
    class Job(ContractTask):
        contract = Contract(Version(1))

        def __init__(self, name):
            self.name = name

        def run(self):
            return self.request.headers["contract_version"]

    assert eager_app.register_task(Job("first")).delay().get() == 1
    with pytest.raises(ContractDefinitionError, match="Give each its own class"):
        eager_app.register_task(Job("second"))


def test_a_direct_call_is_a_plain_call_also_from_inside_the_task(eager_app, define):
    @define(eager_app, OLD, NEW)
    def pay(cents, currency):
        return pay(str(cents), "inner") if currency == "EUR" else {"cents": int(cents) + 1}

    assert pay("5", "USD") == {"cents": 6}
    assert as_old(pay, 3).get() == 301


@pytest.mark.parametrize(
    ("retry", "second"),
    [
        ({}, (300, "EUR", "first")),
        ({"args": [5]}, (5, "EUR", "first")),
        ({"kwargs": {"note": "second"}}, (300, "EUR", "second")),
        ({"args": [5, "USD"], "kwargs": {}}, (5, "USD", None)),
        ({"headers": {"mine": 1}}, (300, "EUR", "first")),
    ],
)
def test_a_retry_takes_what_it_omits_from_the_migrated_call_and_keeps_the_result_version(
    eager_app, define, retry, second
):
    calls = []

    @define(eager_app, OLD, NEW, bind=True)
    def pay(self, cents, currency, note=None):
        calls.append((cents, currency, note))
        if not self.request.retries:
            self.retry(**retry)
        return {"cents": cents}

    assert as_old(pay, 3, note="first").get() == second[0]
    assert calls == [(300, "EUR", "first"), second]


def test_a_retry_sends_the_payload_as_it_came_whatever_the_handler_did_to_it(eager_app, define):
    @define(eager_app, Version(1), bind=True)
    def job(self, items):
        items.append(self.request.retries)
        return items if self.request.retries else self.retry()

    assert job.delay(["sent"]).get() == ["sent", 1]


def test_a_retry_with_a_bad_payload_fails_the_task(eager_app, define):
    @define(eager_app, OLD, NEW, bind=True)
    def pay(self, cents, currency):
        self.retry(kwargs={"cents": "many"})

    with pytest.raises(ContractValidationError, match="/properties/cents/type"):
        pay.delay(1, "EUR").get()


@pytest.mark.parametrize("autoretry_for", [(), (Exception,)])
@pytest.mark.parametrize(("result", "error"), [("text", ContractValidationError), (10**20, SizeLimitError)])
def test_a_bad_result_is_retried_with_backoff_then_fails_and_reaches_no_callback(
    eager_app, define, autoretry_for, result, error
):
    delays, followed = [], []

    class Watched(ContractTask):
        def on_retry(self, exc, task_id, args, kwargs, einfo):
            delays.append(getattr(einfo.exception, "exc", einfo.exception).when)

    @eager_app.task(
        base=Watched,
        contract=Contract(Version(1, result=INTEGER, max_result_bytes=10)),
        autoretry_for=autoretry_for,
        retry_backoff=2,
        retry_jitter=False,
        shared=False,
    )
    def job():
        return result

    @eager_app.task(shared=False)
    def follow(value):
        followed.append(value)

    with pytest.raises(error) as caught:
        job.apply_async(link=follow.s()).get()
    assert (caught.value.kind, delays, followed) == ("result", [2, 4, 8], [])


def test_a_handler_that_has_asked_for_a_retry_is_not_retried_again_for_its_result(eager_app, define):
    attempts = []

    @define(eager_app, Version(1, result=INTEGER), bind=True)
    def job(self):
        attempts.append(self.request.retries)
        if not self.request.retries:
            self.retry(throw=False)
            return None
        return 1

    assert (job.delay().get(), attempts) == (1, [0, 1])


def test_eager_steps_get_real_results_and_nobody_else_does(eager_app, define, caplog):
    got = []

    @define(eager_app, Version(1, sensitive_payload_keys=["token"], sensitive_result_keys=["token"]))
    def login(token):
        return {"token": token, "user": "ann"}

    @eager_app.task(shared=False)
    def use(value):
        got.append(value)

    with caplog.at_level(logging.DEBUG):
        assert login.apply_async(["secret"], link=use.s()).get() == {"user": "ann"}
        assert (login.s("secret") | use.s()).delay().parent.get() == {"user": "ann"}
        chord([login.s("secret")], use.s()).delay()
        assert login.map(["secret"]).delay().get() == [{"user": "ann"}]
    real = {"token": "secret", "user": "ann"}
    assert got == [real, real, [real]]
    assert len(caplog.records) >= 7
    assert "secret" not in str([vars(record) for record in caplog.records])


def test_a_redacted_error_has_no_cause_no_context_and_none_of_the_handlers_frames(eager_app, define):
    eager_app.conf.task_eager_propagates = True

    @define(eager_app, Version(1, sensitive_result_keys=["token"]), bind=True, max_retries=0)
    def job(self, token):
        with pytest.raises(MaxRetriesExceededError) as exhausted:
            self.retry()
        assert token not in f"{exhausted.value} {vars(exhausted.value)}"
        raise KeyError(token) from ValueError(token)

    with pytest.raises(RedactedTaskError) as caught:
        job.delay("secret")
    assert (caught.value.error_type, caught.value.__cause__, caught.value.__context__) == (
        "KeyError",
        None,
        None,
    )
    assert "job" not in [entry.name for entry in caught.traceback]


@pytest.mark.parametrize(
    ("raised", "args", "code"),
    [
        (SystemExit("secret"), (), 1),
        (SystemExit(3), (3,), 3),
        (SystemExit(), (), None),
        (KeyboardInterrupt("secret"), (), None),
    ],
)
def test_an_exit_keeps_its_class_and_status_and_loses_its_text(eager_app, define, raised, args, code):
    @define(eager_app, Version(1, sensitive_payload_keys=["token"]))
    def job(token):
        try:
            raise ValueError(token)
        except ValueError as error:
            raise raised from error

    with pytest.raises(type(raised)) as caught:
        job.delay("secret")
    assert (caught.value.args, getattr(caught.value, "code", None)) == (args, code)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    assert "job" not in [entry.name for entry in caught.traceback]


def test_a_contract_that_is_not_enforced_runs_what_it_would_refuse(eager_app, define, caplog):
    versions = Version(1, payload={"required": ["never"]}), Version(2, migrate=unchanged, result=INTEGER)

    @define(eager_app, *versions, contract_options={"enforce": False})
    def job(text):
        return text

    assert job.apply_async(kwargs={"text": "secret"}, contract_version=1).get() == "secret"
    assert job.delay("secret").get() == "secret"
    warnings = [
        record.getMessage() for record in caplog.records if record.name == "celery_workhorse.contracts"
    ]
    assert any("'never' is required" in text for text in warnings)
    assert "The result of job" in warnings[-1]
    assert "secret" not in str(warnings)
