"""What the gate says of calls and schedules that no contract describes, and of what it cannot try."""

import contextlib
import functools
import json
import tracemalloc

import pytest
from celery import Task, chord, group
from celery.beat import BeatLazyFunc
from pydantic import BaseModel

from celery_workhorse import Contract, ContractTask, Version, unchanged
from tests.support.operating import Console, copy_messages, dead_letter
from tests.system.contracts import releases


def echo(value=None):
    return value


def app_with(site, function, settings=(), **options):
    app = site.app(**dict(settings))
    # Celery refuses the name of a lambda.
    function.__name__ = "mail"
    app.task(name="mail", **options)(function)
    app.task(name="echo")(echo)
    return app


def check(app, *options, code):
    return Console(app)("contracts", "check", *options, code=code)


def with_contract():
    payload = {"properties": {"to": {"type": "string"}}, "required": ["to"]}
    return {"base": ContractTask, "contract": Contract(Version(1, payload=payload))}


@pytest.mark.parametrize("options", [dict, with_contract])
@pytest.mark.parametrize(
    ("changed", "cause"),
    [(lambda to, copies, **options: None, "'copies'"), (lambda to, copies=1: None, "take")],
    ids=["default", "options"],
)
def test_a_call_that_no_longer_binds_is_found_in_the_queue_and_by_the_lock(site, options, changed, cause):
    old, lock = app_with(site, lambda to, copies=1, **options: None, **options()), site.folder / "lock"
    sent = old.tasks["mail"].delay("ann", urgent=True)
    check(old, "--lock", lock, "--update", code=0)
    assert "Safe to deploy. Tried 1 call." in check(old, code=0)

    new = app_with(site, changed, **options())
    said = check(new, code=1)
    assert ("1 queued call would fail" in said, "of mail" in said, cause in said) == (True, True, True)
    assert sent.id in said
    assert "signature: The parameters of mail change" in check(new, "--lock", lock, code=1)


def test_the_lock_passes_a_compatible_change_and_finds_a_task_that_is_gone(site):
    lock = site.folder / "lock"
    check(app_with(site, lambda to: None), "--lock", lock, "--update", code=0)
    assert "does not guard them" in check(app_with(site, lambda to, copies=1: None), "--lock", lock, code=0)
    gone = site.app()
    gone.task(name="echo")(echo)
    assert "previous_names=['mail']" in check(gone, "--lock", lock, code=1)

    # As release 0.1 wrote it.
    lock.write_text(json.dumps({"format": 1, "tasks": {}}))
    assert "Add --update" in check(gone, "--lock", lock, code=0)
    lock.write_text(json.dumps({"format": 1, "tasks": {}, "signatures": {"mail": "(to to)"}}))
    assert "not a lock file" in check(gone, "--lock", lock, code=2)


def test_the_lock_lists_a_task_whose_parameters_it_cannot_see(site):
    def logged(function):
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    lock = site.folder / "lock"
    check(app_with(site, logged(lambda to: None)), "--lock", lock, "--update", code=0)
    said = check(app_with(site, logged(lambda address: None)), "--lock", lock, code=0)
    assert said.endswith(
        "Could not try:\n"
        "  The parameters of mail, because a decorator without functools.wraps hides its function.\n"
    )


def test_a_dead_letter_counts_unless_it_died_of_the_same_fault(site):
    old, new = app_with(site, lambda to: None), app_with(site, lambda address: None)
    dead_letter(site, old.tasks["mail"].delay(to="ann"))
    assert "1 dead letter would fail" in check(new, code=1)

    site.query("TRUNCATE workhorse.dead_letter")
    with pytest.raises(TypeError) as raised:
        new.tasks["mail"].run(to="ann")
    dead_letter(site, old.tasks["mail"].delay(to="ann"), error=repr(raised.value))
    assert "1 dead letter of mail that could not be run before" in check(new, code=0)


def test_a_message_that_the_app_would_not_accept_fails(site):
    app_with(site, lambda to: None).tasks["mail"].apply_async(["ann"], serializer="pickle")
    assert "cannot be read" in check(app_with(site, lambda to: None), code=1)
    check(app_with(site, lambda to: None, {"accept_content": ["pickle"]}), code=0)


def test_an_errback_is_tried_as_celery_would_call_it(site):
    old = app_with(site, lambda request, error, traceback: None)
    old.tasks["echo"].apply_async(link_error=old.tasks["mail"].s())
    check(old, code=0)
    check(app_with(site, lambda task_id: None), code=0)
    assert "1 embedded signature would fail" in check(app_with(site, lambda request, error: None), code=1)


def test_an_argument_that_its_model_now_refuses_fails_and_is_not_shown(site):
    class Letter(BaseModel):
        pages: int

    def mail(letter: Letter): ...

    site.app().send_task("mail", [{"pages": "hunter2"}])
    said = check(app_with(site, mail, pydantic=True), code=1)
    assert ("'letter' is not a valid Letter" in said, "hunter2" in said) == (True, False)


@contextlib.contextmanager
def atomic():
    yield


def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


class InContext(Task):
    def __call__(self, *args, **kwargs):
        with atomic():
            return self.run(*args, **kwargs)


class WithTenant(Task):
    def __call__(self, *args, **kwargs):
        kwargs.pop("tenant")
        return super().__call__(*args, **kwargs)


