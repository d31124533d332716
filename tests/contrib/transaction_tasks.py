"""The tasks of the transaction tests."""

import contextlib

import psycopg

from celery_workhorse import Contract, ContractTask, Version, publish_on, unchanged
from tests.support import libpq_url

MODULE = __name__


def register(app):
    @app.task(name="echo")
    def echo(value=None):
        return value

    @app.task(name="add")
    def add(a, b):
        return a + b

    @app.task(name="total")
    def total(values):
        return sum(values)

    order = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
    contract = Contract(Version(1, payload=order), Version(2, payload=order, migrate=unchanged))

    @app.task(name="ship", base=ContractTask, contract=contract)
    def ship(number):
        return number

    @app.task(name="rolls_back", bind=True)
    def rolls_back(self, how):
        if self.request.retries:
            return "again"
        connection = psycopg.connect(libpq_url(app.conf.broker_url))
        with contextlib.closing(connection), publish_on(connection):
            if how == "retry":
                raise self.retry(countdown=0)
            if how == "replace":
                raise self.replace(echo.s("replaced"))
            self.add_to_chord(echo.s("never sent"))
        return 0
