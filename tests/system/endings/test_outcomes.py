"""Each way to end leaves the right result, history and dead letter, and no message."""

import pytest
from celery import states
from celery.exceptions import QueueNotFound

from tests.support import wait_until
from tests.system.broker.tasks import runs
from tests.system.endings.tasks import MODULE, attempts, dead_letters, wait_until_ended
from tests.system.faults.helpers import wait_until_empty

# The state of the result, the history, and the reason of the dead letter.
_ENDINGS = {
    "succeed": ("SUCCESS", [(1, "succeeded", None)], None),
    "fail": ("FAILURE", [(1, "failed", "KeyError")], "failed"),
    "retry": ("SUCCESS", [(1, "retried", "KeyError"), (2, "succeeded", None)], None),
    "give_up": ("FAILURE", [(1, "retried", "KeyError"), (2, "failed", "KeyError")], "failed"),
    "replace": ("SUCCESS", [(1, "replaced", None), (1, "succeeded", None)], None),
    "ignore": ("PENDING", [(1, "ignored", None)], None),
    "reject": ("FAILURE", [(1, "rejected", "Reject")], "rejected"),
    "revoked": ("REVOKED", [(1, "revoked", None)], None),
    "expired": ("REVOKED", [(1, "expired", None)], None),
    "undecodable": ("FAILURE", [(1, "undecodable", "DecodeError")], "undecodable"),
}


@pytest.mark.parametrize(
    ("pool", "acks_late", "backend"),
    [
        ("prefork", False, "ours"),
        ("prefork", True, "redis"),
        ("prefork", False, None),
        ("solo", False, "ours"),
        ("threads", True, "ours"),
        ("threads", False, "redis"),
        ("gevent", False, "ours"),
        ("gevent", True, None),
    ],
)
def test_every_outcome_ends_the_same_way_on_every_pool_and_backend(site, request, pool, acks_late, backend):
    if backend != "ours":
        site.settings["result_backend"] = backend and request.getfixturevalue("redis_url")
    app = site.app(MODULE)
    for way in _ENDINGS:
        app.tasks["step"].apply_async([way], task_id=way, expires=0.001 if way == "expired" else None)
    app.control.revoke("revoked")
    site.query("UPDATE workhorse.message SET body = '{' WHERE task_id = 'undecodable'")
    site.worker(MODULE, f"--pool={pool}", task_acks_late=acks_late)
    wait_until_empty(site)

    for way, (state, history, reason) in _ENDINGS.items():
        assert (attempts(site, way), dead_letters(site, way)) == (history, [reason] if reason else [])
        assert not backend or (way, app.AsyncResult(way).state) == (way, state)
    counted = site.query("SELECT sum(attempts) FROM workhorse.stats_view")
    assert counted == [(sum(len(history) for _, history, _ in _ENDINGS.values()),)]


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.worker(MODULE)
    return shared_site.app(MODULE)


@pytest.mark.parametrize("name", ["expects_key_error", "keeps_no_letter"])
def test_an_expected_error_and_the_task_option_keep_no_dead_letter(shared_site, app, name):
    result = app.tasks[name].delay("fail")

    assert type(result.get(timeout=20, propagate=False)) is KeyError
    assert attempts(shared_site, result.id) == [(1, "failed", "KeyError")]
    assert dead_letters(shared_site, result.id) == []


def test_an_error_that_is_not_among_those_expected_is_kept(shared_site, app):
    result = app.tasks["expects_key_error"].delay("unserializable")
    wait_until_ended(shared_site, result.id)
    assert dead_letters(shared_site, result.id) == ["failed"]


def test_a_task_that_no_queue_takes_fails_with_its_chain(shared_site, app):
    step = app.tasks["step"]
    result = (step.si().set(exchange="nowhere", routing_key="key") | step.si()).delay()

    with pytest.raises(QueueNotFound, match="exchange 'nowhere' for key 'key'"):
        result.parent.get(timeout=20)
    assert (result.state, dead_letters(shared_site, result.parent.id)) == ("FAILURE", ["unroutable"])


def test_a_hook_can_read_its_tasks_result(shared_site, app):
    app.tasks["hooked"].delay("stored")
    assert wait_until(lambda: runs(shared_site, "hooks")) == ["stored"]


def test_a_revoked_id_can_be_used_again(shared_site, app):
    step = app.tasks["step"]
    first = step.apply_async(task_id="again", countdown=600)
    first.revoke()
    wait_until(lambda: first.state == states.REVOKED)

    step.apply_async(task_id="again")
    wait_until(lambda: app.AsyncResult("again").state == states.SUCCESS)
    assert [outcome for _, outcome, _ in attempts(shared_site, "again")] == ["revoked", "succeeded"]


def test_a_dead_letter_that_was_revoked_can_be_redriven(shared_site, app):
    result = (app.tasks["step"].si() | app.tasks["step"].si("fail")).delay()
    wait_until_ended(shared_site, result.id)
    result.revoke(wait=True, timeout=2)

    assert shared_site.celery(MODULE, "workhorse", "dead", "redrive", result.id).returncode == 0
    wait_until(lambda: len(attempts(shared_site, result.id)) == 2)
    assert attempts(shared_site, result.id) == [(1, "failed", "KeyError")] * 2
