"""``async def`` tasks on real workers. A test's queue chooses the pool."""

import uuid

import pytest
from celery import chord
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded

from celery_workhorse import ConfigurationError, ContractValidationError, RedactedTaskError
from tests.aio.async_tasks import MODULE, notes, wait_for_note
from tests.aio.tasks import KEY
from tests.support import wait_until

BOTH_POOLS = pytest.mark.parametrize("pool", ["celery", "prefork"], ids=["threads", "prefork"])
BOTH_DRIVERS = pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.settings["workhorse_encryption_keys"] = [KEY]
    shared_site.query("CREATE TABLE written (name text, number integer)")
    shared_site.threads = shared_site.worker(MODULE, "--pool=threads", "--concurrency=20", "--queues=celery")
    shared_site.worker(MODULE, "--concurrency=1", "--queues=prefork")
    return shared_site


@pytest.fixture(scope="module")
def tasks(site):
    return site.app(MODULE).tasks


@pytest.fixture
def name():
    return uuid.uuid4().hex


def cancel(site, result):
    """Until it has ended. A worker that lacks a running task stores REVOKED for it meanwhile."""
    result.revoke()
    wait_until(lambda: not site.count("message WHERE task_id = %s", result.id))


def written(site, name):
    return [row[0] for row in site.query("SELECT number FROM written WHERE name = %s ORDER BY 1", name)]


def test_each_call_sees_only_its_own_request_also_in_what_it_starts(tasks):
    for result in [tasks["meet"].delay(10) for _ in range(10)]:
        seen, children = result.get(timeout=30)
        parents = [tasks["parent"].AsyncResult(child).get(timeout=30) for child in children]
        assert seen + parents == [result.id] * 11


@BOTH_POOLS
def test_a_process_keeps_one_loop(tasks, pool):
    first, second = (tasks["where"].apply_async(queue=pool).get(timeout=30) for _ in range(2))
    assert first == second


@BOTH_POOLS
def test_autoretry_retry_update_state_and_replace_work_on_the_loop(site, tasks, pool, name):
    assert tasks["winding"].apply_async([name], queue=pool).get(timeout=30) == 3
    assert notes(site, name) == ["0:None", "1:None", "2:None"]


def test_canvases_maps_and_errbacks_await_their_tasks(site, tasks, name):
    add = tasks["add"]
    assert (add.s(1) | chord([add.s(1), add.s(2)], add.s())).delay().get(timeout=30) == 5
    assert add.chunks([(1, 2), (3, 4), (5, 6)], 2).delay().get(timeout=30) == [[3, 7], [11]]
    assert tasks["measure"].map(["ab"]).delay().get(timeout=30) == [2]
    result = tasks["fail"].apply_async(link_error=tasks["errback"].s(name))
    with pytest.raises(KeyError, match="on purpose"):
        result.get(timeout=30)
    assert "in fail" in result.traceback
    assert notes(site, name) == ["KeyError"]


def test_a_contract_migrates_checks_redacts_and_encrypts(site):
    measure = site.app(MODULE, test_release=1).tasks["measure"]
    assert measure.delay("canary").get(timeout=30) == 7
    with pytest.raises(ContractValidationError):
        measure.delay("canary" * 9).get(timeout=30)
    failed = measure.delay("canary!")
    with pytest.raises(RedactedTaskError):
        failed.get(timeout=30)
    assert "canary" not in site.threads.wait_for_log(f"{failed.id}] raised")
    letters = site.query("SELECT body FROM workhorse.dead_letter WHERE task = 'measure'")
    assert [b"canary" in body for (body,) in letters] == [False, False]


def test_a_coroutine_that_a_plain_function_returns_is_a_failure(site, tasks):
    tasks["unmarked"].delay()
    wait_until(
        lambda: site.count(
            "dead_letters_view WHERE task = 'unmarked' AND error_type = 'ContractDefinitionError'"
        )
    )


@BOTH_POOLS
def test_time_limits_cancel_the_coroutine_and_only_the_soft_one_is_retried(site, tasks, pool, name):
    process = tasks["where"].apply_async(queue=pool).get(timeout=30)
    with pytest.raises(SoftTimeLimitExceeded):
        tasks["hang_retrying"].apply_async([name], queue=pool, soft_time_limit=0.3).get(timeout=30)
    assert notes(site, name) == ["started", "finally"] * 2
    for task in ("hang_retrying", "hang_secretly"):
        with pytest.raises(TimeLimitExceeded):
            tasks[task].apply_async([name + task], queue=pool, time_limit=0.3).get(timeout=30)
        assert notes(site, name + task) == ["started", "finally"]
    assert tasks["where"].apply_async(queue=pool).get(timeout=30) == process


@BOTH_POOLS
@pytest.mark.parametrize("terminate", [False, True], ids=["revoke", "terminate"])
def test_a_cancel_runs_finally_and_only_then_frees_the_slot(site, tasks, pool, terminate, name):
    first = tasks["hang_alone"].apply_async([name], queue=pool)
    wait_for_note(site, name, "started")
    second = tasks["hang_alone"].apply_async([name], soft_time_limit=0.2)
    first.revoke(terminate=terminate)
    with pytest.raises(TaskRevokedError):
        first.get(timeout=30)
    with pytest.raises(SoftTimeLimitExceeded):
        second.get(timeout=30)
    assert notes(site, name) == ["started", "finally"] * 2
    assert "could not handle" not in site.threads.wait_for_log(f"{second.id}] raised")


def test_a_cancelled_task_that_returns_has_succeeded_and_what_follows_is_revoked(site, tasks, name):
    last = (tasks["finish_anyway"].s(name) | tasks["add"].si(1)).delay()
    wait_for_note(site, name, "started")
    cancel(site, last.parent)
    assert last.parent.get(timeout=30) == "cancelled"
    assert last.state == "REVOKED"


@BOTH_DRIVERS
def test_a_checkpoint_commits_or_rolls_back_with_its_batch(site, tasks, driver, name):
    assert tasks["batches"].delay(name, driver).get(timeout=30) == 2
    assert written(site, name) == [1, 2, 3, 4]


@BOTH_DRIVERS
def test_finish_on_decides_by_its_commit(site, tasks, driver, name):
    def finish(then):
        result = tasks["finish"].delay(name + then, driver, then).get(timeout=30, propagate=False)
        return result if isinstance(result, str) else type(result), written(site, name + then)

    assert finish("return") == finish("raise") == ("recorded", [1])
    assert finish("roll back") == (KeyError, [])
    assert finish("leave open") == (ConfigurationError, [])
    assert finish("direct") == ("its own", [1])


def test_a_task_that_is_cancelled_after_its_finish_on_has_succeeded(site, tasks, name):
    result = tasks["finish"].delay(name, "psycopg", "hang")
    wait_for_note(site, name, "committed")
    cancel(site, result)
    assert result.get(timeout=30) == "recorded"


def test_delay_waits_for_a_unique_key_that_another_coroutine_has_yet_to_commit(tasks, name):
    first, *repeats = tasks["race_for_key"].delay(name).get(timeout=30)
    assert repeats == [first, first]


def test_a_task_that_blocks_the_loop_is_named(site, tasks, name):
    result = tasks["block"].delay(name)
    log = site.threads.wait_for_log(f"Task block[{result.id}] has blocked the event loop")
    (site.folder / name).touch()
    result.get(timeout=30)
    assert "never awaited" not in log
