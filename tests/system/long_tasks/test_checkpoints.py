"""Every later attempt of a task starts from its last checkpoint."""

import signal

import pytest
from billiard.exceptions import WorkerLostError
from celery import chord

from celery_workhorse import ConfigurationError
from tests.support import wait_until
from tests.support.operating import Console
from tests.system.broker.tasks import open_gate, runs
from tests.system.endings.tasks import attempts, dead_letters
from tests.system.faults.helpers import wait_until_empty
from tests.system.long_tasks import contract_tasks
from tests.system.long_tasks.tasks import (
    MODULE,
    batches,
    every_pool,
    outcomes,
    start_worker,
    up_to,
    wait_for_progress,
)

SHORT_LEASE = {"lease_seconds": 2}

both_kinds = pytest.mark.parametrize("kind", ["plain_steps", "checked_steps"])


@pytest.fixture(scope="module")
def steps_site(shared_site):
    shared_site.worker(contract_tasks.MODULE)
    shared_site.tasks = shared_site.app(contract_tasks.MODULE).tasks
    return shared_site


@every_pool
def test_a_deploy_interrupts_a_task_and_the_next_worker_goes_on(site, pool):
    """As a step of a chain, as a member of a chord, and with a unique key and a limit."""
    tasks = site.app(MODULE).tasks
    export, alone, note = tasks["export"], tasks["export_alone"], tasks["note"]
    chained = (export.s("step") | note.si("after-step")).delay()
    joined = chord([export.s("member"), tasks["echo"].s(0)], note.si("after-chord")).delay()
    results = {"step": chained.parent, "member": joined.parent[0], "first": alone.delay("first")}
    second, left = alone.delay("second"), set(results)
    open_gate(site, "second")

    def under_way():
        return [name for name in left if len(runs(site, name)) >= 3]

    while left:
        worker = start_worker(site, pool, "--concurrency=4")
        wait_until(lambda: len(under_way()) == (1 if pool == "solo" else len(left)), 60)
        assert worker.stop() == 0
        if "first" in left:
            assert (alone.delay("first").id, second.state) == (results["first"].id, "PENDING")
        for name in under_way():
            result = results[name]
            assert (result.state, result.info) == ("PROGRESS", {"current": batches(site, name)[-2]})
            assert site.count("tasks_view WHERE task_id = %s AND checkpointed_at IS NOT NULL", result.id)
            open_gate(site, name)
            left.remove(name)
    start_worker(site, pool)

    assert [one.get(timeout=30) for one in (chained, joined, second)] == [None, None, 0]
    wait_until_empty(site)
    for name, result in results.items():
        assert up_to(result.get(timeout=30)) == batches(site, name)
        assert attempts(site, result.id) == [(1, "interrupted", None), (1, "succeeded", None)]
        assert runs(site, f"hooks-{result.id}") == []
    assert (len(runs(site, "after-step")), len(runs(site, "after-chord"))) == (1, 1)
    assert site.count("dead_letter") == 0
    # The time since its enqueue was no wait.
    waits = "SELECT sum(wait_seconds) FROM workhorse.stats_view WHERE task = 'export' AND outcome = %s"
    assert site.query(waits, "interrupted")[0][0] > 0 == site.query(waits, "succeeded")[0][0]


@pytest.mark.faults
@pytest.mark.timeout(600)
@every_pool
def test_an_export_lives_through_20_deploys_and_repeats_no_batch(site, pool):
    tasks = site.app(MODULE).tasks
    result, behind = tasks["export"].delay("export"), tasks["echo"].delay()
    for _ in range(20):
        worker = start_worker(site, pool, "--concurrency=1")
        wait_for_progress(site, "export")
        assert worker.stop() == 0
    assert behind.state == "PENDING"
    open_gate(site, "export")
    start_worker(site, pool)

    assert result.get(timeout=60) >= 40
    assert batches(site, "export") == up_to(result.get())
    assert outcomes(site, result) == ["interrupted"] * 20 + ["succeeded"]


@every_pool
@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=[pytest.mark.faults, pytest.mark.timeout(600)])])
def test_with_early_ack_a_kill_repeats_one_batch_at_most(site, pool, kills):
    site.settings["broker_transport_options"] = SHORT_LEASE
    result = site.app(MODULE).tasks["export"].delay("export")
    for _ in range(kills):
        worker = start_worker(site, pool, "--concurrency=1")
        wait_for_progress(site, "export")
        worker.kill()
    open_gate(site, "export")
    start_worker(site, pool)

    last, done = result.get(timeout=60), batches(site, "export")
    assert sorted(set(done) - {last + 1}) == up_to(last)
    assert done == sorted(done)
    assert len(done) - last <= kills
    assert outcomes(site, result) == ["worker_lost"] * kills + ["succeeded"]


@pytest.mark.faults
def test_a_task_that_kills_its_process_comes_again_only_while_it_gets_further(site):
    site.worker(MODULE, "--concurrency=3", broker_transport_options={"max_deliveries": 2}, worker_lost_wait=1)
    tasks = site.app(MODULE).tasks
    further = tasks["crashes"].delay("further", until=3)
    stuck = tasks["crashes"].delay("stuck", 0, until=3, moves_on=False)
    retried = tasks["crashes_after_retry"].delay("retried")

    assert (further.get(timeout=90), batches(site, "further")) == (3, [0, 1, 2, 3])
    assert retried.get(timeout=60) == 1
    with pytest.raises(WorkerLostError):
        stuck.get(timeout=60)
    assert (batches(site, "stuck"), dead_letters(site, stuck.id)) == ([0, 0], ["killed_worker"])


