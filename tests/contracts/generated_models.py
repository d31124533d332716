"""Seeded pydantic models, dataclasses and TypedDicts, each with an instance.

The release before must be able to import this file, so it uses nothing of the package.
"""

import dataclasses
import datetime
import decimal
import enum
import itertools
import json
import random
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    RootModel,
    Secret,
    SecretStr,
    computed_field,
    model_serializer,
)
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

# Every generated value has one of these, and no error may quote either.
TEXT, SECRET = "text-canary", "secret-canary"

MOMENT = datetime.datetime(2024, 5, 6, 7, 8, 9, tzinfo=datetime.timezone.utc)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Sample(NamedTuple):
    annotation: Any
    # Input that validates, and a different value to be a default.
    given: Any
    default: Any = None


class Generator:
    """With ``lossy``, some fields cannot make the trip. ``lossy_fields`` has the names that lead to them."""

    def __init__(self, seed, *, lossy=False, secrets=True):
        self.random = random.Random(seed)
        self.lossy = lossy
        self.secrets = secrets
        self.lossy_fields = set()
        self.features = set()
        self._numbers = itertools.count(1)

    def _choose(self, options):
        name = self.random.choice(list(options))
        self.features.add(name)
        return name, options[name]

    def model(self):
        """A model class, and an instance."""
        sample = self._record(2, "model", {})
        return sample.annotation, sample.annotation.model_validate(sample.given)

    def _leaf(self):
        number = next(self._numbers)
        text = f"{TEXT}-{number}-größe"
        stamp = Annotated[datetime.datetime, PlainSerializer(lambda at: int(at.timestamp()), return_type=int)]
        joined = Annotated[
            list[str],
            BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given),
            PlainSerializer(",".join, return_type=str),
        ]
        options = {
            "int": Sample(int, number, -1),
            "str": Sample(str, text, ""),
            "float": Sample(float, number + 0.5, 0.0),
            "datetime": Sample(datetime.datetime, MOMENT, MOMENT.replace(year=2000)),
            "timedelta": Sample(datetime.timedelta, datetime.timedelta(seconds=number), datetime.timedelta()),
            "decimal": Sample(decimal.Decimal, decimal.Decimal(f"{number}.10"), decimal.Decimal(0)),
            "uuid": Sample(uuid.UUID, uuid.UUID(int=number), uuid.UUID(int=0)),
            "bytes": Sample(bytes, text.encode(), b""),
            "enum": Sample(Colour, Colour.BLUE, Colour.RED),
            "set": Sample(frozenset[int], frozenset({number, 0}), frozenset()),
            "scalar union": Sample(int | str, str(number), 0),
            "any": Sample(dict[str, Any], {"a": [number, text, None]}),
            "integer keys": Sample(dict[int, str], {number: text}),
            "json": Sample(Json[list[int]], f"[{number}]"),
            "timestamp serializer": Sample(stamp, MOMENT),
            "reversible serializer": Sample(joined, ["a", text]),
        }
        if self.secrets:
            masked = Annotated[SecretStr, PlainSerializer(lambda _: "***", return_type=str)]
            options |= {
                "secret": Sample(SecretStr, f"{SECRET}-{number}", SecretStr("")),
                "generic secret": Sample(Secret[list[str]], [SECRET]),
                "masked secret": Sample(masked, SECRET, SecretStr("")),
            }
        return self._choose(options)[1]

    def _lossy_leaf(self):
        options = {
            "masking serializer": Sample(Annotated[str, PlainSerializer(lambda _: "***")], TEXT, ""),
            "rounding serializer": Sample(Annotated[float, PlainSerializer(round)], 1.5, 0.0),
            "validator that appends": Sample(Annotated[str, AfterValidator(lambda text: text + "!")], TEXT),
            "date or text": Sample(str | datetime.date, MOMENT.date()),
            "set in any": Sample(Any, {1, 2}),
            "binary": Sample(bytes, b"\xff" + TEXT.encode()),
            "infinity": Sample(float, float("inf"), 0.0),
        }
        return self._choose(options)[1]

    def _value(self, depth, config):
        if not depth or self.random.random() < 0.5:
            return self._leaf()
        kind, _ = self._choose(dict.fromkeys(("model", "dataclass", "pydantic dataclass", "typed dict")))
        wrapper, _ = self._choose(
            dict.fromkeys(("bare", "list", "dict", "tuple", "optional", "tagged union", "root", "json model"))
        )
        if wrapper == "tagged union":
            members = [self._record(depth - 1, "model", config, tag=tag) for tag in ("a", "b")]
            union = members[0].annotation | members[1].annotation
            if self.random.random() < 0.5:
                union = Annotated[union, Field(discriminator="kind")]
            return Sample(union, self.random.choice(members).given)
        inner, given, _ = self._record(depth - 1, "model" if wrapper == "root" else kind, config)
        if wrapper == "json model":
            return Sample(Json[inner], json.dumps(given, default=_as_json))
        if wrapper == "root":
            return Sample(RootModel[list[inner]], [given])
        return {
            "bare": Sample(inner, given),
            "list": Sample(list[inner], [given, given]),
            "dict": Sample(dict[str, inner], {f"{TEXT}-key": given}),
            "tuple": Sample(tuple[int, inner], (1, given)),
            "optional": Sample(inner | None, given),
        }[wrapper]

    def _alias(self, name, config):
        """The options of its Field, and where the input has its value."""
        own = to_camel(name) if config.get("alias_generator") else name
        options = {
            "no alias": ({}, [own]),
            "no alias either": ({}, [own]),
            "alias": ({"alias": f"{name}-a"}, [f"{name}-a"]),
            "validation alias": ({"validation_alias": f"{name}-v"}, [f"{name}-v"]),
            "serialization alias": ({"serialization_alias": f"{name}-s"}, [own]),
            "alias choices": ({"validation_alias": AliasChoices(f"{name}-1", f"{name}-2")}, [f"{name}-2"]),
            "alias path": ({"validation_alias": AliasPath(f"{name}-p", "inner")}, [f"{name}-p", "inner"]),
        }
        return self._choose(options)[1]

    def _record(self, depth, kind, outer_config, tag=None):
        config = {}
        if self.random.random() < 0.4:
            config["alias_generator"] = to_camel
        if self.random.random() < 0.3:
            config["populate_by_name"] = True
        if self.random.random() < 0.15:
            config["serialize_by_alias"] = True
        if self.random.random() < 0.35:
            config["extra"] = self.random.choice(["forbid", "allow"] if kind == "model" else ["forbid"])
        inherits = kind in ("dataclass", "typed dict") and outer_config.get("extra") != "allow"
        inherits = inherits and self.random.random() < 0.5
        # An empty config would count as none, and the outer one would apply.
        config = outer_config if inherits else {"extra": "ignore", **config}
        self.features.update(f"{key}={value}" if key == "extra" else key for key, value in config.items())
        annotations, defaults, given = {}, {}, {}
        for _ in range(self.random.randint(1, 3)):
            name = f"field_n{next(self._numbers)}"
            known = len(self.lossy_fields)
            is_lossy = self.lossy and self.random.random() < 0.25
            is_excluded = is_lossy and self.random.random() < 0.3
            sample = self._lossy_leaf() if is_lossy and not is_excluded else self._value(depth, config)
            options, path = self._alias(name, config)
            if is_excluded:
                self.features.add("excluded")
                options = {**options, "exclude": True}
            if is_lossy or len(self.lossy_fields) > known:
                self.lossy_fields.add(name)
            annotations[name] = Annotated[sample.annotation, Field(**options)]
            if kind != "typed dict" and self.random.random() < 0.6:
                self.features.add("default")
                defaults[name] = sample.default
                if sample.default is not None and not is_lossy and self.random.random() < 0.2:
                    continue
            given[path[0]] = sample.given if len(path) == 1 else {path[1]: sample.given}
        if tag:
            annotations["kind"], defaults["kind"], given["kind"] = Literal[tag], tag, tag
        if config.get("extra") == "allow":
            given[f"{TEXT}-extra"] = [1]
        return Sample(self._class(kind, annotations, defaults, None if inherits else config), given)

    def _class(self, kind, annotations, defaults, config):
        name = f"Type{next(self._numbers)}"
        namespace = {"__annotations__": annotations, "__module__": __name__, **defaults}
        if kind == "model":
            if self.random.random() < 0.3:
                self.features.add("computed")
                namespace["total_count"] = computed_field(property(lambda _: 7), return_type=int)
            if self.random.random() < 0.1:
                self.features.add("model serializer")
                namespace["write"] = model_serializer(mode="wrap")(lambda self, handler: handler(self))
            return type(name, (BaseModel,), {**namespace, "model_config": ConfigDict(**config)})
        if kind == "pydantic dataclass":
            return pydantic.dataclasses.dataclass(type(name, (), namespace), config=config, kw_only=True)
        if kind == "dataclass":
            cls = dataclasses.dataclass(type(name, (), namespace), kw_only=True)
        else:
            cls = TypedDict(name, annotations)
        if config is not None:
            cls.__pydantic_config__ = config
        return cls


def _as_json(value):
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return pydantic.TypeAdapter(Any).dump_python(value, mode="json")
