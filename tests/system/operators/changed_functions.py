"""Tasks without a contract in three releases. The setting ``release`` is 1, 2 or 3."""

from typing import Literal

from celery import Task
from pydantic import BaseModel

from celery_workhorse import Contract, Version, contract_task

MODULE = __name__


class WithTenant(Task):
    typing = False

    def __call__(self, *args, **kwargs):
        kwargs.pop("tenant", None)
        return super().__call__(*args, **kwargs)


def echo(value=None):
    return value


def _first(app):
    class Letter(BaseModel):
        format: Literal["text"]

    @app.task(name="mail")
    def mail(to):
        return ["old", to]

    @app.task(name="transfer")
    def transfer(source, target):
        return f"{source} to {target}"

    @app.task(name="charge")
    def charge(amount):
        return f"{amount} euros"

    @app.task(name="print", pydantic=True)
    def print_letter(letter: Letter):
        return letter.format

    @app.task(name="export", base=WithTenant)
    def export(table):
        return table


def _later(app):
    class Letter(BaseModel):
        format: Literal["text", "html"]

    def mail(to, cc=None):
        return ["new", to, cc]

    def mail_with_more(to, cc=None, bcc=None):
        return ["newest", to, cc]

    app.task(name="mail")(mail if app.conf.release == 2 else mail_with_more)

    def transfer(target, source):
        return f"{source} to {target}"

    def export(table, layout):
        return [table, layout]

    if app.conf.release == 2:
        app.task(name="transfer")(transfer)
        app.task(name="export", base=WithTenant)(export)
    else:
        # The contracts that release 2 should have had.
        versions = Version(1, parameters=["source", "target"]), Version(2, migrate=dict)
        contract_task(app, name="transfer", contract=Contract(*versions))(transfer)

    in_cents = Version(2, migrate=lambda payload: {"amount": payload["amount"] * 100})

    @contract_task(app, name="charge", contract=Contract(Version(1, parameters=["amount"]), in_cents))
    def charge(amount):
        return f"{amount} cents"

    @app.task(name="print", pydantic=True)
    def print_letter(letter: Letter):
        return letter.format


def register(app):
    app.task(name="echo")(echo)
    (_first if app.conf.release == 1 else _later)(app)
