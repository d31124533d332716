"""Models, dataclasses and secrets as the plain data that a message can carry.

Pydantic writes a secret as asterisks, and those must never reach a handler in place of the value.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from celery_workhorse.contracts.json_values import MAX_DEPTH, SCALARS
from celery_workhorse.contracts.pointers import Steps, split_pointer
from celery_workhorse.contracts.sensitive import Keys, as_pointer


def is_secret(value: object) -> bool:
    # No such object exists before its module is imported.
    types = sys.modules.get("pydantic.types")
    return types is not None and isinstance(value, (types.Secret, types.SecretStr, types.SecretBytes))


def _is_record(value: object) -> bool:
    return not isinstance(value, type) and (dataclasses.is_dataclass(value) or hasattr(value, "model_dump"))


@functools.lru_cache(maxsize=1024)
def _adapter(cls: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls)


def open_up(value: Any, **options: Any) -> Any:
    """A secret's value, or a record's JSON with its secrets still wrapped. Raises for any other object."""
    if is_secret(value):
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(value.get_secret_value())
    if not _is_record(value):
        raise TypeError(type(value))
    cls: type = type(value)
    if dataclasses.is_dataclass(value):
        dump = functools.partial(_adapter(cls).dump_python, value)
    else:
        dump = value.model_dump
    # Pydantic's warnings quote the value.
    options = {"mode": "json", "warnings": False, **options}
    return _with_secrets(dump(**options), dump(**{**options, "mode": "python"}))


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
def _paths(keys: Keys) -> list[Steps]:
    return [split_pointer(as_pointer(key)) for key in keys]


@dataclasses.dataclass(frozen=True)
class Flattener:
    """Unwraps a secret only under a sensitive key: anywhere else it would be logged.

    ``travels`` tells the objects that the serializer takes as they are. With ``masks``, any other
    secret becomes asterisks; without, it stays wrapped, and the serializer refuses it.
    """

    keys: Keys
    travels: Callable[[Any], bool]
    masks: bool = False

    def flatten(self, value: Any, names: Sequence[str] | None = None) -> Any:
        """``names``: the value is an argument that has one of them."""
        if type(value) in SCALARS:
            return value
        paths = _paths(self.keys)
        return self._visit(value, paths if names is None else _below(paths, names), 0)

    def _visit(self, value: Any, paths: list[Steps], depth: int) -> Any:
        kind = type(value)
        if kind in SCALARS or depth > MAX_DEPTH:
            return value
        if kind is dict or kind is list or kind is tuple:
            changed = {}
            for key, item in value.items() if kind is dict else enumerate(value):
                if type(item) not in SCALARS:
                    flat = self._visit(item, paths and _below(paths, [str(key)]), depth + 1)
                    if flat is not item:
                        changed[key] = flat
            if not changed:
                return value
            return {**value, **changed} if kind is dict else kind(map(changed.get, range(len(value)), value))
        secret = is_secret(value)
        if not (secret or _is_record(value)) or self.travels(value):
            return value
        if secret and () not in paths:
            return str(value) if self.masks else value
        try:
            opened = open_up(value)
        except Exception:
            # Its text may quote the value. Validation refuses the object, by its type's name.
            return value
        return self._visit(opened, paths, depth + 1)


def _below(paths: list[Steps], names: Sequence[str]) -> list[Steps]:
    """An empty path means that everything from here down is sensitive."""
    return [path[1:] for path in paths if not path or path[0] == "*" or path[0] in names]
