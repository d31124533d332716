"""How a call fitted its producer's function, and what another release's function lacks to take it.

A shape holds no value, and no name that is not in the producer's code.
"""

import functools
import inspect
from collections.abc import Collection, Iterator
from typing import NamedTuple

from celery_workhorse.contracts.function_signatures import Parts, from_text

# The header of a message, and the option of an embedded signature.
SHAPE = "workhorse_call"

# Stands for the keywords that went to the producer's **kwargs, which may be data.
OTHER_KEYWORDS = "**"

# What a function can lack. Operators read these after the word "needs".
KEYWORD = "parameter"
POSITIONAL = "positional parameter"
NOT_REQUIRED = "release without required parameter"
MODEL = "model for parameter"
CONTRACT = "contract for task"
KINDS = (KEYWORD, POSITIONAL, NOT_REQUIRED, MODEL, CONTRACT)

_LONGEST = 8192


class Shape(NamedTuple):
    """Each field is text, and empty where it does not apply. Lists have commas between their items."""

    # The function's parameters, as the lock file has them.
    parameters: str = ""
    # How many positional arguments the call has; several for a map. Empty until the call is complete.
    counts: str = ""
    keywords: str = ""
    # For each argument that ``pydantic=True`` parses, its name and a digest of its model.
    models: str = ""
    # A rollback changes the call and its version, and so outdates the shape.
    version: str = ""
    # Whether that version differs from the calls that the task took before it had a contract.
    needs_contract: str = ""

    def __str__(self) -> str:
        return ";".join(self).rstrip(";")


class Lack(NamedTuple):
    kind: str
    # With None, a function offers every one of the kind.
    name: str | None = None


def read(text: object, version: object) -> Shape | None:
    """None unless the text is a shape of a call in this version."""
    shape = _parse(text) if isinstance(text, str) and len(text) <= _LONGEST else None
    return shape if shape and shape.version == ("" if version is None else str(version)) else None


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Shape | None:
    try:
        shape = Shape(*text.split(";"))
        _parts(shape.parameters or "()")
        _counts(shape)
    except (TypeError, ValueError):
        return None
    return shape


@functools.lru_cache(maxsize=4096)
def _parts(parameters: str) -> Parts:
    return Parts(from_text(parameters))


def _counts(shape: Shape) -> list[int]:
    return [int(count) for count in items(shape.counts)]


def items(text: str) -> list[str]:
    return text.split(",") if text else []


@functools.lru_cache(maxsize=4096)
def of_call(function: Shape, counts: tuple[int, ...], keywords: tuple[object, ...]) -> str:
    """The header for a call. It has no parameters if the producer's own function does not take the call."""
    if function.parameters and counts:
        parts = _parts(function.parameters)
        names = {name if name in parts.keywords else OTHER_KEYWORDS for name in map(str, keywords)}
        if not any(_first_lack(parts, parts, count, names) for count in counts):
            return str(function._replace(counts=",".join(map(str, counts)), keywords=",".join(sorted(names))))
    return str(function._replace(parameters="", models="")) if function.needs_contract else ""


@functools.lru_cache(maxsize=4096)
def lack(parameters: str, shape: Shape, keywords: frozenset[str]) -> Lack | None:
    """Why a function with these parameters does not take the call as its producer meant it."""
    sent, own = _parts(shape.parameters), _parts(parameters)
    return next(filter(None, (_first_lack(sent, own, count, keywords) for count in _counts(shape))), None)


def _first_lack(sent: Parts, own: Parts, count: int, keywords: Collection[str]) -> Lack | None:
    by_keyword = {name for name in keywords if name in own.keywords}
    for index in range(min(count, max(len(own.positional), len(sent.positional)) + 1)):
        meant = sent.positional[index].name if index < len(sent.positional) else None
        if index >= len(own.positional):
            fits = own.rest is not None and meant not in own.named
        else:
            name = own.positional[index].name
            # A parameter that is only renamed gets the right value. One that has moved would not.
            is_moved = name != meant and (meant in own.named or name in sent.named)
            fits = not is_moved and name not in by_keyword
        if not fits:
            return Lack(POSITIONAL, _position(min(index, len(sent.positional)), meant))
    for name in sorted(set(keywords) - by_keyword):
        if name not in sent.keywords:
            if not own.options:
                return Lack(KEYWORD, "**kwargs")
        elif not own.options or name in own.named:
            return Lack(KEYWORD, name)
    given = by_keyword.union(parameter.name for parameter in own.positional[:count])
    return next((Lack(NOT_REQUIRED, name) for name in own.required if name not in given), None)


def _position(index: int, name: str | None) -> str:
    return f"{index + 1} ({name or '*args'})"


def offered(function: Shape) -> Iterator[Lack]:
    """What the function has, unless it is among ``exceptions``."""
    own = _parts(function.parameters)
    yield from [Lack(KEYWORD)] if own.options else (Lack(KEYWORD, name) for name in own.keywords)
    yield from (Lack(POSITIONAL, _position(index, one.name)) for index, one in enumerate(own.positional))
    yield from [Lack(POSITIONAL, _position(len(own.positional), None))] if own.rest else ()
    yield from (Lack(MODEL, model) for model in items(function.models))
    yield Lack(NOT_REQUIRED)


def exceptions(function: Shape) -> Iterator[Lack]:
    own = _parts(function.parameters)
    yield from (Lack(NOT_REQUIRED, name) for name in own.required)
    yield from (Lack(KEYWORD, p.name) for p in own.positional if p.kind is inspect.Parameter.POSITIONAL_ONLY)


def would_raise(parameters: str, shape: Shape, keywords: frozenset[str]) -> bool:
    """Whether Python itself refuses the call. If not, the function may get its values in the wrong places."""
    own = _parts(parameters)
    return any(_first_lack(own, own, count, keywords) for count in _counts(shape))
