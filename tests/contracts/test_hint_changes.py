import dataclasses
import datetime
import decimal
import enum
import inspect
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Optional, TypedDict

import pydantic
import pytest
from typing_extensions import NotRequired

from celery_workhorse.contracts import hint_changes, hints
from celery_workhorse.contracts.hint_changes import Parameters


def parameters(function):
    return Parameters(inspect.signature(function), hints.of_parameters(function).schemas)


def taking(hint):
    def job(value: hint): ...

    return job


def changes(before, after):
    return dict(hint_changes.changes(parameters(before), parameters(after)))


def dataclass(required, optional):
    fields = [*required.items(), *((name, hint, None) for name, hint in optional.items())]
    return dataclasses.make_dataclass("Order", fields)


def typed_dict(required, optional):
    return TypedDict("Order", {**required, **{name: NotRequired[hint] for name, hint in optional.items()}})


def model(required, optional):
    fields = {name: (hint, ...) for name, hint in required.items()}
    return pydantic.create_model("Order", **fields, **{name: (hint, None) for name, hint in optional.items()})


@dataclasses.dataclass
class Tree:
    size: int
    children: "list[Tree]"


@dataclasses.dataclass
class WiderTree:
    size: float
    children: "list[WiderTree]"


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (int, float),
        (int, int | str),
        (str, Optional[str]),  # noqa: UP045
        (str, Any),
        (Literal["a"], Literal["a", "b"]),
        (Literal["a", "b"], str),
        (enum.Enum("Size", {"S": "s"}), enum.Enum("Size", {"S": "s", "M": "m"})),
        (list[int], Sequence[int | None]),
        (set[int], set),
        (tuple[int, int], tuple[int, ...]),
        (dict[str, list[int]], Mapping[str, list[float]]),
        (uuid.UUID, uuid.UUID | str),
        (str, str | datetime.datetime),
        (decimal.Decimal, decimal.Decimal | int),
        (Annotated[int, pydantic.Field(gt=0)], Annotated[int, "any"]),
        (Tree, WiderTree),
    ],
    ids=str,
)
def test_a_hint_may_widen_and_not_narrow(narrow, wide):
    assert changes(taking(narrow), taking(wide)) == {}
    assert "the type hint of 'value' no longer admits" in changes(taking(wide), taking(narrow))["value"]


@pytest.mark.parametrize("record", [dataclass, typed_dict, model])
@pytest.mark.parametrize("around", [lambda cls: cls, lambda cls: list[cls] | None], ids=["bare", "nested"])
def test_the_fields_of_a_class_count(record, around):
    def breaks(required, optional):
        before = taking(around(record({"id": int}, {"note": str})))
        found = changes(before, taking(around(record(required, optional))))
        assert None not in found.values()
        return bool(found)

    assert not breaks({"id": int}, {"note": str, "added": int})
    assert not breaks({}, {"id": int | str, "note": str})
    assert breaks({"id": int, "added": int}, {"note": str})
    assert breaks({"id": int, "note": str}, {})
    assert breaks({"id": str}, {"note": str})


@pytest.mark.parametrize("record", [dataclass, typed_dict])
def test_only_pydantics_own_classes_need_it(record, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert changes(taking(record({"id": int}, {})), taking(record({"id": str}, {})))["value"]


def test_the_message_has_an_example():
    assert changes(taking(Literal["a", "b"]), taking(Literal["a"]))["value"].endswith('admits "b"')
    assert changes(taking(uuid.UUID), taking(str))["value"].endswith("admits <uuid>")


def test_each_value_is_followed_to_the_parameter_that_now_gets_it():
    def before(first: str, /, second: str, *rest: str, **options: str): ...

    def after(renamed: int, /, second, *more: int, named: int = 0, **others: str): ...

    assert set(changes(before, after)) == {"renamed", "more", "named"}


def test_a_hint_that_is_added_or_cannot_be_resolved_is_not_compared():
    def job(user: "OnlyForTypeChecking", count: "list[int]"): ...  # noqa: F821

    schemas, unreadable = hints.of_parameters(job)
    assert (list(schemas), unreadable) == (["count"], {"user": "name 'OnlyForTypeChecking' is not defined"})
    assert changes(lambda user, count: None, job) == changes(job, lambda user, count: None) == {}
