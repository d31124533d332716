"""Tasks that note each run in a file, so that eager runs and a worker's can be compared."""

import datetime
from pathlib import Path

from pydantic import BaseModel, Field, create_model

from celery_workhorse import Contract, ContractTask, Version, unchanged

MODULE = __name__


class Item(BaseModel):
    size: int = Field(alias="pageSize")
    internal: str = Field("", exclude=True)


RESULTS = {
    "item": Item(pageSize=50),
    "lossy item": Item(pageSize=50, internal="x"),
    "colliding keys": {1: "a", "1": "b"},
    "date": datetime.date(2024, 1, 2),
    "large": "x" * 3000,
}


def register(app):
    def note(name):
        with Path(app.conf.test_folder, "runs").open("a") as file:
            print(name, file=file)

    def task(name, *versions, current=None, **options):
        contract = Contract(*versions, current=current)
        return app.task(name=name, base=ContractTask, contract=contract, max_retries=0, **options)

    def taking(name):
        def take(value=None, extra=None):
            note(name)

        return take

    def giving(name):
        def give(key):
            note(name)
            return RESULTS[key]

        return give

    task("any", Version(1))(taking("any"))
    task("number", Version(1, payload={"additionalProperties": {"type": "integer"}}))(taking("number"))
    older = Version(1, payload={"properties": {"value": True}}), Version(2, migrate=unchanged)
    task("older", *older, current=1)(taking("older"))
    task("give", Version(1))(giving("give"))
    task("give typed", Version(1, result=Item))(giving("give typed"))
    app.task(name="plain")(taking("plain"))
    app.task(name="give plain", max_retries=0)(giving("give plain"))

    @task("typed", Version(1, payload=create_model("Payload", value=(Item, ...))), pydantic=True)
    def typed(value: Item):
        note(f"typed {value.size}")
