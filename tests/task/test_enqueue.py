"""A bad payload raises in the caller, by every route, and nothing is written."""

import json

import pytest
import redis
from celery import Celery, chain, chord, group, signals
from celery.beat import ScheduleEntry

from celery_workhorse import (
    ConfigurationError,
    ContractUnavailableError,
    ContractValidationError,
    SizeLimitError,
    Version,
    unchanged,
)

INTEGERS = {"properties": {"b": {"type": "integer"}}, "required": ["a", "b"]}


def slowly(*members):
    yield from members


ROUTES = {
    "delay": lambda job, ok, b: job.delay(1, b),
    "apply_async": lambda job, ok, b: job.apply_async(kwargs={"a": 1, "b": b}, countdown=0),
    "signature": lambda job, ok, b: job.s(b).delay(1),
    "signature by name": lambda job, ok, b: job.app.signature("job", (1, b)).delay(),
    "first step": lambda job, ok, b: chain(job.s(1, b), ok.s()).delay(),
    "later step": lambda job, ok, b: chain(ok.s(), ok.s(), job.s(b)).delay(),
    "immutable step": lambda job, ok, b: chain(ok.s(), job.si(1, b)).delay(),
    "group": lambda job, ok, b: group(ok.s(), job.s(1, 2), job.s(1, b)).delay(),
    "group's arguments": lambda job, ok, b: group(ok.si(), job.s()).delay(1, b),
    "generator expression": lambda job, ok, b: group(
        member for member in [ok.s(), ok.s(), job.s(1, b)]
    ).delay(),
    "generator": lambda job, ok, b: group(slowly(*[job.s(1, 2)] * 4, job.s(1, b))).delay(),
    "chain in a group": lambda job, ok, b: group(ok.s(), ok.s() | job.s(b)).delay(),
    "group in a chain": lambda job, ok, b: chain(ok.s(), group(ok.s(), job.s(b))).delay(),
    "chord header": lambda job, ok, b: chord([ok.s(), job.s(1, b)], ok.s()).delay(),
    "chord body": lambda job, ok, b: chord([ok.s(), ok.s()], job.s(b)).delay(),
    "chord in a group": lambda job, ok, b: group(ok.s(), chord([ok.s()], job.s(b))).delay(),
    "callback": lambda job, ok, b: ok.apply_async(link=job.s(b)),
    "errback": lambda job, ok, b: ok.apply_async(link_error=job.si(1, b)),
    "starmap": lambda job, ok, b: job.starmap([(1, 2), (1, b)]).delay(),
    "chunks": lambda job, ok, b: job.chunks([(1, 2)] * 5 + [(1, b)], 1).apply_async(),
    "send_task": lambda job, ok, b: job.app.send_task("job", (1, b)),
}


def tasks_of(app, define):
    @app.task(name="ok", shared=False, lazy=False)
    def ok(*args):
        return 1

    @define(app, Version(1, payload=INTEGERS))
    def job(a, b): ...

    return job, ok


def check_routes(job, ok, count):
    for name, route in ROUTES.items():
        before = count()
        with pytest.raises(ContractValidationError, match="/properties/b/type"):
            route(job, ok, "two")
        assert count() == before, name
        route(job, ok, 2)
        assert count() > before, name


def test_every_route_refuses_a_bad_payload_and_enqueues_nothing(site, define):
    app = site.app()
    job, ok = tasks_of(app, define)
    ok.delay()
    check_routes(job, ok, lambda: site.count("message"))


def test_every_route_does_so_on_redis_too(site, define, redis_url):
    with redis.Redis.from_url(redis_url) as client:
        # This backend has no chords of its own, so it also enqueues a chord_unlock.
        app = site.app(broker_url=redis_url, result_backend=f"file://{site.folder}")
        check_routes(*tasks_of(app, define), lambda: client.llen("celery"))


@pytest.mark.parametrize("name", [name for name in ROUTES if name not in ("send_task", "errback")])
def test_eager_mode_refuses_the_same_payloads(eager_app, define, name):
    eager_app.conf.task_eager_propagates = True
    job, ok = tasks_of(eager_app, define)
    with pytest.raises(ContractValidationError, match="/properties/b/type"):
        ROUTES[name](job, ok, "two")
    ROUTES[name](job, ok, 2)


def test_a_chord_sends_the_members_of_a_generator_function_as_they_come(site):
    app, queued = site.app(), []

    def members():
        for number in range(4):
            queued.append(site.count("message"))
            yield app.signature("member", [number])

    app.backend.database.check()
    chord(members(), app.signature("body"), app=app).delay()
    assert (queued[-1] > 0, site.count("message")) == (True, 4)


def test_a_generator_streams_until_its_first_contracted_member(site, define):
    job, ok = tasks_of(site.app(), define)
    ok.delay()
    written = []

    def members():
        for _ in range(6):
            yield ok.s()
        written.append(site.count("message") - 1)
        yield from [job.s(1, 2)] * 5
        yield job.s(1, "two")

    with pytest.raises(ContractValidationError):
        group(members()).delay()
    assert written[0] >= 3
    assert site.count("message WHERE task = 'job'") == 0


@pytest.mark.parametrize("source", [list, lambda numbers: slowly(*numbers)])
def test_a_plain_group_is_written_in_one_transaction(site, define, source):
    _, ok = tasks_of(site.app(), define)
    group(ok.s(number) for number in source(range(20))).delay()
    assert site.query("SELECT count(*), count(DISTINCT xmin::text) FROM workhorse.message") == [(20, 1)]


