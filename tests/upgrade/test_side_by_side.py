"""Producers and workers of the last release and of this code, together on the new schema."""

import contextlib

import pytest

from celery_workhorse.db import schema
from tests.support import wait_until
from tests.upgrade import workload
from tests.upgrade.deployment import SHORT_LEASE, Releases, assert_untroubled
from tests.upgrade.tasks import TOKEN

pytestmark = pytest.mark.upgrade

OTHER = {"old": "new", "new": "old"}


@pytest.fixture(scope="module")
def pair(release, shared_site):
    """One worker of each release. Each takes the queue of its own name, and both take ``celery``."""
    with contextlib.closing(Releases(release, shared_site.url, shared_site.folder)) as both:
        # The new one first, so that the old one starts on the new schema.
        workers = [both[name].start_worker(name, "celery") for name in ("new", "old")]
        assert both.schema_version() == schema.latest_version()
        yield both
        assert [worker.alive for worker in workers] == [True, True]


@pytest.mark.parametrize("first", ["old", "new"])
@pytest.mark.parametrize("producer", [pytest.param("old", marks=pytest.mark.quick), "new"])
def test_work_passes_between_the_releases_and_runs_once(pair, producer, first):
    name = f"{producer} to {first}"
    sent = pair[producer].call(workload.send_every_kind, name, first, OTHER[first])

    assert pair[producer].call(workload.outcomes, list(sent["results"])) == sent["results"]
    pair.wait_for_runs(sent["runs"])
    pair.wait_for_tasks(0)
    assert pair.runs(name) == {key: [queue] for key, queue in sent["runs"].items()}


def test_workers_of_both_releases_share_a_queue(pair):
    rounds = [
        pair[producer].call(workload.send_rounds, f"shared/{producer}", 5) for producer in ("old", "new")
    ]
    results, runs = (
        {key: value for sent in rounds for key, value in sent[part].items()} for part in rounds[0]
    )

    for reader in (pair.old, pair.new):
        assert reader.call(workload.outcomes, list(results)) == results
    pair.wait_for_runs(runs)
    pair.wait_for_tasks(0)
    ran = pair.runs("shared/")
    assert {key: len(releases) for key, releases in ran.items()} == dict.fromkeys(runs, 1)
    assert {releases[0] for releases in ran.values()} == {"old", "new"}


@pytest.mark.parametrize("last", ["old", "new"])
def test_either_release_ends_a_chord_that_the_other_began(pair, last):
    body_id = pair[OTHER[last]].call(workload.send_gated_chord, f"ends {last}", OTHER[last], last)
    member, gated, body = (f"ends {last} {word}" for word in ("member", "gated", "body"))
    pair.wait_for_runs([member, gated])
    pair.wait_for_tasks(1)
    pair.open_gate(gated)

    assert pair[last].call(workload.outcomes, [body_id]) == {body_id: [[member, gated], body]}
    pair.wait_for_tasks(0)
    assert pair.runs(f"ends {last}") == {member: [OTHER[last]], gated: [last], body: [OTHER[last]]}


@pytest.mark.parametrize("failing", ["old", "new"])
def test_either_release_reads_and_redrives_the_others_failure(pair, failing):
    key, mended, other = f"{failing} fragile", pair.folder / "mended", pair[OTHER[failing]]
    mended.unlink(missing_ok=True)
    (task_id,) = other.call(workload.send, ["mail", [key, "de", TOKEN], {"queue": failing}])
    error = other.call(workload.outcomes, [task_id])[task_id]
    assert error.startswith("celery_workhorse.contracts.errors.RedactedTaskError: ValueError was raised")

    wait_until(lambda: pair.count("dead_letters_view WHERE task_id = %s", task_id), what="a dead letter")
    mended.touch()
    printed = other.call(workload.commands, f"dead show {task_id}", f"dead redrive {task_id}")

    assert (key in str(printed), TOKEN in str(printed)) == (True, False)
    assert other.call(workload.outcomes, [task_id]) == {task_id: {"sent": f"{key} de True"}}
    assert pair.runs(key) == {key: [failing, failing]}


@pytest.mark.parametrize("killed", ["old", "new"])
def test_a_killed_workers_claims_are_taken_by_the_other_release(both, killed):
    victim, successor = both[killed], both[OTHER[killed]]
    both.new.call(workload.commands, "migrate")
    worker = victim.start_worker(**SHORT_LEASE)
    victim.call(workload.send, ["gated_early", ["acked"], {}])
    both.wait_for_runs(["acked"])
    ids = victim.call(
        workload.send,
        ["gated_late", ["running"], {}],
        ["early", ["prefetched early"], {}],
        ["mail", ["prefetched late", TOKEN], {"contract_version": 1}],
    )
    both.wait_for_runs(["running"])
    wait_until(lambda: both.count("tasks_view WHERE state = 'claimed' AND task_id = ANY (%s)", ids) == 3)

    worker.kill()
    both.open_gate("acked", "running")
    worker = successor.start_worker()

    outcomes = successor.call(workload.outcomes, ids)
    assert list(outcomes.values()) == ["running", "prefetched early", {"sent": "prefetched late en True"}]
    wait_until(lambda: not both.count("tasks_view WHERE state <> 'blocked'"))
    assert_untroubled(worker)
    # The last release deletes such a task as it starts. It takes this one's claim back, but cannot end it.
    assert both.query("SELECT blocked_on FROM workhorse.tasks_view") == [("worker_lost",)] * (killed == "new")
    if killed == "new":
        victim.start_worker()
        wait_until(lambda: both.count("dead_letters_view WHERE reason = 'worker_lost'"))
    assert both.runs() == {
        # An early ack means that a task which has started is not run again.
        "acked": [killed],
        "running": [killed, successor.name],
        "prefetched early": [successor.name],
        "prefetched late": [successor.name],
    }


def test_the_last_release_never_runs_a_task_again_whose_finish_on_has_committed(both):
    worker = both.new.start_worker(**SHORT_LEASE)
    (task_id,) = both.old.call(workload.send, ["finished", ["committed"], {}])
    wait_until(lambda: both.count("finish_record"))
    worker.kill()
    both.old.start_worker()
    wait_until(lambda: both.count("tasks_view WHERE blocked_on = 'finish_on'"))

    both.new.start_worker()
    assert both.old.call(workload.outcomes, [task_id]) == {task_id: "committed"}
    assert both.runs() == {"committed": ["new"]}
