import pytest

from celery_workhorse.db import settings
from tests.support import wait_until


@pytest.mark.parametrize(("given", "days"), [({}, 14), (None, None), (0, None), (0.5, 0.5)])
def test_dead_letters_are_kept_for_the_days_that_are_set(site, given, days):
    app = site.app() if given == {} else site.app(workhorse_dead_letter_days=given)
    assert settings.dead_letter_days(app.conf) == days


@pytest.mark.parametrize("bad", [{"workhorse_defer_seconds": "3600"}, {"workhorse_dead_letter_days": -1}])
def test_a_bad_setting_stops_the_worker_at_its_start(site, bad):
    worker = site.worker(None, "--pool=solo", wait=False, **bad)
    wait_until(lambda: not worker.alive, 60)
    assert f"The setting {next(iter(bad))} must be a number" in worker.log
