"""Replaces the models, dataclasses and secrets in a value by the plain data that a message can carry.

The receiver gets the values that the sender had, or ``FieldError`` names the field that it would not get.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from celery_workhorse.contracts.json_values import MAX_DEPTH, SCALARS, copy_containers
from celery_workhorse.contracts.model_input import MISSING, as_input
from celery_workhorse.contracts.model_layout import adapter_of, item_layout, layout_of_class, value_layout
from celery_workhorse.contracts.model_values import is_record, is_secret
from celery_workhorse.contracts.model_writer import (
    FieldError,
    ModelWriter,
    Place,
    UnmarkedSecretError,
    differences,
)
from celery_workhorse.contracts.pointers import Steps, split_pointer
from celery_workhorse.contracts.sensitive import Keys, as_pointer


class Parser(NamedTuple):
    """How a task with ``pydantic=True`` turns one of its arguments into a model."""

    model: Any
    validate: Callable[[Any], Any]
    # True for an annotation such as ``list[Item]``, which Celery itself does not parse.
    needs_contract: bool = False

    def takes(self, value: Any) -> bool:
        if not self.needs_contract:
            return isinstance(value, self.model)
        try:
            adapter_of(self.model).validate_python(value, strict=True)
        except Exception:
            return False
        return True


def _can_dump(value: object) -> bool:
    return is_record(value) or (hasattr(value, "model_dump") and not isinstance(value, type))


def open_up(value: Any) -> Any:
    """A secret's value, or a record's JSON with its secrets still wrapped. Raises for any other object."""
    if is_secret(value):
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(value.get_secret_value())
    if not _can_dump(value):
        raise TypeError(type(value))
    cls: type = type(value)
    if dataclasses.is_dataclass(value):
        write = functools.partial(adapter_of(cls).dump_python, value)
    else:
        write = value.model_dump
    # Pydantic's warnings quote the value.
    return _with_secrets(write(mode="json", warnings=False), write(mode="python", warnings=False))


def _with_secrets(dumped: Any, python: Any) -> Any:
    if is_secret(python):
        return python
    if isinstance(dumped, dict) and isinstance(python, dict) and len(dumped) == len(python):
        return dict(zip(dumped, map(_with_secrets, dumped.values(), python.values()), strict=True))
    if (
        isinstance(dumped, list)
        and isinstance(python, Iterable)
        and len(items := list(python)) == len(dumped)
    ):
        return list(map(_with_secrets, dumped, items))
    return dumped


@functools.lru_cache(maxsize=1024)
def paths_of(keys: Keys) -> list[Steps]:
    return [split_pointer(as_pointer(key)) for key in keys]


def refuse_secret(secret: Any, field: Steps) -> Any:
    raise UnmarkedSecretError(field, secret)


def mask_secret(secret: Any, field: Steps) -> Any:
    return str(secret)


def keep_secret(secret: Any, field: Steps) -> Any:
    return secret


@dataclasses.dataclass
class Flattener:
    """Unwraps a secret only under a sensitive key, since anywhere else it would be logged."""

    # Tells the objects that the message's serializer takes as they are.
    travels: Callable[[Any], bool]
    unmarked_secret: Callable[[Any, Steps], Any] = refuse_secret
    # False to write what the models write, whether or not it can be read back.
    checks: bool = True
    use_serializers: bool = True
    # Whether an object that travels, such as a datetime, also arrives as itself.
    keeps_objects: bool = False
    dump_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Set once a model has written something other than the value of one of its fields.
    altered: bool = False
    # A value may hold the same container many times over, or hold itself.
    _without_instances: set[int] = dataclasses.field(default_factory=set)

    def flatten(self, value: Any, place: Place, parser: Parser | None = None) -> Any:
        kind = type(value)
        if kind in SCALARS or len(place.field) > MAX_DEPTH:
            return value
        if parser is not None and parser.needs_contract and self._holds_instance(value):
            # As a whole, so that it is read back as the worker will read it.
            return self._record(value, place, parser)
        if kind is dict or kind is list or kind is tuple:
            return self._container(value, place)
        if is_secret(value):
            # Outside a model it stays wrapped unless it is sensitive, and the serializer refuses it.
            return self._writer().write(value, MISSING, place) if () in place.sensitive else value
        if not _can_dump(value) or self.travels(value):
            return value
        try:
            if is_record(value):
                return self._record(value, place, parser)
            return self.flatten(open_up(value), place)
        except FieldError:
            raise
        except Exception:
            # The error may quote the value. Validation refuses the object, by its type's name.
            return value

    def _holds_instance(self, value: Any) -> bool:
        waiting, seen = [value], set()
        while waiting:
            one = waiting.pop()
            if type(one) in SCALARS or id(one) in seen:
                continue
            seen.add(id(one))
            if is_secret(one) or isinstance(one, enum.Enum) or (is_record(one) and not self.travels(one)):
                return True
            if isinstance(one, dict | list | tuple | set | frozenset):
                waiting += one.values() if isinstance(one, dict) else one
        return False

    def _container(self, value: Any, place: Place) -> Any:
        is_dict = type(value) is dict
        if SCALARS.issuperset(map(type, value.values() if is_dict else value)):
            return value
        if id(value) in self._without_instances:
            return value
        changed = {}
        for key, item in value.items() if is_dict else enumerate(value):
            if type(item) not in SCALARS:
                layout = place.layout and (value_layout if is_dict else item_layout)(place.layout, key)
                flat = self.flatten(item, place.below("*", [key], layout))
                if flat is not item:
                    changed[key] = flat
        if not changed:
            self._without_instances.add(id(value))
            return value
        return {**value, **changed} if is_dict else type(value)(map(changed.get, range(len(value)), value))

    def _writer(self, **options: Any) -> ModelWriter:
        return ModelWriter(
            self.dump_options, self.unmarked_secret, use_serializers=self.use_serializers, **options
        )

    def _record(self, value: Any, place: Place, parser: Parser | None) -> Any:
        writer = self._writer(for_pydantic=parser is not None)
        data = writer.write(value, MISSING, place)
        self.altered |= bool(writer.altered)
        error = _loss(value, data, writer, place, parser) if self.checks else None
        if error is None:
            return data
        if place.declared:
            # A default may not be valid input, and in a field of type Any a datetime would arrive as text.
            keeps = self.travels if parser and self.keeps_objects else None
            writer = self._writer(for_pydantic=parser is not None, omit_defaults=True, keeps=keeps)
            data = writer.write(value, MISSING, place)
            error = _loss(value, data, writer, place, parser)
        if error is not None:
            raise error
        return data


def _loss(
    value: Any, data: Any, writer: ModelWriter, place: Place, parser: Parser | None
) -> FieldError | None:
    """Reads the data back. A receiver without a parser runs no validator, so only altered fields count."""
    if parser is None and not writer.altered:
        return None

    def is_altered(field: Steps) -> bool:
        return any(_overlap(field, altered) for altered in writer.altered)

    def loss(field: Steps) -> FieldError:
        if is_altered(field):
            # A TypedDict's keys are known only to the writer.
            field = max(field, next(one for one in writer.altered if _overlap(field, one)), key=len)
            reason = (
                "is excluded, or is written in a form that its model does not read back as the same value"
            )
        else:
            reason = "is not read back as the same value by the receiving model"
        return FieldError(field, f"{reason}. Change the model, or pass plain data")

    try:
        # A validator may change its input.
        data = copy_containers(data)
        if parser is None:
            cls: type = type(value)
            received = adapter_of(cls).validate_python(as_input(data, layout_of_class(cls)), strict=False)
        else:
            received = parser.validate(data)
    except Exception as error:
        return loss((*place.field, *_failing_field(error, writer)))
    lost = differences(value, received, place.field, any_class=not (parser and parser.needs_contract))
    return next((loss(field) for field in lost if parser is not None or is_altered(field)), None)


def _overlap(one: Steps, other: Steps) -> bool:
    return all(mine == theirs or "*" in (mine, theirs) for mine, theirs in zip(one, other, strict=False))


def _failing_field(error: Exception, writer: ModelWriter) -> Steps:
    """An error's location may hold the keys of a dict, which are data, so only fields' names are kept."""
    from pydantic import ValidationError

    steps = error.errors()[0]["loc"] if isinstance(error, ValidationError) else ()
    return tuple(writer.names.get(step, "*") for step in steps if step in writer.names or type(step) is int)
