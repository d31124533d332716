"""The last release knows nothing of limits and unique keys."""

import psycopg
import pytest

from celery_workhorse import Concurrency, ContractTask
from tests.support import libpq_url, wait_until
from tests.support.operating import new_role
from tests.system.flow.tasks import held_keys
from tests.upgrade import workload

pytestmark = pytest.mark.upgrade


def test_an_old_worker_runs_no_task_with_limits_and_frees_unique_keys(both):
    both.old.start_worker()
    app = both.new.app()

    @app.task(name="gated_early", base=ContractTask, limits=[Concurrency(1)])
    def limited(key): ...

    both.open_gate("now", "later", "unique")
    limited.delay("now")
    limited.apply_async(["later"], countdown=0.2)
    # It is the old worker's poll that finds the second one due.
    wait_until(lambda: both.count("tasks_view WHERE blocked_on = 'limit'") == 2)
    both.new.app().send_task("gated_early", ["unique"], unique_key="key")
    both.wait_for_runs(["unique"])
    both.wait_for_tasks(2)
    assert (both.runs(), held_keys(both), both.count("unique_key")) == ({"unique": ["old"]}, 0, 0)

    both.new.start_worker()
    both.wait_for_runs(["now", "later"])
    assert both.runs() == {"unique": ["old"], "now": ["new"], "later": ["new"]}


def test_a_role_that_could_enqueue_by_sql_still_can_also_through_its_own_function(both):
    both.old.call(workload.commands, "migrate")
    role = new_role(both.new, "EXECUTE ON FUNCTION workhorse.enqueue")
    both.query("CREATE FUNCTION public.remind() RETURNS text RETURN workhorse.enqueue('remind', '{}')")
    both.new.call(workload.commands, "migrate")
    with psycopg.connect(libpq_url(role), autocommit=True) as connection:
        connection.execute("SELECT remind(), workhorse.enqueue('remind', '{}', unique_key => 'key')")
    assert both.count("tasks_view WHERE task = 'remind'") == 2
