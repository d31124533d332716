import json

import pytest
import sentry_sdk

from celery_workhorse import ConfigurationError
from celery_workhorse.contrib.sentry import enable_redaction
from celery_workhorse.encryption.keyring import new_key
from tests.aio.helpers import tables_holding
from tests.contrib.telemetry_tasks import MODULE
from tests.support import wait_until

CANARY = "canary-for-sentry"


def events_of(site, observer, calls):
    site.worker(MODULE, "--concurrency=1", test_observer=observer)
    tasks = site.app(MODULE).tasks
    for call in calls(tasks):
        call.delay().get(timeout=30, propagate=False)
    return [json.loads(text) for text in tasks["observed"].delay().get(timeout=30)]


def with_a_secret(tasks):
    return [
        tasks["raises"].s("ada", CANARY),
        tasks["reports"].s("ada", pin=CANARY),
        tasks["returns"].s("ada", CANARY) | tasks["inherits"].s(),
    ]


def test_without_before_send_every_event_has_the_secret(site):
    events = events_of(site, "bare sentry", with_a_secret)
    assert [CANARY in json.dumps(event) for event in events] == [True] * 4


def test_before_send_keeps_the_events_and_takes_out_only_the_secret(site):
    *events, harmless = events_of(
        site, "sentry", lambda tasks: [*with_a_secret(tasks), tasks["open"].s("ada", "1234")]
    )
    assert CANARY not in json.dumps(events).lower()
    jobs = [event["extra"]["celery-job"] for event in events]
    assert [job["task_name"] for job in jobs] == ["raises", "reports", "reports", "inherits"]
    assert all("ada" in job["args"] for job in jobs)
    assert "ValueError was raised" in events[0]["exception"]["values"][-1]["value"]
    assert "GET /login?pin=[Filtered]" in json.dumps(events[1]["breadcrumbs"])

    (error,) = harmless["exception"]["values"]
    assert error["value"] == "ada was refused with 1234"
    assert "1234" in error["stacktrace"]["frames"][-1]["vars"]["pin"]


def test_a_secret_that_is_known_by_its_name_is_cut_out_of_an_error_that_keeps_its_text(site):
    events = events_of(site, "sentry", lambda tasks: [tasks["plain"].s("ada", {"password": CANARY})])
    assert events[0]["exception"]["values"][-1]["value"] == "ada was refused with [Filtered]"
    assert "ada" in events[0]["extra"]["celery-job"]["args"]
    assert CANARY not in json.dumps(events)


@pytest.mark.parametrize(("observer", "leaks"), [("sentry", False), ("bare sentry", True)])
def test_an_enqueue_that_fails_in_the_caller_shows_no_locals(site, observer, leaks):
    script = """
import json, os, sentry_sdk
from tests.support.app import app

for user, options in [(7, {}), ("ada", {"serializer": "no such thing"})]:
    try:
        app.tasks["raises"].apply_async((user, os.environ["CANARY"]), **options)
    except Exception:
        sentry_sdk.capture_exception()
print(json.dumps(app.tasks["observed"]()))
"""
    site.environment["CANARY"] = CANARY
    events = json.loads(site.python(MODULE, script, test_observer=observer).stdout)
    assert [CANARY in event for event in events] == [leaks, leaks]


PIN = {"text": f"{CANARY} é'\"&", "number": 4111111111111111, "short": "x7q"}


def has_a_secret(text):
    return any(secret in text.lower() for secret in (CANARY, str(PIN["number"]), PIN["short"]))


@pytest.mark.parametrize("observer", ["all, bare", "all, redacted"])
def test_no_kind_of_envelope_has_a_secret_once_redaction_is_enabled(site, observer):
    site.worker(MODULE, "--concurrency=1", test_observer=observer)
    tasks = site.app(MODULE).tasks
    tasks["tells"].delay("ada", PIN).get(timeout=30)
    (tasks["complains"].s() | tasks["returns"].si("ada", CANARY)).delay().get(timeout=30)
    items = tasks["observed"].delay().get(timeout=30)

    traces = "transaction" if sentry_sdk.VERSION.startswith("2.") else "span"
    kinds = {"event", traces, "log", "trace_metric", "check_in", "attachment", "session"}
    assert {kind for kind, _ in items} == kinds
    assert {kind for kind, text in items if has_a_secret(text)} == (
        kinds if observer == "all, bare" else set()
    )
    assert {kind for kind, text in items if "ada" in text} >= kinds - {"session"}
    events = [text for kind, text in items if kind == "event"]
    assert ["the app's own hook" in event for event in events] == [True] * 3


