import pytest

from tests.support.operating import copy_messages
from tests.system.broker.tasks import MODULE


@pytest.mark.parametrize(("order", "usual", "urgent"), [("high_first", 0, 9), ("low_first", 9, 0)])
def test_an_urgent_task_among_many_overdue_ones_is_among_the_first(site, order, usual, urgent):
    site.settings["broker_transport_options"] = {"priority_order": order}
    echo = site.app(MODULE).tasks["echo"]
    echo.apply_async(priority=usual)
    copy_messages(site, 30_000)
    result = echo.apply_async(["urgent"], priority=urgent)
    site.query("UPDATE workhorse.message SET due_at = now() - interval '1 day' + id * interval '1 s'")
    site.worker(MODULE, "--pool=solo")
    assert result.get(timeout=30) == "urgent"
    ((place,),) = site.query("SELECT id FROM workhorse.attempt WHERE task_id = %s", result.id)
    assert place < 10