@every_pool
def test_a_worker_that_has_lost_its_lease_can_save_no_checkpoint(site, pool):
    site.settings["broker_transport_options"] = SHORT_LEASE
    stale, result = start_worker(site, pool), site.app(MODULE).tasks["export"].delay("export")
    wait_for_progress(site, "export")
    stale.signal_all(signal.SIGSTOP)
    other = start_worker(site, "solo")
    wait_for_progress(site, "export")
    site.query("UPDATE workhorse.queue SET paused = true WHERE name = 'celery'")
    assert other.stop() == 0
    stored = "SELECT body, checkpointed_at FROM workhorse.message WHERE task_id = %s"
    before = site.query(stored, result.id)

    stale.signal_all(signal.SIGCONT)

    stale.wait_for_log("its attempt does not count")
    assert runs(site, "export-lost")
    assert site.query(stored, result.id) == before != []
    assert (result.state, site.count("dead_letter")) == ("PROGRESS", 0)


def test_a_task_that_has_started_in_time_does_not_expire_while_it_is_interrupted(site):
    worker, export = site.worker(MODULE, "--pool=solo"), site.app(MODULE).tasks["export_alone"]
    result = export.apply_async(["export"], expires=2)
    wait_for_progress(site, "export")
    assert worker.stop() == 0
    wait_until(lambda: site.count("message WHERE enqueued_at < now() - interval '2 s' AND task IS NOT NULL"))
    assert export.delay("export").id == result.id
    open_gate(site, "export")
    site.query("UPDATE workhorse.queue SET message_ttl = '1 s', paused = true WHERE name = 'celery'")
    site.worker(MODULE, "--pool=solo")
    site.query("UPDATE workhorse.queue SET message_ttl = '1 s', paused = false WHERE name = 'celery'")
    assert batches(site, "export") == up_to(result.get(timeout=30))


def test_a_new_debounced_call_does_not_replace_one_that_is_half_finished(site):
    worker, export = site.worker(MODULE, "--pool=solo"), site.app(MODULE).tasks["export_debounced"]
    first = export.delay("first")
    wait_for_progress(site, "first")
    assert worker.stop() == 0
    second = export.delay("second")
    open_gate(site, "first")
    open_gate(site, "second")
    site.worker(MODULE, "--pool=solo")
    assert (up_to(first.get(timeout=30)), second.get(timeout=30)) == (batches(site, "first"), 0)


@both_kinds
def test_a_retry_and_a_redrive_start_from_the_last_checkpoint(steps_site, kind):
    plan = [
        [{"after": 1}, {"extra": "kept"}, "retry"],
        [{"after": 2}, "autoretry"],
        [{"after": 3}, "fail"],
    ]
    result = steps_site.tasks[kind].delay(kind, ["a", "b"], plan, 0)
    with pytest.raises(ValueError, match=kind):
        result.get(timeout=30)
    console = Console(steps_site.app(contract_tasks.MODULE))
    assert "kept" in console("dead", "show", result.id)

    console("dead", "redrive", result.id)

    # The function has emptied its own list before each checkpoint.
    again = console.app.AsyncResult(result.id)
    assert again.get(timeout=30) == {"items": ["a", "b"], "after": 3, "extra": "kept"}
    assert batches(steps_site, kind) == [0, 1, 2, 3]


@both_kinds
def test_a_retry_with_new_keywords_keeps_the_checkpoint_of_a_positional_argument(steps_site, kind):
    plan = [[{"after": 1}, {"kwargs": {"extra": "new"}}]]
    result = steps_site.tasks[kind].apply_async([f"{kind}-keywords", ["a"], plan, 0], compression="zlib")
    assert result.get(timeout=30) == {"items": ["a"], "after": 1, "extra": "new"}


@pytest.mark.parametrize(
    ("kind", "errors"),
    [
        ("plain_steps", ["TypeError", "SizeLimitError", "EncodeError"]),
        ("checked_steps", ["ContractValidationError", "SizeLimitError", *["ContractValidationError"] * 2]),
    ],
)
def test_a_bad_checkpoint_raises_in_the_task_and_the_last_good_one_stays(steps_site, kind, errors):
    bad = [{"afterwards": 2}, {"extra": "large"}, {"extra": "object"}, {"after": "two"}][: len(errors)]
    result = steps_site.tasks[kind].delay(f"{kind}-bad", [], [[{"after": 1}, *bad, "retry"]])
    assert result.get(timeout=60) == {"items": [], "after": 1, "extra": None}
    assert runs(steps_site, f"{kind}-bad-errors") == errors


def test_a_direct_or_eager_call_inside_a_task_saves_nothing(site):
    site.worker(MODULE, "--pool=solo")
    assert site.app(MODULE).tasks["calls_directly"].delay().get(timeout=30) == 0


@pytest.mark.parametrize("settings", [{"task_protocol": 1}, {"broker_url": "filesystem"}], ids=str)
def test_a_checkpoint_that_cannot_be_saved_is_refused(site, settings):
    if "broker_url" in settings:
        folders = dict.fromkeys(
            ["data_folder_in", "data_folder_out", "control_folder"], str(site.folder / "queue")
        )
        (site.folder / "queue").mkdir()
        settings = {"broker_url": "filesystem://", "broker_transport_options": folders}
    site.settings.update(settings)
    site.worker(contract_tasks.MODULE, "--pool=solo")
    with pytest.raises(
        ConfigurationError, match=r"checkpoint.* needs (task_protocol = 2|the workhorse:// broker)"
    ):
        site.app(contract_tasks.MODULE).tasks["pages"].delay("key").get(timeout=30)
