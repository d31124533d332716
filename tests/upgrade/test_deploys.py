"""Blocked messages, the gate and rollbacks, while the last release is still running."""

import pytest

from tests.support import wait_until
from tests.support.operating import Console
from tests.system.operators import releases
from tests.upgrade import workload
from tests.upgrade.deployment import assert_untroubled
from tests.upgrade.tasks import MODULE, TOKEN

pytestmark = pytest.mark.upgrade


def test_an_old_worker_runs_what_a_new_one_has_blocked(both):
    # It serves another app, and so lacks every task of this one.
    both.new.worker(releases.MODULE, "--pool=solo")
    both.new.call(workload.send, ["early", ["plain"], {}], ["mail", ["versioned", "de", TOKEN], {}])
    wait_until(lambda: both.count("tasks_view WHERE state = 'blocked'") == 2)

    worker = both.old.start_worker()
    both.wait_for_runs(["plain", "versioned"])
    both.wait_for_tasks(0)
    assert both.runs() == {"plain": ["old"], "versioned": ["old"]}
    assert_untroubled(worker)


def test_what_the_last_release_stored_is_tried_and_rolled_back_and_then_runs_on_it(both):
    both.old.call(workload.send_every_kind, "queued")
    (task_id,) = both.old.call(workload.send, ["mail", ["rolled back", "de", TOKEN], {}])
    console = Console(both.new.app(MODULE))
    console("migrate")
    verdict = console.json("contracts", "check")
    assert (verdict["problems"], verdict["tried"] > both.count("tasks_view")) == ([], True)

    assert console.json("contracts", "rollback", "mail", "--to", 1)["downgraded"]
    assert both.count("tasks_view WHERE task = 'mail' AND contract_version <> '1'") == 0
    both.old.start_worker()
    assert both.old.call(workload.outcomes, [task_id]) == {task_id: {"sent": "rolled back de True"}}


def test_the_last_release_reads_a_lock_file_that_has_signatures(both):
    check = f"contracts check --lock '{both.folder / 'contracts.lock'}' --json"
    both.new.call(workload.commands, f"{check} --update")
    assert '"early": "(key)"' in (both.folder / "contracts.lock").read_text()
    assert both.old.call(workload.commands, check)[check]["problems"] == []
