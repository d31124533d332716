"""Recognizes models, dataclasses and secrets without importing pydantic."""

import dataclasses
import sys
from typing import Any


def is_secret(value: object) -> bool:
    # No such object exists before its module is imported.
    types = sys.modules.get("pydantic.types")
    return types is not None and isinstance(value, (types.Secret, types.SecretStr, types.SecretBytes))


def is_model(value: object) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and isinstance(value, main.BaseModel)


def is_record(value: object) -> bool:
    """An instance of a pydantic model or of a dataclass."""
    return is_model(value) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def fields_of(record: Any) -> dict[str, Any]:
    """The values of its fields by name, with a model's extra fields."""
    if not is_model(record):
        names = [field.name for field in dataclasses.fields(record)]
        return {name: getattr(record, name) for name in names if hasattr(record, name)}
    values = vars(record)
    declared = {name: values[name] for name in type(record).model_fields if name in values}
    return {**(record.model_extra or {}), **declared}
