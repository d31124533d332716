"""The sensitive keys that a schema declares with ``"x-sensitive": true``."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

from celery_workhorse.contracts.json_values import MAX_DEPTH
from celery_workhorse.contracts.pointers import Steps, pointer
from celery_workhorse.contracts.schemas import keywords
from celery_workhorse.contracts.schemas.checks import InvalidBundle
from celery_workhorse.contracts.schemas.limits import MAX_SENSITIVE_KEYS, MAX_SUBSCHEMAS

_TOO_MANY = (
    f"x-sensitive marks more than {MAX_SENSITIVE_KEYS:,} places in a value. Mark a key further out, which "
    "hides all that is below it."
)


def marked_keys(document: Any, marked: Collection[int]) -> frozenset[str]:
    """``marked`` has the id() of each marked subschema of the bundle."""
    if not marked:
        return frozenset()
    paths = _Search(document, marked).below([document], (), frozenset())
    found = set(itertools.islice(paths, MAX_SENSITIVE_KEYS + 1))
    if len(found) > MAX_SENSITIVE_KEYS:
        raise InvalidBundle((), _TOO_MANY)
    if () in found:
        reason = "x-sensitive marks the value as a whole, but only a key can be hidden. Mark its properties."
        raise InvalidBundle((), reason)
    return frozenset(
        path[0] if len(path) == 1 and path[0].isidentifier() else pointer(path) for path in found
    )


class _Search:
    def __init__(self, document: Any, marked: Collection[int]) -> None:
        self._targets = keywords.targets(document)
        self._marked = marked
        self._visits = 0
        parents: dict[int, list[int]] = {}
        for _, schema in keywords.subschemas(document, ()):
            for _, part in self._parts(schema):
                parents.setdefault(id(part), []).append(id(schema))
        # The subschemas from which a marked one can be reached.
        self._leading: set[int] = set()
        waiting = list(marked)
        while waiting:
            if (number := waiting.pop()) not in self._leading:
                self._leading.add(number)
                waiting += parents.get(number, ())

    def _parts(self, schema: Any) -> Iterator[tuple[str | None, Any]]:
        """Each subschema that it applies, with the key that it applies it to: None for the value itself."""
        if isinstance(schema, dict) and "$ref" in schema:
            yield None, self._targets[schema["$ref"]]
        for (keyword, *name), part in keywords.children(schema):
            # Keys that are themselves secret can only be hidden with the object that has them.
            if keyword in keywords.IN_PLACE or keyword == "propertyNames":
                yield None, part
            elif keyword != "$defs":
                yield name[0] if keyword in ("properties", "prefixItems") else "*", part

    def below(self, schemas: list[Any], path: Steps, outer: frozenset[int]) -> Iterator[Steps]:
        """``schemas`` apply to the value at ``path``, and ``outer`` to the values around it."""
        here = set()
        by_key: dict[str, list[Any]] = {}
        while schemas:
            schema = schemas.pop()
            if id(schema) in here:
                continue
            here.add(id(schema))
            self._visits += 1
            if self._visits > MAX_SUBSCHEMAS:
                raise InvalidBundle((), _TOO_MANY)
            # No finite list of keys follows a schema into itself, so that branch is hidden whole.
            if id(schema) in self._marked or id(schema) in outer or len(path) == MAX_DEPTH:
                yield path
                return
            for key, part in self._parts(schema):
                if id(part) in self._leading:
                    (schemas if key is None else by_key.setdefault(key, [])).append(part)
        for key, parts in by_key.items():
            yield from self.below(parts, (*path, key), outer | here)