def headers_of(site):
    envelopes = site.query("SELECT envelope FROM workhorse.message ORDER BY id")
    return [json.loads(envelope)["headers"] for (envelope,) in envelopes]


def test_the_version_is_the_last_unless_the_call_says_otherwise(site, define):
    @define(site.app(), Version(1, parameters=["old"]), Version(2, migrate=unchanged))
    def job(a): ...

    job.delay(1)
    job.apply_async([1], contract_version=1)
    job.s(1).set(contract_version=1).delay()
    job.s(1).apply_async(headers={"contract_version": "1", "mine": True})
    job.apply_async([1], headers=headers_of(site)[1])
    with pytest.raises(ContractUnavailableError, match=r"Version 3 of job .* \[1, 2\]"):
        job.apply_async([1], contract_version=3)

    sent = headers_of(site)
    assert [headers["contract_version"] for headers in sent] == [2, 1, 1, 1, 2]
    assert json.loads(sent[2]["contract_label"]) == {"task": "job", "version": 1, "parameters": ["old"]}
    assert sent[3]["mine"] is True


def test_a_callers_own_repr_is_kept_and_a_signatures_repr_is_redacted(site, define):
    @define(site.app(), Version(1, sensitive_payload_keys=["token"]))
    def job(user, token): ...

    job.delay("ann", "secret")
    job.apply_async(["ann", "secret"], argsrepr="(hidden)", kwargsrepr="")
    assert [(h["argsrepr"], h["kwargsrepr"]) for h in headers_of(site)] == [
        ("('ann',)", "{}"),
        ("(hidden)", "{...}"),
    ]
    assert repr(job.s("ann", "secret") | job.s("secret")) == "job('ann') | job()"


def test_periodic_tasks_that_differ_only_in_a_secret_stay_apart(site, define):
    app = site.app()

    @define(app, Version(1, sensitive_payload_keys=["token"]))
    def job(token): ...

    for token in ("secret 1", "secret 2"):
        app.add_periodic_task(10, job.s(token))
    assert {name: entry["args"] for name, entry in app.conf.beat_schedule.items()} == {
        "job()": ("secret 1",),
        "job() #2": ("secret 2",),
    }


@pytest.mark.parametrize(
    ("schedule", "name"),
    [
        (lambda job, token: (job, (token,)), "job()"),
        (lambda job, token: (job.s(), (), {"token": token}), "job()"),
        (lambda job, token: (job.app.signature("job", [token]),), "job()"),
        (lambda job, token: (job.map([token]),), "celery.map(job, ...)"),
        (lambda job, token: (job.starmap([[token]]),), "celery.starmap(job, ...)"),
        (lambda job, token: (job.chunks([[token]], 1),), "celery.chunks(job, ...)"),
        (lambda job, token: (group(job.s(token)),), "group([job()])"),
    ],
)
def test_no_form_of_schedule_shows_a_secret_or_shadows_another(eager_app, define, schedule, name):
    @define(eager_app, Version(1, sensitive_payload_keys=["token"]))
    def job(token): ...

    eager_app.finalize()
    eager_app.conf.beat_schedule = {}
    for token in ("secret 1", "secret 2", "secret 1"):
        eager_app.add_periodic_task(10, *schedule(job, token), link=job.si(token))
    entries = eager_app.conf.beat_schedule
    assert list(entries) == [name, f"{name} #2"]
    assert "secret 2" in json.dumps(entries[f"{name} #2"])
    shown = json.dumps(eager_app.conf.table()["beat_schedule"])
    assert (name in shown, "secret" in shown) == (True, False)
    assert "secret" not in repr([ScheduleEntry(key, app=eager_app, **entries[key]) for key in entries])


def test_the_repr_of_a_map_keeps_items_that_hold_no_secret(eager_app, define):
    @define(eager_app, Version(1))
    def job(number): ...

    assert repr(job.map([1, 2])) == "[job(x) for x in [1, 2]]"


def test_the_payload_setting_covers_plain_tasks(site, define):
    _, ok = tasks_of(site.app(workhorse_max_payload_bytes=200), define)
    ok.delay(float("nan"))
    for value in ("x" * 200, [float("nan"), "x" * 200]):
        with pytest.raises(SizeLimitError, match="payload of ok"):
            ok.delay(value)
    assert site.count("message") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workhorse_max_result_bytes": "1MB"}, "whole number of bytes"),
        ({"task_protocol": 1}, "task_protocol = 2"),
    ],
)
def test_a_setting_that_cannot_work_is_named(site, define, settings, message):
    job, _ = tasks_of(site.app(**settings), define)
    with pytest.raises(ConfigurationError, match=message):
        job.delay(1, 2)


def test_headers_that_a_signal_adds_are_sent_beside_the_label(define):
    def trace(headers, **_):
        headers["traceparent"] = "00-1"

    with Celery(broker="memory://") as app, app.connection_for_read() as connection:
        job, _ = tasks_of(app, define)
        signals.before_task_publish.connect(trace, weak=False)
        try:
            job.apply_async((1, 2), queue="traced")
        finally:
            signals.before_task_publish.disconnect(trace)
        message = connection.default_channel.basic_get("traced", no_ack=True)
    assert (message.headers["traceparent"], message.headers["contract_version"]) == ("00-1", 1)
