import collections
import json

from tests.contrib.telemetry_tasks import MODULE

CANARY = "canary-for-opentelemetry"

PRODUCER = """
import json, os, psycopg
from celery import chord
from opentelemetry import trace
from celery_workhorse import publish_on
from tests.support import libpq_url
from tests.support.app import app

pin, tasks = os.environ["CANARY"], app.tasks
with trace.get_tracer("test").start_as_current_span("request"):
    results = [
        tasks["raises"].delay("ada", pin),
        (tasks["returns"].s("ada", pin) | tasks["inherits"].s()).delay(),
    ]
    with psycopg.connect(libpq_url(app.conf.broker_url)) as connection, publish_on(connection):
        members = [tasks["returns"].s(user, pin) for user in ("ada", "bob")]
        results.append(chord(members, tasks["inherits"].s()).delay())
for result in results:
    result.get(timeout=60, propagate=False)
print(json.dumps(tasks["observed"]()))
"""


def test_a_trace_crosses_the_broker_whole_and_holds_no_secret(site):
    site.environment["CANARY"] = CANARY
    site.worker(MODULE, "--concurrency=1", test_observer="opentelemetry")
    texts = json.loads(site.python(MODULE, PRODUCER, test_observer="opentelemetry").stdout)
    texts += site.app(MODULE).tasks["observed"].delay().get(timeout=30)
    spans = {span["context"]["span_id"]: span for span in map(json.loads, texts)}

    assert len({span["context"]["trace_id"] for span in spans.values()}) == 1
    runs = [span for span in spans.values() if span["name"].startswith("run/")]
    assert collections.Counter(span["name"] for span in runs) == {
        "run/raises": 2,
        "run/returns": 3,
        "run/inherits": 2,
    }
    for span in runs:
        assert spans[span["parent_id"]]["name"] == span["name"].replace("run/", "apply_async/")

    retried, failed = (span for span in runs if span["name"] == "run/raises")
    assert "ValueError" in retried["attributes"]["celery.retry.reason"]
    assert "ValueError" in failed["events"][0]["attributes"]["exception.message"]
    assert CANARY not in "".join(texts)
