"""The broker's test tasks, on a worker that reads ahead however slow the machine is."""

from celery import signals
from celery.worker import state

from celery_workhorse import Concurrency, ContractTask, Rate
from celery_workhorse.broker import read_ahead, slots, starts, throughput
from tests.system.broker import tasks as broker_tasks

MODULE = __name__


def register(app):
    broker_tasks.register(app)

    @app.task(name="gated_with_limit", base=ContractTask, limits=[Concurrency(1000)])
    def gated_with_limit(name):
        return app.tasks["gated"].run(name)

    @app.task(name="gated_with_rate", base=ContractTask, limits=[Rate(1000, per=3600)])
    def gated_with_rate(name):
        return app.tasks["gated"].run(name)

    @app.task(name="throttled", rate_limit="1/h")
    def throttled():
        pass

    def note_reserved(**_):
        app.tasks["note"].run("reserved", len(state.reserved_requests))

    @signals.worker_init.connect(weak=False)
    def set_up(sender, **_):
        if sender.app is app:
            throughput._WINDOW_SECONDS = starts._SHORT_SECONDS = 3600
            read_ahead._HAND_BACK_SECONDS = app.conf.get("test_hand_back_seconds", 1)
            slots._AHEAD_SECONDS = max(slots._AHEAD_SECONDS, app.conf.get("test_hand_back_seconds", 0))
            signals.task_received.connect(note_reserved, weak=False)
