"""A schema as the user wrote it, in a file or a dict: its parts, and the ids and anchors that name them."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urldefrag, urljoin

import referencing.jsonschema

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.files import parse_json
from celery_workhorse.contracts.json_values import MAX_DEPTH
from celery_workhorse.contracts.pointers import Steps, pointer, split_pointer
from celery_workhorse.contracts.schemas import drafts, keywords
from celery_workhorse.contracts.schemas.drafts import Draft
from celery_workhorse.contracts.schemas.limits import MAX_BYTES

YAML_SUFFIXES = (".yaml", ".yml")

# Draft 2019's $recursiveAnchor works as a dynamic anchor that has no name.
RECURSIVE_ANCHOR = ""

_MAPS = keywords.HOLDS_MAP | {"definitions", "dependencies"}
_ONE_OR_LIST = keywords.HOLDS_ONE | keywords.HOLDS_LIST | {"additionalItems"}
_NAMING = ("$id", "id", "$anchor", "$dynamicAnchor")


def read(path: Path) -> Any:
    """The file's JSON value, which is shared and must not be changed."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise refusal(path, None, f"{getattr(error, 'strerror', error)}. Check the path.") from None
    if len(content) > MAX_BYTES:
        raise refusal(path, None, f"it is larger than {MAX_BYTES >> 20} MiB. Split it into several files.")
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    try:
        return _parse(content, is_yaml)
    except ValueError as error:
        cause = f"it is not valid {'YAML' if is_yaml else 'JSON'}: {error}."
    except RecursionError:
        cause = _TOO_DEEP
    raise refusal(path, None, cause)


_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Move parts of it to $defs."


# Many tasks may each take one schema from the same large file.
@functools.lru_cache(maxsize=64)
def _parse(content: bytes, is_yaml: bool) -> Any:
    if not is_yaml:
        return parse_json(content)
    # Imported here, so that a process with no YAML file does not pay for it.
    from celery_workhorse.contracts.schemas.yaml_files import parse_yaml

    return parse_yaml(content)


def refusal(path: Path | None, steps: Steps | None, reason: str) -> ContractDefinitionError:
    return ContractDefinitionError(f"{describe(path, steps)}: {reason}")


def describe(path: Path | None, steps: Steps | None) -> str:
    file = [] if path is None else [f"in the file {path}"]
    place = [] if steps is None else [f"at {pointer(steps) or 'its root'}"]
    return " ".join(file + place)


def join(base: str, reference: str) -> str:
    """The absolute URI, without a fragment."""
    try:
        return urldefrag(urljoin(base, reference)).url if reference.partition("#")[0] else base
    except ValueError:
        # Such as an unclosed bracket in the host. It can still be compared as text.
        return reference.partition("#")[0]


@dataclasses.dataclass(eq=False)
class Resource:
    """A document, or a subschema with an id: what references inside it are relative to."""

    uri: str
    steps: Steps
    draft: Draft
    anchors: dict[str, list[Steps]] = dataclasses.field(default_factory=dict)
    dynamic_anchors: dict[str, Steps] = dataclasses.field(default_factory=dict)


class Place(NamedTuple):
    document: "Document"
    steps: Steps

    @property
    def contents(self) -> Any:
        """Raises LookupError if there is nothing at this place."""
        value = self.document.contents
        for step in self.steps:
            if isinstance(value, list) and step.isascii() and step.isdecimal() and len(step) < 10:
                value = value[int(step)]
            elif isinstance(value, dict):
                value = value[step]
            else:
                raise LookupError(step)
        return value

    @property
    def resource(self) -> Resource:
        resources = self.document.resources
        outer = (self.steps[:length] for length in range(len(self.steps), -1, -1))
        return next(resources[steps] for steps in outer if steps in resources)

    def below(self, *steps: str) -> "Place":
        return Place(self.document, self.steps + steps)

    def refusal(self, reason: str) -> ContractDefinitionError:
        return refusal(self.document.path, self.steps, reason)

    def find(self, fragment: str) -> "Place | None":
        """The place that a pointer or an anchor names, seen from this resource."""
        if fragment[:1] not in ("", "/"):
            named = [Place(self.document, steps) for steps in self.resource.anchors.get(fragment, ())]
            if len(named) > 1:
                reason = f"another subschema has the anchor {fragment!r} too. Rename one of them."
                raise named[1].refusal(reason)
            return named[0] if named else None
        place = self.below(*split_pointer(fragment))
        try:
            _ = place.contents
        except LookupError:
            return None
        return place


class Document:
    """``draft`` is that of its root. ``path`` is None for a dict, and for a draft's own metaschema."""

    def __init__(self, contents: Any, path: Path | None, draft: Draft) -> None:
        self.contents = contents
        self.path = path
        self.root = Place(self, ())
        location = "" if path is None else path.as_uri()
        top = Resource(location, (), draft)
        self.resources = {self.root.steps: top}
        # By absolute URI, and also as written, because many files use a bare name as an id.
        self.ids: dict[str, Place] = {}
        self._index(contents, (), top)

    def _index(self, schema: Any, steps: Steps, resource: Resource) -> None:
        if not isinstance(schema, dict):
            return
        if len(steps) > MAX_DEPTH:
            raise refusal(self.path, steps[:3], _TOO_DEEP)
        if not steps or "$recursiveAnchor" in schema or not schema.keys().isdisjoint(_NAMING):
            resource = self._record_names(schema, steps, resource)
        for step, child in _children(schema, is_root=not steps):
            self._index(child, steps + step, resource)

    def _record_names(self, schema: dict[str, Any], steps: Steps, resource: Resource) -> Resource:
        draft = (drafts.named_by(schema.get("$schema")) if steps else None) or resource.draft
        names = {keyword: schema[keyword] for keyword in _NAMING if isinstance(schema.get(keyword), str)}
        if steps and "$ref" in schema:
            # Up to draft 7, it cancels an id beside it.
            names["$ref"] = schema["$ref"]
        identifier = draft.specification.id_of(names)
        if not steps:
            # Files often spell their own id as another draft does.
            identifier = identifier or names.get("$id") or names.get("id")
        if identifier and not identifier.startswith("#"):
            if steps:
                resource = self.resources[steps] = Resource(resource.uri, steps, draft)
            resource.uri = join(resource.uri, identifier)
            for name in (resource.uri, identifier.partition("#")[0]):
                self.ids.setdefault(name, Place(self, steps))
        for anchor in draft.specification.anchors_in(names):
            places = resource.anchors.setdefault(anchor.name, [])
            if steps not in places:
                places.append(steps)
            if isinstance(anchor, referencing.jsonschema.DynamicAnchor):
                resource.dynamic_anchors[anchor.name] = steps
        if draft.number == 2019 and schema.get("$recursiveAnchor") is True and steps == resource.steps:
            resource.dynamic_anchors[RECURSIVE_ANCHOR] = steps
        return resource


def _children(schema: dict[str, Any], *, is_root: bool) -> Iterator[tuple[Steps, Any]]:
    """The subschemas, by the keywords of any draft, and those of an OpenAPI or AsyncAPI document."""
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            yield from (((keyword, name), item) for name, item in value.items())
        elif keyword in _ONE_OR_LIST and isinstance(value, list):
            yield from (((keyword, str(index)), item) for index, item in enumerate(value))
        elif keyword in _ONE_OR_LIST:
            yield (keyword,), value
        elif is_root and keyword == "components" and isinstance(value, dict):
            named = value["schemas"] if isinstance(value.get("schemas"), dict) else {}
            yield from (((keyword, "schemas", name), item) for name, item in named.items())
