"""A database that the last release filled opens whole in this code, and drains."""

import contextlib
import shutil
import uuid
from types import SimpleNamespace

import pytest

from celery_workhorse.db import schema
from celery_workhorse.db.database import Database
from tests.support import wait_until
from tests.upgrade import workload
from tests.upgrade.deployment import SHORT_LEASE, Releases
from tests.upgrade.tasks import TOKEN

pytestmark = pytest.mark.upgrade

# They change with the clock alone.
CLOCK_FIELDS = {"wait_seconds"}


def fill(both):
    """Only the last release acts here. Returns what it stored, and what it said of that."""
    old, stored = both.old, SimpleNamespace()
    worker = old.start_worker(**SHORT_LEASE)
    stored.finished = old.call(workload.send_every_kind, "finished")
    stored.unfinished = old.call(workload.send_unfinished, "unfinished")
    stored.group = old.call(workload.save_group, "group/1", "group/2")
    stored.dead = old.call(
        workload.send,
        ["fragile", ["dead/plain"], {}],
        ["mail", ["dead/fragile", TOKEN], {"contract_version": 1}],
    )
    wait_until(lambda: both.count("dead_letters_view") == 2, what="dead letters")
    both.wait_for_runs(stored.finished["runs"])
    # The chord's member and the chain's step that wait on the queue `held`.
    both.wait_for_tasks(2)

    # Two run, and the third is prefetched.
    stored.claimed = old.call(
        workload.send,
        ["gated_late", ["running1"], {}],
        ["gated_late", ["running2"], {}],
        ["early", ["prefetched"], {}],
    )
    both.wait_for_runs(["running1", "running2"])
    wait_until(lambda: both.count("tasks_view WHERE state = 'claimed'") == 3, what="three claims")
    worker.kill()

    stored.ready = old.call(workload.send_every_kind, "ready")
    old.call(workload.commands, "contracts pin pinned_mail 1", "queues pause held")
    stored.tomorrow, stored.pinned, stored.cancelled = old.call(
        workload.send,
        ["mail", ["tomorrow", "de", TOKEN], {"countdown": 86400}],
        ["pinned_mail", ["pinned", "de", TOKEN], {}],
        ["late", ["cancelled"], {}],
    )
    wait_until(lambda: not both.count("workers_view"), what="the killed worker's lease to end")
    ids = both.query(
        "SELECT task_id FROM workhorse.tasks_view UNION SELECT task_id FROM workhorse.results_view"
    )
    reads = [
        *("status", "queues list", "tasks list", "dead list", "contracts list"),
        *(f"tasks list --state {state}" for state in ("succeeded", "failed", "scheduled", "claimed")),
        *(f"tasks show {task_id}" for (task_id,) in ids),
        *(f"dead show {task_id}" for task_id in stored.dead),
    ]
    stored.reads = [f"{line} --json" for line in reads]
    stored.printed = old.call(workload.commands, f"tasks cancel {stored.cancelled}", *stored.reads)
    stored.errors = old.call(workload.outcomes, stored.dead)
    stored.runs = both.runs()
    return stored


@pytest.fixture(scope="module")
def filled(release, postgres, tmp_path_factory):
    url = postgres.create_database("filled_by_the_last_release")
    with contextlib.closing(Releases(release, url, tmp_path_factory.mktemp("filled"))) as both:
        stored = fill(both)
        assert both.schema_version() == len(release.schema_migrations)
    stored.folder = both.folder
    return stored


@pytest.fixture
def both(filled, release, postgres, site, tmp_path):
    """A copy of the filled database for each test."""
    name = f"copy_{uuid.uuid4().hex}"
    site.query(f"CREATE DATABASE {name} TEMPLATE filled_by_the_last_release")
    shutil.copy(filled.folder / "runs", tmp_path)
    with contextlib.closing(Releases(release, postgres.url(name), tmp_path)) as both:
        yield both
    Database.close_all()
    postgres.drop_database(name)


