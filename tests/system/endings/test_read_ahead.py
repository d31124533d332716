"""A worker that gets through short late-ack tasks claims more than its prefetch, and gives that back."""

import pytest
from celery import group

from celery_workhorse.broker.throughput import Throughput
from tests.support import wait_until
from tests.system.broker.tasks import open_gate, runs
from tests.system.endings.read_ahead_tasks import MODULE

_SHORT, _BEHIND, _PREFETCH = 200, 150, 4
_CLAIMED = "message WHERE task IS NOT NULL AND consumer IS NOT NULL"


def send_a_long_task_among_short_ones(site, name="gated"):
    open_gate(site, "short")
    open_gate(site, "behind")
    task = site.app(MODULE).tasks[name]
    names = ["short"] * _SHORT + ["long"] + ["behind"] * _BEHIND
    return names, group(task.s(name) for name in names).delay()


def start_worker(site, *arguments, **settings):
    worker = site.worker(
        MODULE, "--concurrency=1", "--loglevel=WARNING", *arguments, **{"task_acks_late": True, **settings}
    )
    wait_until(lambda: runs(site, "long"))
    return worker


def test_it_may_hold_as_many_as_it_has_just_ended_once_it_has_ended_enough_in_a_row():
    throughput, channel = Throughput(), object()

    def held_after(tasks, each_seconds):
        throughput.reset()
        for number in range(tasks):
            throughput.note_end(channel, number * each_seconds)
        return throughput.count_recent(channel, (tasks - 0.5) * each_seconds)

    assert [held_after(200, 0.001), held_after(200, 0.01), held_after(200, 1)] == [30, 3, 0]
    assert [held_after(49, 0.001), held_after(1000, 0.00001)] == [0, 128]
    assert throughput.count_recent(object(), 0.01) == 0


def test_what_waits_behind_a_long_task_goes_to_another_worker_and_runs_once(site):
    names, results = send_a_long_task_among_short_ones(site)
    start_worker(site)
    wait_until(lambda: site.count("message WHERE redelivered") and site.count(_CLAIMED) == _PREFETCH)
    assert site.count("message WHERE losses > 0") == 0

    start_worker(site)
    wait_until(lambda: len(runs(site, "behind")) == _BEHIND - _PREFETCH + 1)
    open_gate(site, "long")
    assert results.get(timeout=30) == names
    assert [len(runs(site, name)) for name in ("short", "long", "behind")] == [_SHORT, 1, _BEHIND]
    # Celery never had more than its prefetch.
    assert max(map(int, runs(site, "reserved"))) <= _PREFETCH


def test_it_gives_back_the_slots_of_their_limits(site):
    names, results = send_a_long_task_among_short_ones(site, "gated_with_limit")
    start_worker(site)
    wait_until(lambda: site.count("message WHERE redelivered") > _PREFETCH)
    wait_until(lambda: site.count("limit_slot") == site.count(_CLAIMED) == 1)
    open_gate(site, "long")
    assert results.get(timeout=30) == names


def test_what_it_has_not_begun_when_it_stops_does_not_count_against_a_rate(site):
    send_a_long_task_among_short_ones(site, "gated_with_rate")
    worker = start_worker(site, test_hand_back_seconds=3600)
    wait_until(lambda: site.count(_CLAIMED) > 10 * _PREFETCH)
    worker.popen.terminate()
    wait_until(lambda: site.count(_CLAIMED) == 1)
    open_gate(site, "long")
    assert worker.popen.wait(30) == 0
    assert site.count("limit_slot WHERE (free_at <= now()) IS NOT TRUE") == _SHORT + 1


def test_tasks_that_wait_for_their_rate_limit_in_most_of_its_prefetch_do_not_hold_up_the_others(site):
    open_gate(site, "short")
    tasks = site.app(MODULE).tasks
    short = [tasks["gated"].s("short") for _ in range(_SHORT + _BEHIND)]
    # The first of them runs at once.
    group(*short[:_SHORT], *(tasks["throttled"].s() for _ in range(_PREFETCH)), *short[_SHORT:]).delay()
    site.worker(MODULE, "--concurrency=1", task_acks_late=True, test_hand_back_seconds=3600)
    wait_until(lambda: len(runs(site, "short")) == _SHORT + _BEHIND)


def test_a_poison_message_is_failed_at_once_since_handing_it_back_would_clear_its_mark(site):
    _, results = send_a_long_task_among_short_ones(site)
    poison = results[_SHORT + 10]
    site.query("UPDATE workhorse.message SET losses = 5, isolated = true WHERE task_id = %s", poison.id)
    start_worker(site, test_hand_back_seconds=3600)
    wait_until(lambda: poison.state == "FAILURE")


@pytest.mark.parametrize(
    ("arguments", "settings", "held"),
    [(["--prefetch-multiplier=3"], {}, 3), ([], {"task_acks_late": False}, 5)],
    ids=["a small prefetch", "early ack"],
)
def test_otherwise_it_never_claims_more_than_its_prefetch(site, arguments, settings, held):
    send_a_long_task_among_short_ones(site)
    start_worker(site, *arguments, test_hand_back_seconds=3600, **settings)
    wait_until(lambda: site.count("message WHERE task IS NOT NULL") == _BEHIND + 1)
    assert site.count(_CLAIMED) <= held


@pytest.mark.parametrize("how", ["cancel_consumer", "shutdown", "kill"])
def test_nothing_that_it_has_read_ahead_is_lost_when_it_stops(site, how):
    site.settings["broker_transport_options"] = {"lease_seconds": 3}
    names, results = send_a_long_task_among_short_ones(site)
    first = start_worker(site, test_hand_back_seconds=3600)
    wait_until(lambda: site.count(_CLAIMED) > 10 * _PREFETCH)
    if how == "kill":
        first.kill()
    elif how == "shutdown":
        first.popen.terminate()
    else:
        assert site.app().control.cancel_consumer("celery", reply=True, limit=1, timeout=20)
    site.worker(MODULE, "--loglevel=WARNING", task_acks_late=True)

    wait_until(lambda: len(runs(site, "behind")) > _BEHIND - _PREFETCH)
    open_gate(site, "long")
    assert results.get(timeout=30) == names
    assert len(runs(site, "behind")) == _BEHIND


def test_it_holds_nothing_beside_a_suspect(site):
    names, results = send_a_long_task_among_short_ones(site)
    site.query("UPDATE workhorse.message SET losses = 4 WHERE task_id = %s", results[_SHORT].id)
    start_worker(site, test_hand_back_seconds=3600)
    wait_until(lambda: site.count(_CLAIMED) == 1)
    assert site.count("message WHERE redelivered") > _PREFETCH
    open_gate(site, "long")
    assert results.get(timeout=30) == names
