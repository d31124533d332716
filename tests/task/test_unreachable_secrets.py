"""Secrets inside text, and the error behind a ``RedactedTaskError``."""

import copy
import json
import pickle

import pytest
import sentry_sdk

from celery_workhorse import RedactedTaskError, Version
from celery_workhorse.contracts.errors import redact_error
from celery_workhorse.contracts.redaction.by_key import remove_from_result
from celery_workhorse.contracts.sensitive import Sensitive
from tests.support import wait_until
from tests.task.observed_tasks import MODULE, Envelope

SECRET = "canary" + "-in-text"
TEXT = json.dumps({"user": "ann", "password": SECRET})


def test_no_observer_sees_a_secret_inside_text_or_the_original_of_an_error(site):
    settings = {"result_extended": True}
    app = site.app(MODULE, **settings)
    calls = {
        "json argument": (TEXT, len(TEXT)),
        "json field": (Envelope(login=TEXT), len(SECRET)),
        "string": (f"ann:{SECRET}", len(SECRET) + 4),
        "no schema": (f"ann:{SECRET}", len(SECRET) + 4),
    }
    results = [app.tasks[name].delay(login, "visible") for name, (login, _) in calls.items()]
    for result in (results[1], results[3]):
        shown = site.celery(MODULE, "workhorse", "tasks", "show", result.id).stdout
        assert "visible" in shown
        assert SECRET not in shown

    originals = site.folder / "originals"
    originals.touch()
    worker = site.worker(MODULE, "--loglevel=DEBUG", **settings)
    assert [result.get(timeout=30) for result in results] == [expected for _, expected in calls.values()]
    with pytest.raises(RedactedTaskError) as caught:
        app.tasks["failing"].delay(SECRET).get(timeout=30)
    assert caught.value.original() is None
    hooks = ("on_failure", "on_retry")
    wait_until(lambda: all(hook in originals.read_text() for hook in hooks), what="both hooks")
    worker.stop()
    # As a set, because Celery calls an on_failure that raises a second time.
    assert {tuple(json.loads(line)) for line in originals.read_text().splitlines()} == {
        (hook, "RedactedTaskError", repr(KeyError(SECRET))) for hook in hooks
    }
    assert "KeyError was raised" in worker.log
    assert SECRET not in worker.log
    assert site.count("result WHERE position('visible' IN meta) > 0") == len(calls)
    assert not site.count("result WHERE position(%s IN meta) > 0", SECRET.encode())


@pytest.mark.parametrize(
    ("key", "result", "shown"),
    [
        ("/login/password", {"login": TEXT, "n": 1}, {"n": 1}),
        ("/login/password", {"login": TEXT.encode()}, {}),
        ("/login/password", {"login": json.dumps(TEXT.replace("pass", "\\u0070ass"))}, {}),
        ("/login/password", {"login": f"user=ann&password={SECRET}"}, {}),
        ("/login/1", {"login": json.dumps(["ann", SECRET])}, {}),
        ("/*/password", {"a": TEXT, "b": "password reset"}, {"b": "password reset"}),
        ("password", TEXT, None),
        ("password", "password changed", "password changed"),
        ("password", '{"user": NaN}', '{"user": NaN}'),
        ("/login/password", {"login": "anonymous"}, {"login": "anonymous"}),
    ],
)
def test_a_result_loses_only_the_text_that_holds_a_key(key, result, shown):
    assert remove_from_result(Sensitive(result=frozenset([key])), result) == shown


def test_a_result_loses_any_text_at_a_place_that_its_schema_says_is_text(eager_app, define):
    schema = {"properties": {"login": {"type": ["string", "null"]}}}

    @define(eager_app, Version(1, result=schema, sensitive_result_keys=["/login/password"]))
    def job():
        return {"login": f"ann:{SECRET}", "n": 1}

    assert job.delay().get() == {"n": 1}


def test_the_original_error_is_in_no_copy_pickle_stored_form_or_sentry_event(eager_app):
    original = KeyError(SECRET)
    error = redact_error(original)
    assert error.original() is original
    for other in (copy.copy(error), copy.deepcopy(error), pickle.loads(pickle.dumps(error))):
        assert (other.error_type, other.original()) == ("KeyError", None)
    stored = [eager_app.backend.prepare_exception(error, serializer) for serializer in ("json", "pickle")]
    events = []
    client = sentry_sdk.Client(default_integrations=False, before_send=lambda event, _: events.append(event))
    with sentry_sdk.isolation_scope() as scope:
        scope.set_client(client)
        scope.capture_exception(error)
    (event,) = events
    assert event["exception"]["values"][-1]["type"] == "RedactedTaskError"
    assert SECRET.encode() not in pickle.dumps(stored)
    assert SECRET not in repr([vars(error), error, event])
