"""From a dict or a file to a compiled bundle, and the sensitive keys that it declares."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.json_values import NotJSON, TooLarge, json_view
from celery_workhorse.contracts.schemas import documents, drafts, keywords
from celery_workhorse.contracts.schemas.bundling import Bundle
from celery_workhorse.contracts.schemas.checks import InvalidBundle
from celery_workhorse.contracts.schemas.compiled import CompiledSchema
from celery_workhorse.contracts.schemas.limits import MAX_BYTES
from celery_workhorse.contracts.schemas.references import Resolver
from celery_workhorse.contracts.schemas.sensitive_marks import marked_keys


class Options(NamedTuple):
    draft: drafts.Draft | None = None
    search: Sequence[Path] = ()
    ignore: Sequence[str] = ()
    formats: bool = False


class Loaded(NamedTuple):
    schema: CompiledSchema
    sensitive_keys: frozenset[str]


def load_document(source: object, options: Options) -> Loaded:
    if not isinstance(source, Mapping | bool):
        raise ContractDefinitionError(
            f"at its root: it must be a dict, a type or a file's path, not {type(source).__name__}."
        )
    try:
        contents, _ = json_view(source, MAX_BYTES)
    except NotJSON as error:
        raise ContractDefinitionError(f"as JSON: {error}.") from None
    except TooLarge:
        raise ContractDefinitionError(f"as JSON: it is larger than {MAX_BYTES >> 20} MiB.") from None
    return _load(contents, None, "", options)


def load_file(location: str, options: Options) -> Loaded:
    """``location`` is a path, which may end in ``#/pointer`` or ``#anchor``."""
    name, fragment = _split(location)
    path = Path(name).absolute()
    if ".." in path.parts:
        path = path.resolve()
    contents = documents.read(path)
    if not fragment and not isinstance(contents, dict | bool):
        raise documents.refusal(path, None, "it must hold one JSON object.")
    return _load(contents, path, fragment, options)


def _split(location: str) -> tuple[str, str]:
    """The name of a file or a folder may have a # in it too."""
    ends = [len(location), *(index for index, character in enumerate(location) if character == "#")]
    end = next((end for end in ends if os.path.isfile(location[:end])), ends[-1])
    return location[:end], location[end + 1 :]


def _load(contents: Any, path: Path | None, fragment: str, options: Options) -> Loaded:
    may_be_a_bundle = not fragment and not options.formats and options.draft in (None, drafts.DEFAULT)
    if may_be_a_bundle and (schema := _as_written(contents)):
        return Loaded(schema, frozenset())
    resolver = Resolver(contents, path, options.draft, options.search)
    top = resolver.first.root
    root = top.find(fragment) or top.find(unquote(fragment))
    if root is None:
        raise documents.refusal(path, None, f"it has nothing at #{fragment}. Correct the part after the #.")
    if not fragment and isinstance(contents, dict) and contents.keys() & {"asyncapi", "openapi", "swagger"}:
        container = "definitions" if "swagger" in contents else "components/schemas"
        raise top.refusal(
            f"it describes an API. Pick one of its schemas: end the path in #/{container}/NAME."
        )
    bundle = Bundle(resolver, root, options.ignore, options.formats)
    try:
        return Loaded(CompiledSchema.of(bundle.document), marked_keys(bundle.document, bundle.sensitive))
    except InvalidBundle as error:
        raise bundle.locate(error) from None


def _as_written(contents: Any) -> CompiledSchema | None:
    """A schema that is a bundle already is stored and locked exactly as it is written."""
    try:
        document, _ = json_view(contents, MAX_BYTES)
        parts = (part for _, part in keywords.subschemas(document, ()) if isinstance(part, dict))
        return (
            CompiledSchema.of(document) if all(part.keys() <= keywords.STANDARD for part in parts) else None
        )
    except (InvalidBundle, NotJSON, TooLarge):
        # Bundling either cures it, or says what is wrong and where.
        return None
