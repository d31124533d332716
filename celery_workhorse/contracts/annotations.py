"""The annotations whose values JSON cannot carry as they are, so that the receiver must rebuild them."""

import dataclasses
import enum
import typing
from collections.abc import Callable, Iterator
from typing import Any

from celery_workhorse.contracts.model_layout import adapter_of


def validator_of(annotation: Any, *, strict: bool, context: dict[str, Any]) -> Callable[[Any], Any] | None:
    """None if the annotation has nothing to rebuild, or has a class that pydantic cannot build."""
    import pydantic

    secrets = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)
    rebuilt = [
        cls
        for cls in _classes_in(annotation, set())
        if issubclass(cls, (pydantic.BaseModel, enum.Enum, tuple, *secrets)) or dataclasses.is_dataclass(cls)
    ]
    if not rebuilt:
        return None
    try:
        adapter = adapter_of(annotation)
    except (TypeError, NameError, RuntimeError):
        return None
    # Strict validation builds only a model from plain data.
    is_strict = strict and all(issubclass(cls, pydantic.BaseModel) for cls in rebuilt)
    return lambda data: adapter.validate_python(data, strict=is_strict, context=dict(context))


def _classes_in(annotation: Any, seen: set[int]) -> Iterator[type]:
    if id(annotation) in seen:
        return
    seen.add(id(annotation))
    origin = typing.get_origin(annotation) or annotation
    if origin in (type, typing.Literal):
        return
    inner = list(typing.get_args(annotation))
    # A type alias, and a NewType.
    inner += [getattr(origin, name) for name in ("__value__", "__supertype__") if hasattr(origin, name)]
    if isinstance(origin, type):
        yield origin
        if hasattr(origin, "__required_keys__"):
            inner += _typed_dict_values(origin)
    for one in inner:
        yield from _classes_in(one, seen)


def _typed_dict_values(cls: type) -> list[Any]:
    try:
        return list(typing.get_type_hints(cls).values())
    except NameError:
        return []
