"""The broker's tasks, and two more for the tests of damaged messages."""

from celery_workhorse import Concurrency, Contract, Version, contract_task
from tests.system.broker import tasks

MODULE = __name__

PAYLOAD = {"type": "object", "properties": {"number": {"type": "integer"}, "pin": {"type": "string"}}}


def break_the_loop(task, app, consumer, **_):
    return lambda *_: consumer.hub.call_soon(lambda: 1 / 0)


def register(app):
    tasks.register(app)

    @contract_task(
        app,
        name="guarded",
        contract=Contract(Version(1, payload=PAYLOAD, sensitive_payload_keys=["pin"])),
        limits=[Concurrency(5)],
    )
    def guarded(number, pin):
        return number

    @app.task(name="breaks_the_loop", Strategy=f"{MODULE}:break_the_loop")
    def breaks_the_loop():
        pass
