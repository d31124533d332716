"""The tasks of the asyncio tests."""

import asyncio

from celery_workhorse import Contract, ContractTask, Debounce, Unique, Version, aio
from tests.contrib import transaction_tasks

MODULE = __name__

KEY = "b25seSBmb3IgdGhlIGFzeW5jaW8gdGVzdHMgMTIzNDU="


def register(app):
    transaction_tasks.register(app)

    @app.task(name="fail")
    def fail(*_):
        raise KeyError("on purpose")

    contract = Contract(Version(1, sensitive_payload_keys=["token"]))

    @app.task(name="measure", base=ContractTask, contract=contract)
    def measure(token):
        return len(token)

    @app.task(name="measure_once", base=ContractTask, contract=contract, unique=Unique(by=["token"]))
    def measure_once(token):
        return len(token)

    @app.task(name="once", base=ContractTask, unique=Unique(seconds=600))
    def once(key):
        return key

    @app.task(name="settle", base=ContractTask, unique=Debounce(600, by=["page"], max_wait=900.5))
    def settle(page, text):
        return text

    @app.task(name="lineage", bind=True)
    def lineage(self):
        return self.request.parent_id

    @app.task(name="enqueue_child")
    def enqueue_child():
        return asyncio.run(aio.enqueue(lineage.s())).id

    @app.task(name="await_child")
    def await_child():
        return asyncio.run(aio.get(app.AsyncResult("never")))
