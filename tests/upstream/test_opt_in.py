"""What opts an app in, and what the patches still do for an app that has not."""

import pytest
from celery import Celery, Task, _state, chord

from celery_workhorse import Contract, ContractDefinitionError, ContractTask, SizeLimitError, Version
from celery_workhorse.plugin import Backend
from celery_workhorse.upstream.opt_in import has_opted_in

SECRET = "canary-secret"


class OwnBackend(Backend):
    pass


@pytest.fixture(autouse=True)
def _no_tasks_shared_by_other_tests(monkeypatch):
    own = {
        finalizer for finalizer in _state._on_app_finalizers if finalizer.__module__ == "celery.app.builtins"
    }
    monkeypatch.setattr(_state, "_on_app_finalizers", own)


def takes_password(password): ...


def takes_user_and_password(user, password): ...


def define(app, version, name="job"):
    return app.task(name=name, base=ContractTask, contract=Contract(version), shared=False, lazy=False)


def new_app(**options):
    return Celery(set_as_current=False, **{"broker": "memory://", **options})


@pytest.mark.parametrize(
    "options",
    [
        {"broker": "workhorse://"},
        {"broker": ["workhorse://"]},
        {"broker_write_url": "workhorse://"},
        {"broker_read_url": "workhorse://"},
        {"broker_transport": "workhorse"},
        {"backend": "workhorse://"},
        {"backend": "celery_workhorse.plugin:Backend"},
        {"backend": OwnBackend},
        {"task_cls": ContractTask},
        {"workhorse_max_payload_bytes": 100},
        {"namespace": "CELERY", "config_source": {"CELERY_WORKHORSE_MAX_RESULT_BYTES": 100}},
    ],
    ids=str,
)
def test_each_of_these_opts_an_app_in(options):
    assert has_opted_in(new_app(**options))


def test_the_environment_can_opt_an_app_in(monkeypatch):
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "workhorse://")
    assert has_opted_in(new_app())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"broker": "redis://workhorse/0", "backend": "redis://workhorse/1"},
        {"workhorse_max_payload_bytes": None},
        {"namespace": "CELERY", "config_source": {"WORKHORSE_URL": "workhorse://"}},
    ],
    ids=str,
)
def test_none_of_these_does(options):
    assert not has_opted_in(new_app(**options))


@pytest.mark.parametrize("used_before", [False, True])
def test_a_contract_holds_for_a_call_by_name_whenever_its_task_was_defined(used_before):
    app = new_app()
    if used_before:
        app.send_task("other", queue="unused")
    contract = Contract(Version(1, max_payload_bytes=20))
    app.task(name="job", base=ContractTask, contract=contract, shared=False)(takes_password)
    with pytest.raises(SizeLimitError):
        app.send_task("job", ["x" * 100])


def test_printing_settings_and_signatures_does_not_settle_the_question():
    app = new_app(beat_schedule={})
    app.add_periodic_task(60, app.signature("job"))
    assert (app.configured, app.finalized) == (False, False)
    assert "job" in app.conf.humanize()
    app.conf.workhorse_max_payload_bytes = 20
    with pytest.raises(SizeLimitError):
        app.send_task("job", ["x" * 100])


def test_an_apps_schedule_is_redacted_by_its_own_contracts_whichever_app_is_current():
    app = new_app(beat_schedule={"nightly": {"task": "job", "schedule": 60, "args": [SECRET]}})
    define(app, Version(1, sensitive_payload_keys=["password"]))(takes_password)
    with Celery(broker="memory://") as current:
        current.task(name="job", shared=False)(takes_password)
        assert app.conf.table()["beat_schedule"] == {"nightly": {"task": "job", "schedule": 60}}


def test_a_contract_without_its_base_class_is_refused_on_an_app_that_has_not_opted_in():
    app = new_app()
    with pytest.raises(ContractDefinitionError, match="no ContractTask"):
        app.task(name="job", base=Task, contract=Contract(Version(1)), shared=False, lazy=False)(
            takes_password
        )


def test_a_worker_that_has_not_opted_in_hides_the_keys_that_a_message_marks(site, redis_url):
    site.settings.update(broker_url=redis_url, result_backend=redis_url, result_extended=True)
    worker = site.worker("tests.upstream.plain_tasks", "--concurrency=1", "--loglevel=DEBUG")
    app = site.app()
    # A result that is collected after Redis has stopped would fail to unsubscribe.
    app.backend.result_consumer.cancel_for = lambda task_id: None
    version = Version(1, sensitive_payload_keys=["password"], sensitive_result_keys=["token"])
    login = define(app, version, name="login")(takes_user_and_password)
    check = define(app, version, name="check")(takes_password)
    unknown = define(app, version, name="unknown")(takes_password)
    count = app.signature("count")

    calls = [
        (login.s("ann", SECRET), {"user": "ann"}),
        (check.s(SECRET) | count, 2),
        (app.signature("count", ["plain"]) | check.si(SECRET), {"length": len(SECRET)}),
        (app.signature("count", ["plain"]) | chord([check.si(SECRET), check.si(SECRET)], count), 2),
        (check.map([SECRET]), [{"length": len(SECRET)}]),
    ]
    for signature, expected in calls:
        result = signature.delay()
        assert result.get(timeout=30) == expected
        assert SECRET not in str(app.backend.get_task_meta(result.id))
    unknown.delay(SECRET)
    app.send_task("unknown and plain", ["not marked"])
    worker.wait_for_log("Received unregistered task", count=2)
    worker.wait_for_log("not marked")
    assert SECRET not in worker.log
