import pytest

from celery_workhorse.beat import Scheduler
from tests.system.beat import tasks
from tests.system.beat.clock import Clock, sent


@pytest.fixture
def clock(site):
    return Clock(site)


@pytest.fixture
def start(site, clock):
    """Starts a scheduler in this process. An entry that is only a schedule sends ``note`` with its name."""

    def start(entries=(), module=tasks.MODULE, **settings):
        app = site.app(module, beat_schedule=tasks.schedule_of(dict(entries)), **settings)
        scheduler = Scheduler(app)
        run(scheduler)
        return scheduler

    return start


def run(scheduler):
    """As beat's loop does, until it would sleep."""
    assert any(scheduler.tick() > 0 for _ in range(5))


@pytest.fixture
def step(site, clock):
    """Moves the clock on, runs the schedulers, and returns the arguments of what they sent."""

    def step(*schedulers, **amount):
        before = len(sent(site))
        clock.advance(**amount)
        for scheduler in schedulers:
            run(scheduler)
        return [headers["argsrepr"].strip("[(',)]") for headers in sent(site)[before:]]

    return step
