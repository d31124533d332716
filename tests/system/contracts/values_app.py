"""Tasks that take and return more than plain JSON."""

import dataclasses

import pydantic
from kombu.utils.json import register_type

from celery_workhorse import Contract, ContractTask, Version
from tests.system.contracts.journal import note

MODULE = __name__

STRING = {"type": "string"}


class Order(pydantic.BaseModel):
    cents: int


@dataclasses.dataclass
class Sku:
    code: str


def register(app):
    register_type(Sku, "sku", lambda sku: sku.code, Sku)

    def task(name, *versions, **options):
        return app.task(name=name, base=ContractTask, contract=Contract(*versions), shared=False, **options)

    @task(
        "strings", Version(1, payload={"properties": {"values": {"items": STRING}}}, result={"items": STRING})
    )
    def strings(values):
        note(app, "strings", values)
        return values

    @app.task(name="plain", shared=False)
    def plain(values):
        note(app, "plain", values)
        return values

    order = {"type": "object", "required": ["cents"]}

    @task(
        "double",
        Version(1, payload={"properties": {"order": {"required": ["euros"]}}}),
        Version(
            2,
            payload={"properties": {"order": order}},
            result=order,
            migrate=lambda old: {"order": {"cents": old["order"]["euros"] * 100}},
        ),
        pydantic=True,
    )
    def double(order: Order) -> Order:
        return Order(cents=2 * order.cents)

    @task("second_try", Version(1, result=STRING), bind=True, default_retry_delay=0, max_retries=1)
    def second_try(self, results):
        return results[self.request.retries]

    @app.task(name="repeat", shared=False, default_retry_delay=0, max_retries=1)
    def repeat(count):
        note(app, "repeat", count)
        return "x" * count

    @task("hand_over", Version(1), bind=True)
    def hand_over(self, values):
        return self.replace(strings.s(values))