@pytest.mark.parametrize("observer", ["sentry", pytest.param("all, redacted", marks=pytest.mark.faults)])
def test_a_failed_migration_is_reported_once_and_redacted(site, observer):
    site.worker(MODULE, "--concurrency=1", test_observer=observer)
    tasks = site.app(MODULE).tasks
    failed = tasks["migrates"].apply_async([], {"user": "ada", "pin": CANARY}, contract_version=1)
    assert type(failed.get(timeout=30, propagate=False)).__name__ == "MigrationError"
    seen = list(map(str, tasks["observed"].delay().get(timeout=30)))
    (event,) = [item for item in seen if '"exception"' in item]
    assert ("MigrationError" in event, "LookupError" in event, "ada" in event) == (True, True, True)
    assert not has_a_secret(str(seen))


def test_an_error_in_the_tasks_own_before_start_is_reported_once_and_redacted(site):
    site.worker(MODULE, "--concurrency=1", test_observer="all, redacted")
    tasks = site.app(MODULE).tasks
    tasks["guarded"].delay(user="ada", pin=CANARY).get(timeout=30, propagate=False)
    items = tasks["observed"].delay().get(timeout=30)
    assert ["PermissionError" in text for kind, text in items if kind == "event"] == [True]
    assert not has_a_secret(str(items))


@pytest.mark.faults
def test_a_trace_follows_an_asynchronous_enqueue_and_its_retries_and_no_secret_does(site):
    """Sentry copies a message's headers into one more header, where encryption would not find them."""
    script = """
import asyncio, json, os, sentry_sdk
from celery_workhorse import aio, publish_on
from tests.aio.helpers import connect
from tests.support.app import app

async def request():
    call = {"user": "ada", "pin": os.environ["CANARY"]}
    async with connect("session on asyncpg", app.conf.broker_url) as session, publish_on(session):
        sent = [await aio.enqueue(app.signature("waits", kwargs=call), contract_version=1) for _ in "ab"]
        assert sent[0].id == sent[1].id
        try:
            await aio.enqueue(app.tasks["raises"].s(7, call["pin"]))
        except Exception:
            sentry_sdk.capture_exception()
        await session.commit()

is_old = sentry_sdk.VERSION.startswith("2.")
with (sentry_sdk.start_transaction if is_old else sentry_sdk.start_span)(name="request") as span:
    asyncio.run(request())
print(json.dumps([span.trace_id, app.tasks["observed"]()]))
"""
    site.environment["CANARY"] = CANARY
    site.settings["workhorse_encryption_keys"] = [new_key()]
    site.worker(MODULE, "--concurrency=1", test_observer="all, redacted")
    trace_id, of_caller = json.loads(site.python(MODULE, script, test_observer="all, redacted").stdout)
    wait_until(
        lambda: site.count("message WHERE due_at > now() + '30 min' AND strpos(envelope, %s) > 0", trace_id)
    )
    of_worker = site.app(MODULE).tasks["observed"].delay().get(timeout=30)
    assert ["ContractValidationError" in text for kind, text in of_caller if kind == "event"] == [True]
    assert trace_id in str(of_worker)
    assert CANARY not in str([of_caller, of_worker])
    assert tables_holding(site, CANARY) == []


@pytest.mark.faults
def test_a_task_without_a_contract_that_cannot_be_decrypted_is_reported(site):
    site.settings["workhorse_encryption_keys"] = [new_key()]
    site.worker(MODULE, "--concurrency=1", test_observer="all, redacted")
    tasks = site.app(MODULE).tasks
    second = (tasks["returns"].s("ada", CANARY) | tasks["inherits"].s().set(queue="parked")).delay()
    # A ciphertext is bound to its task's id.
    move = "UPDATE workhorse.message SET queue = %s, task_id = 'x', envelope = replace(envelope, %s, 'x')"
    wait_until(lambda: site.query(f"{move} WHERE task_id = %s RETURNING id", "celery", second.id, second.id))
    site.app().AsyncResult("x").get(timeout=30, propagate=False)
    items = tasks["observed"].delay().get(timeout=30)
    assert ["DecryptionError" in text for kind, text in items if kind == "event"] == [True]


def test_enabling_redaction_before_init_is_refused():
    with pytest.raises(ConfigurationError, match="after sentry_sdk"):
        enable_redaction()
