"""Each run that started is an attempt, with its own worker and the error that it raised."""

import io
import urllib.error

import pytest

from tests.support import wait_until
from tests.support.operating import url_only
from tests.system.broker import tasks
from tests.system.faults.helpers import late_ack, wait_until_empty


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")


def register(app):
    tasks.register(app)

    def raise_error(kind):
        if kind == "http":
            raise urllib.error.HTTPError("http://127.0.0.1/", 503, "Unavailable", {}, io.BytesIO())
        raise Declined(code=5) if kind == "own" else OSError("plain")

    app.task(name="raises", autoretry_for=[Exception], max_retries=1, default_retry_delay=0)(raise_error)
    app.task(name="expects", throws=(Declined,))(raise_error)


def attempts(site, result):
    return site.query(
        "SELECT worker, outcome, started_at IS NOT NULL, root_id FROM workhorse.attempts_view "
        "WHERE task_id = %s ORDER BY finished_at",
        result.id,
    )


def totals(site):
    return dict(site.query("SELECT outcome, sum(attempts) FROM workhorse.stats_view GROUP BY 1"))


def test_a_late_ack_run_whose_worker_was_killed_is_an_attempt_and_a_prefetched_task_has_none(site):
    late_ack(site, lease_seconds=2)
    app = site.app(__name__)
    running, prefetched = app.tasks["gated"].delay("run"), app.tasks["echo"].delay()
    first = site.worker(__name__, "--concurrency=1", workhorse_release="a")
    wait_until(lambda: tasks.runs(site, "run") and site.count("tasks_view WHERE state = 'claimed'") == 2)
    first.kill()
    tasks.open_gate(site, "run")
    second = site.worker(__name__, "--concurrency=1", workhorse_release="b")
    wait_until_empty(site)

    assert attempts(site, running) == [
        (first.hostname, "worker_lost", True, running.id),
        (second.hostname, "succeeded", True, running.id),
    ]
    assert attempts(site, prefetched) == [(second.hostname, "succeeded", True, prefetched.id)]
    assert totals(site) == {"worker_lost": 1, "succeeded": 2}
    for view in ("attempts_view", "stats_view"):
        releases = site.query(f"SELECT DISTINCT release, outcome FROM workhorse.{view} ORDER BY 1")
        assert releases == [("a", "worker_lost"), ("b", "succeeded")]
    shown = url_only(site)("tasks", "show", running.id)
    assert first.hostname in shown
    assert second.hostname in shown


@pytest.mark.faults
def test_a_task_that_kills_its_workers_names_those_and_not_the_one_that_ends_it(site):
    late_ack(site, lease_seconds=2, max_deliveries=2)
    result = site.app(__name__).tasks["kill_worker"].delay("poison")
    for _ in range(2):
        site.worker(__name__, "--concurrency=1", wait=False, workhorse_release="a").popen.wait(60)
    site.worker(__name__, "--concurrency=1", workhorse_release="b")
    wait_until_empty(site)
    assert site.query("SELECT reason, release FROM workhorse.dead_letters_view") == [("killed_worker", "a")]
    assert attempts(site, result) == [(f"worker{n}@test", "worker_lost", True, result.id) for n in (1, 2)]


@pytest.mark.parametrize("history", ["full", pytest.param("off", marks=pytest.mark.faults)])
def test_runs_that_are_handed_back_are_counted_with_any_history(site, history):
    late_ack(site, max_deliveries=3)
    site.worker(__name__, task_reject_on_worker_lost=True, workhorse_history=history)
    app = site.app(__name__)
    app.tasks["reject"].delay(requeue=True)
    app.tasks["die"].delay("died")
    wait_until_empty(site)
    assert totals(site) == {"requeued": 1, "succeeded": 1, "worker_lost": 3}
    assert site.count("attempt") == (5 if history == "full" else 0)


def test_an_error_that_pickle_cannot_restore_is_listed_as_the_class_that_was_raised(site):
    site.worker(__name__)
    app, console = site.app(__name__), url_only(site)
    results = {kind: app.tasks["raises"].delay(kind) for kind in ("http", "own", "plain")}
    app.tasks["expects"].delay("own")
    wait_until_empty(site)

    expected = {
        results["http"].id: "HTTPError",
        results["own"].id: "Declined",
        results["plain"].id: "OSError",
    }
    assert dict(site.query("SELECT task_id, error_type FROM workhorse.dead_letters_view")) == expected
    recorded = site.query("SELECT task_id, error_type FROM workhorse.attempts_view WHERE task = 'raises'")
    assert sorted(recorded) == sorted([*expected.items()] * 2)
    assert "HTTP Error 503" in console("dead", "show", results["http"].id)
    listed = console("dead", "list", "--error=OSError")
    assert [kind for kind, result in results.items() if result.id in listed] == ["plain"]
