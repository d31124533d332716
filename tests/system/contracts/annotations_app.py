"""A task with ``pydantic=True`` for each kind of annotation. Each returns the repr of what it got."""

import dataclasses
import datetime
import enum
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, SecretStr, create_model
from typing_extensions import TypeAliasType, TypedDict

from celery_workhorse import Contract, ContractTask, Version

MODULE = __name__


class Item(BaseModel):
    size: int = Field(10, alias="pageSize")
    day: datetime.date = datetime.date(2031, 1, 6)


class Other(BaseModel):
    name: str


class Namesake(BaseModel):
    name: str


@dataclasses.dataclass
class Point:
    x: int


class Box(TypedDict):
    item: Item


class Pair(NamedTuple):
    item: Item
    number: int


class Colour(str, enum.Enum):
    RED = "red"


ITEM = Item(pageSize=3)

CASES = {
    "list": (list[Item], [ITEM, Item()]),
    "empty list": (list[Item], []),
    "sequence": (Sequence[Item], [ITEM]),
    "tuple": (tuple[Item, int], (ITEM, 1)),
    "tuple of numbers": (tuple[int, ...], (1, 2)),
    "named tuple": (Pair, Pair(ITEM, 1)),
    "dict": (dict[str, Item], {"a": ITEM}),
    "number keys": (Mapping[int, list[Item]], {1: [ITEM]}),
    "optional": (list[Item] | None, [ITEM]),
    "none": (list[Item] | None, None),
    "union": (Item | Other, Other(name="a")),
    "annotated": (Annotated[list[Item], Field(max_length=3)], [ITEM]),
    "alias": (TypeAliasType("Items", list[Item]), [ITEM]),
    "dataclass": (Point, Point(1)),
    "dataclasses": (list[Point], [Point(1)]),
    "typed dict": (Box, {"item": ITEM}),
    "secret": (SecretStr, SecretStr("hunter2")),
    "enum": (list[Colour], [Colour.RED]),
    "plain": (dict[str, int], {"a": 1}),
}


def register(app):
    def define(name, function, **version):
        contract = Contract(Version(1, **version))
        app.task(name=name, base=ContractTask, contract=contract, pydantic=True)(function)

    def taking(annotation):
        def take(value):
            return repr(value)

        take.__annotations__["value"] = annotation
        return take

    for name, (annotation, _) in CASES.items():
        payload = create_model("Payload", value=(annotation, ...))
        define(f"typed {name}", taking(annotation), payload=payload)
        define(f"untyped {name}", taking(annotation), sensitive_payload_keys=["value"] * (name == "secret"))

    def variadic(*items: Item, **others: Other):
        return repr((items, others))

    define("variadic", variadic)
    define("ambiguous", taking(list[Other | Namesake]))
    app.task(name="no contract", pydantic=True)(taking(list[Item]))
