"""What an operator sees of unique tasks and limits, and does to the tasks that they hold back."""

import pytest

from celery_workhorse.dashboard import create_app
from tests.support import wait_until
from tests.support.operating import url_only
from tests.system.flow.tasks import MODULE, open_gate, runs


@pytest.fixture(scope="module")
def worker(shared_site):
    return shared_site.worker(MODULE, "--pool=threads")


@pytest.fixture
def site(shared_site, worker):
    return shared_site


def wait_until_blocked(site, result):
    wait_until(lambda: site.count("tasks_view WHERE task_id = %s AND blocked_on = 'limit'", result.id))


def test_a_blocked_task_names_its_limit_and_who_holds_the_slot_but_not_its_key(site, worker):
    one = site.app(MODULE).tasks["one"]
    holder = one.delay("tenant-7", "holder", "gate:shown")
    wait_until(lambda: runs(site, "one"))
    waiter, cancelled = one.delay("tenant-7", "waiter"), one.delay("tenant-7", "cancelled")
    wait_until_blocked(site, cancelled)
    ((digest,),) = site.query("SELECT limit_keys FROM workhorse.message WHERE task_id = %s", waiter.id)
    console, client = url_only(site), create_app(site.url, password=None).test_client()

    lists = [console("tasks", "list", "--state", "blocked"), client.get("/tasks?state=blocked").text]
    details = [console("tasks", "show", waiter.id), client.get(f"/tasks/{waiter.id}").text]
    for text in lists + details:
        assert "It waits for the concurrency limit one (1 of 1 slots in use)." in text
        assert (holder.id in text, f"on {worker.hostname}" in text, digest in text) == (True, True, False)
    assert "tenant-7" not in "".join(lists)
    running = console.json("tasks", "list", "--state", "running")["tasks"]
    assert [task["id"] for task in running] == [holder.id]

    console("tasks", "cancel", cancelled.id)
    wait_until(lambda: cancelled.state == "REVOKED")
    open_gate(site, "shown")
    assert waiter.get(timeout=30) == "waiter"


def test_a_redriven_task_is_held_back_by_its_rate_and_says_until_when(site):
    hourly, console = site.app(MODULE).tasks["hourly"], url_only(site)
    failed = hourly.delay("a", None, "fail")
    hourly.delay("a").get(timeout=30)
    wait_until(lambda: site.count("dead_letter WHERE task_id = %s", failed.id))
    console("dead", "redrive", failed.id)
    wait_until_blocked(site, failed)
    assert "(2 of 2 starts in 3600 s used). The next start is allowed at" in console(
        "tasks", "show", failed.id
    )


def test_a_task_says_that_it_holds_a_key(site):
    app, console = site.app(MODULE), url_only(site)
    sent = [app.tasks[name].apply_async(["a"], queue="idle") for name in ("unique", "debounced", "plain")]
    listed = console.json("tasks", "list", "--queue", "idle")["tasks"]
    assert [task["holds_key"] for task in listed] == ["unique", "debounced", None]
    assert "is a repeat" in console("tasks", "show", sent[0].id)
    assert "is a repeat" in create_app(site.url, password=None).test_client().get(f"/tasks/{sent[0].id}").text


def test_a_task_that_is_put_back_for_its_unique_key_says_so(site):
    settling = site.app(MODULE).tasks["settling"]
    settling.delay("put back", "old", "gate:put back")
    wait_until(lambda: runs(site, key="put back"))
    new, console = settling.delay("put back", "new"), url_only(site)
    wait_until(lambda: "It waits for an earlier task with its unique key" in console("tasks", "show", new.id))
    open_gate(site, "put back")
    assert new.get(timeout=30) == "new"
