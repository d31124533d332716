"""Writes one model or dataclass as plain data, and notes where pydantic's dump is not the value itself."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.contracts import model_input
from celery_workhorse.contracts.json_values import MAX_DEPTH, SCALARS, NotJSON, TooLarge, key_text
from celery_workhorse.contracts.model_input import MISSING
from celery_workhorse.contracts.model_layout import (
    Field,
    Layout,
    Part,
    adapter_of,
    item_layout,
    layout_of_class,
    of_kind,
)
from celery_workhorse.contracts.model_values import fields_of, is_model, is_record, is_secret
from celery_workhorse.contracts.pointers import Steps

_SEQUENCES = (list, tuple, set, frozenset, deque)


class FieldError(Exception):
    """A field whose value would not arrive. ``field`` has names from the type, and ``*`` for other steps."""

    def __init__(self, field: Steps, reason: str) -> None:
        super().__init__(f"the field {'.'.join(field)!r} {reason}" if field else f"it {reason}")


class UnmarkedSecretError(FieldError):
    def __init__(self, field: Steps, secret: object) -> None:
        super().__init__(
            field,
            f"holds a {type(secret).__name__} and is not sensitive, so its value would be logged. "
            "Give it a secret type in the contract, or list it among the sensitive keys",
        )


class Place(NamedTuple):
    """Where a value is."""

    field: Steps
    # What is left of the sensitive keys. An empty one means that all from here down is sensitive.
    sensitive: Sequence[Steps]
    layout: Layout = ()
    # Whether the layout is the receiver's, whose keys are then used in place of the dump's.
    declared: bool = False

    def below(self, name: str, keys: Sequence[object], layout: Layout) -> "Place":
        texts = ["*", *map(str, keys)] if self.sensitive else []
        sensitive = [path[1:] for path in self.sensitive if not path or path[0] in texts]
        return Place((*self.field, name), sensitive, layout, self.declared)


@dataclasses.dataclass
class ModelWriter:
    dump_options: Mapping[str, Any]
    # Gives what to write for a secret that is not sensitive, or raises.
    unmarked_secret: Callable[[Any, Steps], Any]
    # Whether pydantic will read the data, and no other code.
    for_pydantic: bool = False
    # False to write each value in its type's usual form, whatever serializer the model has for it.
    use_serializers: bool = True
    omit_defaults: bool = False
    # Tells the objects, such as a datetime, that are to stay as they are.
    keeps: Callable[[Any], bool] | None = None
    # The fields that were left out, or written as something other than their value.
    altered: list[Steps] = dataclasses.field(default_factory=list)
    # The name of each field that was seen, by each of its keys.
    names: dict[object, str] = dataclasses.field(default_factory=dict)

    def write(self, value: Any, dumped: Any, place: Place) -> Any:
        """``dumped`` is the value's part of the enclosing model's dump, or ``MISSING``."""
        if len(place.field) > MAX_DEPTH:
            raise FieldError(place.field[:2], f"is nested more than {MAX_DEPTH} levels deep")
        if place.declared and (text := model_input.json_part(value, place.layout)):
            data = self.write(value, dumped, place._replace(layout=text.child()))
            try:
                # No schema looks inside the text, so it has only the keys that validation reads.
                return model_input.json_text(model_input.as_input(data, text.child()))
            except (NotJSON, TooLarge):
                pass
            raise FieldError(place.field, "cannot be written as JSON text")
        if type(value) in SCALARS:
            return self._scalar(value, dumped, place)
        if is_secret(value):
            return self._secret(value, dumped, place)
        if is_record(value):
            return self._instance(value, dumped, place)
        if isinstance(value, Mapping):
            return self._mapping(value, dumped, place)
        if isinstance(value, _SEQUENCES):
            return self._sequence(value, dumped, place)
        return self._other(value, dumped, place)

    def _altered(self, dumped: Any, place: Place) -> Any:
        self.altered.append(place.field)
        return dumped

    def _scalar(self, value: Any, dumped: Any, place: Place) -> Any:
        if type(value) is float and not math.isfinite(value) and type(dumped) is not str:
            raise FieldError(place.field, "holds NaN or an infinity")
        return value if dumped is MISSING or dumped == value else self._altered(dumped, place)

    def _other(self, value: Any, dumped: Any, place: Place) -> Any:
        from pydantic_core import to_jsonable_python

        try:
            usual = to_jsonable_python(value)
        except Exception:
            usual = MISSING
        if dumped is not MISSING and dumped != usual:
            return self._altered(dumped, place)
        if usual is MISSING:
            raise FieldError(place.field, f"holds a {type(value).__name__} that has no JSON form")
        return value if self.keeps and self.keeps(value) else usual

    def _secret(self, value: Any, dumped: Any, place: Place) -> Any:
        if () in place.sensitive:
            inner = tuple(one for part in of_kind(place.layout, "secret") for one in part.child())
            return self.write(value.get_secret_value(), MISSING, place._replace(layout=inner))
        has_own_serializer = dumped is not MISSING and dumped != str(value)
        return self._altered(
            dumped if has_own_serializer else self.unmarked_secret(value, place.field), place
        )

    def _sequence(self, value: Any, dumped: Any, place: Place) -> Any:
        if dumped is MISSING:
            dumped = [MISSING] * len(value)
        elif not isinstance(dumped, list) or len(dumped) != len(value):
            return self._altered(dumped, place)
        return [
            self.write(item, written, place.below("*", [index], item_layout(place.layout, index)))
            for index, (item, written) in enumerate(zip(value, dumped, strict=True))
        ]

    def _mapping(self, value: Mapping[Any, Any], dumped: Any, place: Place) -> Any:
        mappings = of_kind(place.layout, "mapping")
        typed_dicts = [part for part in of_kind(place.layout, "record") if part.cls is None]
        if not mappings and (record := model_input.best_record(dict(value), typed_dicts)):
            return self._record(value, record, dumped, place)
        keys = [_key(key) for key in value]
        if dumped is MISSING:
            dumped = dict.fromkeys(keys, MISSING)
            if MISSING in dumped or len(dumped) != len(value):
                raise FieldError(place.field, "has keys that JSON cannot hold")
        elif not isinstance(dumped, dict) or len(dumped) != len(value):
            return self._altered(dumped, place)
        elif keys != list(dumped):
            self.altered.append(place.field)
        layout = mappings[0].child() if mappings else ()
        return {
            key: self.write(item, written, place.below("*", [key], layout))
            for item, (key, written) in zip(value.values(), dumped.items(), strict=True)
        }

    def _instance(self, value: Any, dumped: Any, place: Place) -> Any:
        cls: type = type(value)
        if dumped is MISSING and self.use_serializers:
            dumped = self._dump(value, place)
        if getattr(cls, "__pydantic_root_model__", False):
            if not place.layout or of_kind(place.layout, "any"):
                place = place._replace(layout=layout_of_class(cls), declared=False)
            return self.write(value.root, dumped, place)
        parts = [
            inner for part in place.layout for inner in (part.child() if part.kind == "json" else [part])
        ]
        records = [part for part in parts if part.cls and issubclass(_generic(cls), _generic(part.cls))]
        record = next((part for part in records if _generic(part.cls) is _generic(cls)), None)
        record = record or next(iter(of_kind(layout_of_class(cls), "record")), None)
        if record is None:
            # The class has a core schema of its own, which lists no fields.
            return self._other(value, dumped, place)
        return self._record(value, record, dumped, place._replace(declared=place.declared and bool(records)))

    def _dump(self, value: Any, place: Place) -> Any:
        if (dumped := self._try_dump(value)) is not MISSING:
            return dumped
        failing = [name for name in fields_of(value) if self._try_dump(value, include={name}) is MISSING]
        raise FieldError((*place.field, *failing[:1]), "cannot be written as JSON by pydantic")

    def _try_dump(self, value: Any, **options: Any) -> Any:
        # Pydantic's warnings and errors quote the value.
        options = {"mode": "json", "warnings": False, **self.dump_options, **options}
        try:
            if is_model(value):
                return value.model_dump(**options)
            cls: type = type(value)
            return adapter_of(cls).dump_python(value, **options)
        except Exception:
            return MISSING

    def _record(self, value: Any, record: Part, dumped: Any, place: Place) -> Any:
        values = dict(value) if record.cls is None else fields_of(value)
        if dumped is not MISSING and not isinstance(dumped, dict):
            return self._altered(dumped, place)
        by_alias = dumped is not MISSING and self._is_by_alias(record, dumped)
        rest = {} if dumped is MISSING else dict(dumped)
        data: dict[str, Any] = {}
        written = []
        for field in record.fields:
            self.names.update((location[0], field.name) for location in field.spellings)
            if field.name not in values:
                continue
            item, dump_key = values.pop(field.name), field.serialization_alias if by_alias else field.name
            key = field.schema_key if place.declared else dump_key
            below = place.below(field.name, [key], field.layout)
            item_dumped = rest.pop(dump_key, MISSING)
            if place.declared and self._is_omitted(value, field, item):
                continue
            left_out = field.excluded if dumped is MISSING else item_dumped is MISSING
            if key in data or (
                left_out and not (place.declared and is_secret(item) and () in below.sensitive)
            ):
                self.altered.append(below.field)
                continue
            data[key] = self.write(item, item_dumped, below)
            written.append(field)
        if place.declared:
            data = self._at_alias_paths(data, written, record, place)
        return {
            **data,
            **self._other_keys(values, rest if dumped is not MISSING else None, record, data, place),
        }

    def _is_by_alias(self, record: Part, dumped: dict[str, Any]) -> bool:
        """Read from the dump, since a model may override ``model_dump``."""
        names = sum(field.name in dumped for field in record.fields)
        aliases = sum(field.serialization_alias in dumped for field in record.fields)
        expected = self.dump_options.get("by_alias", record.config.get("serialize_by_alias"))
        return aliases > names or (aliases == names and bool(expected))

    def _is_omitted(self, value: Any, field: Field, item: Any) -> bool:
        """Pydantic does not validate a default, so one such as ``name: str = None`` cannot be sent."""
        if not (item is None or self.omit_defaults) or not is_model(value):
            return False
        if field.name in value.model_fields_set or item != type(value).model_fields[field.name].default:
            return False
        kinds = {part.kind for part in field.layout}
        # A literal may be the tag of a union.
        return kinds.isdisjoint({"literal"} if self.omit_defaults else {"literal", "none", "any"})

    def _at_alias_paths(self, data: dict[str, Any], fields: list[Field], record: Part, place: Place) -> Any:
        """A schema lists a field with an ``AliasPath`` by its name. The value goes to the path as well."""
        own_keys = set(data)
        for field in fields:
            if (field.schema_key,) in field.locations:
                continue
            if record.extra == "ignore" and field.locations[0][0] not in own_keys:
                data = model_input.with_value(data, field.locations[0], data[field.schema_key])
            else:
                self.altered.append((*place.field, field.name))
        return data

    def _other_keys(
        self,
        extras: dict[str, Any],
        dumped: dict[str, Any] | None,
        record: Part,
        taken: Mapping[str, Any],
        place: Place,
    ) -> dict[str, Any]:
        """Extra fields, computed fields, and what a serializer of the whole model has added."""
        data = {}
        for key, item in extras.items():
            below = place.below("*", [key], ())
            if key in taken or (dumped is not None and key not in dumped):
                self.altered.append(below.field)
            else:
                data[key] = self.write(item, MISSING if dumped is None else dumped[key], below)
        drops_computed = place.declared and (self.for_pydantic or record.extra == "forbid")
        for key, item in (dumped or {}).items():
            if key not in record.computed_keys and key not in extras:
                self.altered.append(place.field)
            if key not in taken and not (drops_computed and key in record.computed_keys):
                data.setdefault(key, item)
        return data


def _generic(cls: Any) -> Any:
    """``Page`` for ``Page[Item]``."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def _key(key: Any) -> Any:
    try:
        return MISSING if is_secret(key) else key_text(key)
    except NotJSON:
        return MISSING


def differences(sent: Any, received: Any, field: Steps, *, any_class: bool = False) -> Iterator[Steps]:
    """The fields in which two values differ. Private attributes are not compared."""
    if is_record(sent) and is_record(received):
        if not (any_class or issubclass(_generic(type(sent)), _generic(type(received)))):
            yield field
            return
        theirs = fields_of(received)
        extras = getattr(sent, "__pydantic_extra__", None) or ()
        for name, item in fields_of(sent).items():
            step = (
                () if getattr(sent, "__pydantic_root_model__", False) else ("*" if name in extras else name,)
            )
            yield from differences(item, theirs.get(name, MISSING), (*field, *step))
    elif isinstance(sent, Mapping) and isinstance(received, Mapping) and sent.keys() == received.keys():
        for key, item in sent.items():
            yield from differences(item, received[key], (*field, "*"))
    elif isinstance(sent, list | tuple) and type(sent) is type(received) and len(sent) == len(received):
        for pair in zip(sent, received, strict=True):
            yield from differences(*pair, (*field, "*"))
    elif not _equal(sent, received):
        yield field


def _equal(sent: Any, received: Any) -> bool:
    try:
        return bool(sent == received) or (math.isnan(sent) and math.isnan(received))
    except Exception:
        return False
