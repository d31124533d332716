"""Tasks before and after they were renamed, as the setting ``test_release`` (1 or 2) says."""

from celery_workhorse import Contract, ContractTask, Version
from tests.system.contracts.journal import note

MODULE = __name__


def register(app):
    is_new = app.conf.test_release == 2

    def task(name, *versions, **options):
        options.update({"name": f"new.{name}", "previous_names": [f"old.{name}"]} if is_new else {})
        if versions:
            options.update(base=ContractTask, contract=Contract(*versions[: 1 + is_new]))
        return app.task(**{"name": f"old.{name}", **options})

    euros = Version(1, payload={"properties": {"amount": {"type": "integer"}}})
    cents = Version(2, migrate=lambda payload: {"amount": payload["amount"] * 100})

    @task("charge", euros, cents, bind=True)
    def charge(self, amount):
        if amount == 700 and not self.request.retries:
            raise self.retry(countdown=0)
        note(app, "charge", amount)
        return amount

    # It has a contract only in the second release.
    @task("refund", *([euros, cents] if is_new else []))
    def refund(amount):
        return amount

    @task("echo")
    def echo(value):
        return value

    @task("alarm")
    def alarm(request, error, traceback):
        note(app, "alarm", type(error).__name__)

    @app.task(name="fail")
    def fail():
        raise ValueError
