"""Tasks of a shop. Each result, error and report of progress repeats the call's ``note``."""

import time
from pathlib import Path

from celery import group

from celery_workhorse import Concurrency, Contract, Debounce, Ordered, Rate, Unique, Version, contract_task

MODULE = __name__

ANY = {"type": "object"}


def rename_client(payload):
    return {"customer": payload["client"], "note": payload["note"]}


def register(app):
    def wait_at(gate):
        while not (Path(app.conf.test_folder) / gate).exists():
            time.sleep(0.02)

    def task(**options):
        return lambda function: app.task(name=function.__name__, **options)(function)

    def contracted(**options):
        return lambda function: contract_task(app, name=function.__name__, **options)(function)

    @task(tags=["customer", "order_id"])
    def charge(customer, note="", order_id=None, password=None):
        return f"charged {note}"

    @task(tags=["customer"])
    def fail(customer, note=""):
        raise ValueError(f"no {note}")

    @task()
    def step(*given, **_):
        return f"after {given}"

    @task()
    def alert(task_id):
        return task_id

    @task(tags=["customer"])
    def hand_over(previous, customer):
        return previous

    @task(bind=True, tags=["customer"])
    def flaky(self, customer, note="", countdown=0, then=None):
        if not self.request.retries:
            kwargs = None if then is None else {"customer": then}
            raise self.retry(then and (), kwargs, exc=ValueError(note), countdown=countdown, headers={})
        return note

    @task(bind=True, tags=["customer"])
    def replaced(self, customer, note=""):
        return self.replace(group(step.s(note), step.s(note)))

    @task(tags=["customer"])
    def spawn(customer):
        return step.delay().id

    @task(bind=True, tags=["customer"])
    def slow(self, customer, note, gate, then="return", done=0):
        self.update_state(state="PROGRESS", meta={"note": note})
        wait_at(gate)
        if then == "checkpoint":
            self.checkpoint(done=1)
        elif then == "retry":
            raise self.retry(exc=ValueError(note), countdown=3600)
        elif then == "raise":
            raise ValueError(note)
        return note

    @contracted(
        contract=Contract(
            Version(1, payload=ANY, parameters=["client", "note"]),
            Version(2, payload=ANY, migrate=rename_client, sensitive_payload_keys=["note"]),
        ),
        tags=["customer"],
    )
    def mail(customer, note):
        return "sent"

    @contracted(contract=Contract(Version(1, payload=ANY)), tags=["customer"])
    def ship(customer, note):
        return note

    @contracted(unique=Unique(["customer"], seconds=3600), tags=["customer"])
    def once(customer, note):
        return note

    @contracted(limits=[Ordered(["customer"])], tags=["customer"])
    def ordered(customer, note):
        raise ValueError(note)

    @contracted(unique=Debounce(3600, by=["customer"]), tags=["customer", "note"])
    def debounced(customer, note):
        return note

    @contracted(
        limits=[Rate(1, per=3600, by=["customer"]), Concurrency(1, by=["customer"])], tags=["customer"]
    )
    def limited(customer, note):
        return note
