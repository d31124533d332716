"""What ``payload=`` and ``result=`` take: a schema, a file's path or a type, bare or in a ``Schema``."""

import importlib.util
import os
import re
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from celery_workhorse.contracts.errors import ContractDefinitionError, Kind
from celery_workhorse.contracts.schemas import loading
from celery_workhorse.contracts.schemas.drafts import DRAFTS
from celery_workhorse.contracts.sensitive import Keys

# No narrower annotation admits a union or ``Annotated[...]`` as a value.
SchemaSource = object


class Schema:
    """A dict, a type or a file's path (which may end in ``#/pointer``), with options for reading it.

    ``draft`` overrides ``$schema``. ``search`` lists folders with the files that it refers to. ``ignore``
    lists unknown keywords to take as annotations. ``formats`` makes ``format`` a rule.

    ``draft`` applies to the first file, and to every file that names the same draft or none. Custom
    vocabularies are not read. As a reference, ``file://NAME`` counts as a path, and so does a URL on the same
    site as the file's own ``$id``. A search for an ``$id`` skips files that cannot be parsed, and refuses two
    different files with the same id.
    """

    def __init__(
        self,
        source: SchemaSource,
        *,
        draft: Literal[4, 6, 7, 2019, 2020, "openapi-3.0"] | None = None,
        search: Iterable[str | os.PathLike[str]] = (),
        ignore: Iterable[str] = (),
        formats: bool = False,
    ) -> None:
        if isinstance(source, Schema):
            raise ContractDefinitionError("A Schema cannot hold another. Give all the options to one.")
        if draft is not None and (type(draft) not in (int, str) or draft not in DRAFTS):
            raise ContractDefinitionError(f"A Schema's draft must be one of {list(DRAFTS)}, not {draft!r}.")
        if not isinstance(formats, bool):
            raise ContractDefinitionError(f"A Schema's formats must be True or False, not {formats!r}.")
        folders = [Path(path).absolute() for path in _listed("search", search, (str, os.PathLike), "folders")]
        for folder in folders:
            if not os.path.exists(folder):
                raise ContractDefinitionError(f"A Schema's search has {folder}, which does not exist.")
        self._source = source
        self._options = loading.Options(
            DRAFTS.get(draft), folders, _listed("ignore", ignore, (str,), "keywords"), formats
        )

    def __repr__(self) -> str:
        return f"Schema({self._source!r})"


def _listed(option: str, given: object, kinds: tuple[type, ...], what: str) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        items = list(given)
        if all(isinstance(item, kinds) for item in items):
            return items
    raise ContractDefinitionError(f"A Schema's {option} must be a list of {what}, not {given!r}.")


def type_of(source: SchemaSource) -> Any:
    """The type that the source is or holds. None for a dict or a file."""
    bare = source._source if isinstance(source, Schema) else source
    return bare if isinstance(bare, type) or typing.get_origin(bare) is not None else None


def is_type(source: SchemaSource) -> bool:
    return type_of(source) is not None


def load(source: SchemaSource, kind: Kind) -> loading.Loaded:
    """The compiled schema, and the keys that its types or its ``x-sensitive`` marks make sensitive."""
    schema = source if isinstance(source, Schema) else Schema(source)
    if isinstance(schema._source, str | os.PathLike):
        return loading.load_file(os.fsdecode(schema._source), schema._options)
    if not is_type(schema):
        return loading.load_document(schema._source, schema._options)
    document, keys = schema_of_type(schema._source, kind)
    # A generated schema is of draft 2020-12, whatever draft= says.
    loaded = loading.load_document(document, schema._options._replace(draft=None))
    return loading.Loaded(loaded.schema, keys)


def schema_of_type(source: SchemaSource, kind: Kind) -> tuple[Any, Keys]:
    """The generated schema, and the keys that hold a secret type."""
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
