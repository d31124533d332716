"""What ``payload=`` and ``result=`` take besides a schema itself: the path of a JSON file, or a type."""

import importlib.util
import os
import re
import typing
from pathlib import Path
from typing import Any

from celery_workhorse.contracts.errors import ContractDefinitionError, Kind
from celery_workhorse.contracts.files import read_json
from celery_workhorse.contracts.sensitive import Keys

# A schema, a path or a type. No narrower annotation admits a union or ``Annotated[...]`` as a value.
SchemaSource = object


def is_type(source: SchemaSource) -> bool:
    return isinstance(source, type) or typing.get_origin(source) is not None


def resolve(source: SchemaSource, kind: Kind) -> tuple[Any, Keys]:
    """The schema that the source stands for, and the keys that its types make sensitive."""
    if isinstance(source, str | os.PathLike):
        return _read(Path(source)), frozenset()
    if not is_type(source):
        return source, frozenset()
    if importlib.util.find_spec("pydantic") is None:
        raise ContractDefinitionError(
            "as a type: reading types needs pydantic. Install celery-workhorse with its `pydantic` extra."
        )
    import pydantic

    # An app may have its own, from before the extra. In 2.7.0 nothing tells a Secret[T] from a plain field.
    if [int(part) for part in re.findall(r"\d+", pydantic.VERSION)[:3]] < [2, 7, 4]:
        raise ContractDefinitionError(
            f"as a type: reading types needs pydantic 2.7.4 or later, and this is {pydantic.VERSION}."
        )
    from celery_workhorse.contracts import typed

    return typed.schema_of(source, kind)


def _read(path: Path) -> Any:
    try:
        document = read_json(path)
    except OSError as error:
        cause = f"{error.strerror}."
    except (ValueError, RecursionError) as error:
        cause = f"it is not valid JSON: {error}."
    else:
        if isinstance(document, dict | bool):
            return document
        cause = "it must hold one JSON object."
    raise ContractDefinitionError(f"in the file {path.absolute()}: {cause}")