def only_fields_of(old, new):
    """``new`` without the fields that this code has added, and those of the clock."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {
            key: old[key] if key in CLOCK_FIELDS else only_fields_of(old[key], value)
            for key, value in new.items()
            if key in old
        }
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(only_fields_of, old, new))
    return new


@pytest.mark.quick
def test_the_commands_show_all_that_the_last_release_showed(filled, both):
    printed = both.new.call(workload.commands, "migrate", *filled.reads, "contracts check")

    assert both.schema_version() == schema.latest_version()
    states = {task["state"] for task in printed["tasks list --json"]["tasks"]}
    assert states >= {"ready", "scheduled", "claimed"}
    for line in filled.reads:
        assert only_fields_of(filled.printed[line], printed[line]) == filled.printed[line], line
    assert printed[f"dead show {filled.dead[1]} --json"]["call"]["payload"] == {"key": "dead/fragile"}
    assert TOKEN not in str(printed)


@pytest.mark.quick
def test_it_drains_with_nothing_lost_or_doubled(filled, both):
    both.open_gate("running1", "running2")
    both.new.start_worker("celery", "held")
    both.wait_for_runs(filled.ready["runs"])
    assert "unfinished/held_member" not in both.runs(), "The queue should still be paused."
    both.new.call(workload.commands, "queues resume held")

    expected = {
        **filled.ready["results"],
        **filled.unfinished["results"],
        **dict(zip(filled.claimed, ["running1", "running2", "prefetched"], strict=True)),
        # The downgraded call carries its original, which this worker has the version for.
        filled.pinned: {"sent": "pinned de True"},
        filled.cancelled: "celery.exceptions.TaskRevokedError: revoked",
    }
    assert both.new.call(workload.outcomes, list(expected)) == expected
    both.wait_for_tasks(1)
    assert both.query("SELECT task_id, state FROM workhorse.tasks_view") == [(filled.tomorrow, "scheduled")]

    waited = {*filled.ready["runs"], *filled.unfinished["runs"], "prefetched", "pinned"} - filled.runs.keys()
    assert filled.runs.keys() >= {"unfinished/member", "unfinished/step"}
    assert both.runs() == {
        **{key: ["old"] for key in filled.runs},
        **{key: ["new"] for key in waited},
        "running1": ["old", "new"],
        "running2": ["old", "new"],
    }
    assert {row[0] for row in both.query("SELECT task_id FROM workhorse.dead_letters_view")} == {*filled.dead}


def test_results_errors_and_saved_groups_read_back(filled, both):
    expected = filled.finished["results"] | filled.errors

    assert both.new.call(workload.outcomes, list(expected)) == expected
    assert [filled.errors[task_id].partition(":")[0] for task_id in filled.dead] == [
        "builtins.OSError",
        "celery_workhorse.contracts.errors.RedactedTaskError",
    ]
    assert both.new.call(workload.restore_group, filled.group) == ["group/1", "group/2"]


def test_dead_letters_are_redriven_and_finish(filled, both):
    (both.folder / "mended").touch()
    both.open_gate("running1", "running2")
    both.new.call(workload.commands, "migrate", "dead redrive --all")
    both.new.start_worker()

    outcomes = both.new.call(workload.outcomes, filled.dead)
    assert list(outcomes.values()) == ["dead/plain", {"sent": "dead/fragile en True"}]
    assert both.runs("dead/") == {"dead/plain": ["old", "new"], "dead/fragile": ["old", "new"]}
    assert both.count("dead_letters_view") == 0


def test_a_sync_changes_no_stored_contract_and_the_pin_holds(both):
    contracts = (
        "SELECT task, version, selected, pinned, document::text FROM workhorse.contracts_view ORDER BY 1, 2"
    )
    before = both.query(contracts)
    both.new.call(workload.commands, "contracts sync")
    ids = both.new.call(
        workload.send, *([task, ["key", "de", TOKEN], {}] for task in ("pinned_mail", "mail"))
    )

    assert (len(before), both.query(contracts)) == (7, before)
    versions = dict(both.query("SELECT task_id, contract_version FROM workhorse.tasks_view"))
    assert [versions[task_id] for task_id in ids] == ["1", "2"]
