import json

import pytest

from tests.contrib.telemetry_tasks import MODULE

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
