"""Values that are secret by their name: finding them at any depth, and what is left without them."""

import contextlib
import datetime
import decimal
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from celery_workhorse.contracts.binding import Parameters
from celery_workhorse.contracts.json_values import MAX_DEPTH, SCALARS, has_text_keys, simplify
from celery_workhorse.contracts.pointers import Steps
from celery_workhorse.contracts.redaction.texts import HIDDEN, Texts
from celery_workhorse.contracts.sensitive_names import Names

_WITHOUT_KEYS = SCALARS | {bytes, datetime.date, datetime.datetime, datetime.time, decimal.Decimal, uuid.UUID}


def named_arguments(parameters: Parameters | None, args: Sequence[Any]) -> Iterator[tuple[str | None, Any]]:
    names = parameters or ()
    rest = names[-1][1:] if names and names[-1].startswith("*") else None
    for index, value in enumerate(args):
        yield names[index].removeprefix("*") if index < len(names) else rest, value


def secrets_in_call(
    names: Names, parameters: Parameters | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The values whose names match. Every call that is sent or run passes here, and most have none."""
    found: list[Any] = []
    if names.are_off:
        return found
    if names.match_all:
        return [*args, *kwargs.values()]
    if (
        args
        and parameters
        and not names.harmless.issuperset(parameters)
        and any(map(names.match, parameters))
    ):
        found = [value for name, value in named_arguments(parameters, args) if names.match(name)]
    if not _WITHOUT_KEYS.issuperset(map(type, args)):
        found += secrets_in(names, list(args))
    if kwargs and not (
        names.harmless.issuperset(kwargs) and _WITHOUT_KEYS.issuperset(map(type, kwargs.values()))
    ):
        found += secrets_in(names, kwargs)
    return found


def secrets_in(names: Names, value: Any) -> list[Any]:
    found: list[Any] = []
    # It keeps each object alive, so that no other gets its id.
    pending, seen, harmless = [value], {}, names.harmless
    for item in pending:
        kind = type(item)
        if kind is not dict and kind is not list and kind is not tuple:
            item = _opened(item)
            kind = type(item)
        if kind is dict:
            if not harmless.issuperset(item):
                found += [inner for key, inner in item.items() if key not in harmless and names.match(key)]
            item = item.values()
        elif kind is not list and kind is not tuple:
            continue
        if not _WITHOUT_KEYS.issuperset(map(type, item)):
            for inner in item:
                if type(inner) not in _WITHOUT_KEYS and id(inner) not in seen:
                    seen[id(inner)] = inner
                    pending.append(inner)
    return found


def _opened(value: Any) -> Any:
    """In JSON's own types, or None. A repr shows the fields of a named tuple or a dataclass."""
    with contextlib.suppress(Exception):  # It runs the object's own code.
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return dict(value._asdict())
        if hasattr(type(value), "__dataclass_fields__"):
            return {name: getattr(value, name, None) for name in type(value).__dataclass_fields__}
        return list(value) if isinstance(value, set | frozenset) else simplify(value)
    return None


class Remover:
    """Leaves out the keys that match, and cuts the texts out of the rest. What stays whole is not copied."""

    def __init__(self, names: Names, texts: Texts) -> None:
        self._names, self._texts = names, texts
        # By id, each object with what it has become. So a part that occurs twice is visited once.
        self._done: dict[int, tuple[Any, Any]] = {}

    def call(
        self, parameters: Parameters | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Arguments that follow a removed one are given by name, so that none appears in a wrong place."""
        positional: list[Any] = []
        later: dict[str, Any] = {}
        has_gap = False
        for name, value in named_arguments(parameters, args):
            if self._names.match(name):
                has_gap = True
            elif not has_gap:
                positional.append(self.value(value))
            elif f"*{name}" in (parameters or ())[-1:]:
                later.setdefault(str(name), []).append(self.value(value))
            elif name is not None:
                later[name] = self.value(value)
        return tuple(positional), {**later, **self.value(dict(kwargs))}

    def value(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            return self._texts.cut(value)
        if kind is int or kind is float:
            return HIDDEN if abs(value) < 10**100 and self._is_hidden_number(str(value)) else value
        if value is None or kind is bool:
            return value
        if id(value) not in self._done:
            # What an object that holds itself gets.
            self._done[id(value)] = value, HIDDEN
            if depth <= MAX_DEPTH:
                self._done[id(value)] = value, self._container(value, depth + 1)
        return self._done[id(value)][1]

    def _is_hidden_number(self, digits: str) -> bool:
        return len(digits) >= 6 and digits in self._texts.spellings

    def _container(self, value: Any, depth: int) -> Any:
        if isinstance(value, Mapping):
            kept = {
                self.value(key, depth) if type(key) is str else key: self.value(item, depth)
                for key, item in value.items()
                if not self._names.match(key)
            }
            is_whole = len(kept) == len(value) and _same(kept, value) and _same(kept.values(), value.values())
            return value if is_whole else kept
        if type(value) in (list, tuple):
            items = [self.value(item, depth) for item in value]
            return value if _same(items, value) else type(value)(items)
        # Nothing can be taken out of another object, and its plain form may show what its repr would not.
        plain = _opened(value)
        return value if self.value(plain, depth) is plain else HIDDEN

    def places(
        self, name: str | None, value: Any, place: Steps, outer: tuple[int, ...] = ()
    ) -> Iterator[tuple[Steps, str | None]]:
        """Where something is removed from a value with this name, and the nearest name of each place."""
        if self._names.match(name) or id(value) in outer or (shown := self.value(value)) is HIDDEN:
            yield place, name
        elif shown is value:
            return
        elif type(value) is dict and self._has_plain_keys(value):
            for key, item in value.items():
                yield from self.places(key, item, (*place, key), (*outer, id(value)))
        elif type(value) in (list, tuple):
            for index, item in enumerate(value):
                yield from self.places(name, item, (*place, str(index)), (*outer, id(value)))
        else:
            yield place, name

    def _has_plain_keys(self, value: dict[Any, Any]) -> bool:
        """A place is stored in plain text, so it must not spell out a secret."""
        return has_text_keys(value) and all(self._texts.cut(key) is key for key in value)


def _same(ones: Iterable[Any], others: Iterable[Any]) -> bool:
    return all(one is other for one, other in zip(ones, others, strict=True))