def test_it_sees_through_what_passes_the_arguments_on_and_lists_what_may_not(site):
    site.app().send_task("mail", ["ann"], {"tenant": 1})
    check(app_with(site, atomic()(lambda to: None), autoretry_for=[OSError]), code=1)
    check(app_with(site, atomic()(lambda self, to, tenant: None), autoretry_for=[OSError], bind=True), code=0)
    check(app_with(site, lambda to: None, base=InContext), code=1)

    said = check(app_with(site, with_session(lambda session, to, tenant: None)), code=1)
    assert "Not proved. Tried 0 calls." in said
    assert "Could not try:\n  1 call of mail, because a decorator may change its arguments" in said
    assert "WithTenant.__call__" in check(app_with(site, lambda to: None, base=WithTenant), code=1)


@pytest.mark.parametrize("options", [dict, with_contract])
@pytest.mark.parametrize("broker", ["workhorse", "redis"])
def test_a_schedule_that_no_longer_fits_is_named_on_any_broker(site, options, broker):
    def said(code, *arguments, **entry):
        # The gate does not connect to another broker.
        settings = {} if broker == "workhorse" else {"broker_url": f"redis+socket://{site.folder}/none"}
        settings["beat_schedule"] = {"nightly": {"task": "mail", "schedule": 60, **entry}}
        return check(app_with(site, lambda to, copies: None, settings, **options()), *arguments, code=code)

    site.app().connection_for_write().ensure_connection().transport.database.run("SELECT 1")
    assert ("The queued messages, because" in said(0, args=["ann", 1])) == (broker == "redis")
    assert "BeatLazyFunc" in said(0, args=[BeatLazyFunc(pytest.fail), 1])
    assert "The schedule 'nightly' would fail" in said(1, args=["ann"])
    assert "The schedule 'nightly' would fail" in said(1, args=[BeatLazyFunc(pytest.fail)])
    assert "'nightly' sends the task post" in said(1, task="post")
    said(0, "--ignore", "post", task="post")
    link = {"task": "echo", "args": [1], "kwargs": {}, "options": {}}
    assert "function of echo" in said(1, args=["ann", 1], options={"link": link})

    said(0, "--lock", site.folder / "lock", "--update", args=["ann", 1])
    assert "'nightly' would fail" in said(1, "--lock", site.folder / "lock", args=["ann"])


@pytest.mark.parametrize("options", [dict, with_contract])
def test_each_task_of_a_scheduled_canvas_is_tried(site, options):
    def said(code, *arguments):
        app = app_with(site, lambda to, copies: None, {"beat_schedule": {}}, **options())
        mail, first = app.tasks["mail"].si(*arguments), app.tasks["echo"].s()
        for name, canvas in [("a", first | mail), ("b", group(first, mail)), ("c", chord([first], mail))]:
            app.add_periodic_task(60, canvas, name=name)
        return check(app, code=code)

    site.app().connection_for_write().ensure_connection().transport.database.run("SELECT 1")
    said(0, "ann", 1)
    assert "BeatLazyFunc" in said(0, BeatLazyFunc(pytest.fail), 1)
    assert said(1, "ann").count("would fail") == 3


def test_the_rows_of_django_celery_beat_are_tried(site):
    site.app(releases.MODULE, test_release=1).tasks["charge"].delay(1)
    done = site.celery(
        "tests.system.contracts.django_beat",
        *("workhorse", "contracts", "check", "--json"),
        test_release=2,
        test_stored_schedules={
            "ambiguous": ("charge", [1], {}),
            "stamped": ("charge", [2], {"contract_version": 1}),
            "newer": ("charge", [2], {"contract_version": 9}),
            "fits only the old": ("signup", ["ann", "a@x", True], {}),
            "fits none": ("signup", ["cy"], {}),
        },
    )
    problems = json.loads(done.stdout)["problems"]
    assert [problem["reason"].split("'")[1] for problem in problems] == ["ambiguous", "fits none", "newer"]


def test_a_refuted_step_fails_with_its_payload_even_with_nothing_queued(site):
    def said(maximum, code):
        versions = [
            Version(number, payload={"properties": {"to": {"maximum": limit}}}, migrate=unchanged)
            for number, limit in ((1, 10), (2, maximum))
        ]
        settings = {"broker_url": "memory://"}
        return check(
            app_with(site, lambda to=0: None, settings, base=ContractTask, contract=Contract(*versions)),
            code=code,
        )

    assert "proved: Every payload of version 1 of mail fits version 2" in said(11, 0)
    assert 'such as {"to": 10}' in said(9, 1)


def test_every_message_is_read_in_memory_that_does_not_grow(site):
    app = app_with(site, lambda to: None)
    app.tasks["mail"].delay("x" * 1000)

    def peak_with(copies):
        copy_messages(site, copies)
        tracemalloc.start()
        tried = Console(app).json("contracts", "check")["tried"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert tried == site.count("message")
        return peak

    few = peak_with(2500)
    assert peak_with(3500) < 1.2 * few


@pytest.mark.parametrize("options", [dict, with_contract])
@pytest.mark.parametrize(
    "body",
    [
        "not JSON",
        [7, {}, {}],
        [[], {}, {"chain": [{"task": "mail", "args": 7}]}],
        [[], {}, {"errbacks": [{"task": "mail", "kwargs": [1]}]}],
        [[], {}, {"callbacks": [{"task": "mail", "options": {"contract_version": "a b"}}]}],
        [[], {}, {"chord": {"task": "celery.starmap", "kwargs": {"task": {"task": "mail"}, "it": [7]}}}],
    ],
)
def test_a_damaged_message_is_named_and_stops_nothing(site, options, body):
    app = app_with(site, lambda to: None, **options())
    damaged = app.tasks["echo"].delay()
    site.query("UPDATE workhorse.message SET body = %s", json.dumps(body).encode())
    app.tasks["mail"].delay("ann")
    verdict = Console(app).json("contracts", "check", code=1)
    assert ([problem["ids"] for problem in verdict["problems"]], verdict["tried"]) == ([[damaged.id]], 1)
