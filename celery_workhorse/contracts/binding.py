"""From a call's arguments to a payload, and from a payload to a call of today's function."""

import copy
import inspect
import keyword
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

Payload = dict[str, Any]

# The names of the positional arguments, in order. A last one that starts with * takes the rest, as a list.
Parameters = tuple[str, ...]


class BindingError(Exception):
    """The text says why, and quotes no value."""


def are_parameters(names: object) -> bool:
    return (
        isinstance(names, list | tuple)
        and all(isinstance(name, str) for name in names)
        and not any(name.startswith("*") for name in names[:-1])
        and len({name.removeprefix("*") for name in names}) == len(names)
    )


def bind(parameters: Parameters | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Payload:
    if not args:
        return dict(kwargs)
    if parameters is None:
        raise BindingError(
            "it has positional arguments, and nothing says what this version calls them. "
            "Give the version parameters=[...], or pass them by keyword"
        )
    payload = dict(zip(parameters, args, strict=False))
    if parameters and parameters[-1].startswith("*"):
        if len(args) >= len(parameters):
            del payload[parameters[-1]]
            payload[parameters[-1][1:]] = list(args[len(parameters) - 1 :])
    elif len(args) > len(parameters):
        raise BindingError(
            f"it has {len(args)} positional arguments, and this version takes {len(parameters)}"
        )
    if not payload.keys().isdisjoint(kwargs):
        twice = next(name for name in payload if name in kwargs)
        raise BindingError(f"the argument {twice!r} is given both by position and by keyword")
    payload.update(kwargs)
    return payload


class Function:
    """What a task's function takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        every = inspect.signature(function).parameters.values()
        self._positional = [p for p in every if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._positional_only = sum(p.kind is p.POSITIONAL_ONLY for p in every)
        self.rest = next((p.name for p in every if p.kind is p.VAR_POSITIONAL), None)
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        outermost = inspect.signature(function, follow_wrapped=False).parameters.values()
        self._decorator_takes_keywords = any(p.kind is not p.VAR_POSITIONAL for p in outermost)
        self._prefers_keywords = False
        self.names = frozenset(p.name for p in every if p.kind is not p.VAR_KEYWORD)
        self.passes_through = self.names == {self.rest} and self.takes_any
        self.required = self.names.intersection(p.name for p in every if p.default is p.empty) - {self.rest}
        self.parameters: Parameters = (
            *(p.name for p in self._positional),
            *([f"*{self.rest}"] if self.rest else []),
        )

    def called_with(self, parameters: Parameters) -> "Function":
        """The function as its callers see it, when a decorator supplies its other arguments."""
        named = [name for name in parameters if not name.startswith("*")]
        seen = copy.copy(self)
        if self.passes_through:
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            if not all(name.isidentifier() and not keyword.iskeyword(name) for name in named):
                return self
            seen._positional = [inspect.Parameter(name, kind) for name in named]
            seen.rest = parameters[-1][1:] if len(named) < len(parameters) else self.rest
        else:
            first = next(
                (i for i, p in enumerate(self._positional) if p.name in named), len(self._positional)
            )
            seen._positional = [
                p
                for i, p in enumerate(self._positional)
                if p.name in named or (i > first and p.default is not p.empty)
            ]
            if len(seen._positional) == len(self._positional):
                return self
            seen._positional_only = sum(p.kind is p.POSITIONAL_ONLY for p in seen._positional)
        # A decorator may supply its arguments by keyword, and then the callers' must not take their places.
        # With a *name they may take those places in any case.
        seen._prefers_keywords = self._decorator_takes_keywords and len(named) == len(parameters)
        seen.parameters = (*(p.name for p in seen._positional), *([f"*{seen.rest}"] if seen.rest else []))
        return seen

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def call_problem(
        self, payload: Payload, nameable: Collection[str], pending: Collection[str] = ()
    ) -> str | None:
        """Why the function cannot be called with it. A key that is not ``nameable`` may be data."""
        if not self.required <= payload.keys() and (missing := self.required.difference(payload, pending)):
            return f"the function needs the argument {min(missing)!r}"
        if not (self.takes_any or payload.keys() <= self.names):
            known = [name for name in payload if name not in self.names and name in nameable]
            return "the function does not take " + (repr(known[0]) if known else "one of its keys")
        if self.rest in payload and not isinstance(payload[self.rest], list | tuple):
            return f"{self.rest!r} stands for *{self.rest}, so it must be a list"
        return None

    def arrange(self, payload: Payload, by_position: Collection[str]) -> tuple[list[Any], Payload]:
        """Arguments for the function. Those named in ``by_position`` stay positional where they can."""
        kwargs = dict(payload)
        rest = kwargs.pop(self.rest, ()) if self.rest else ()
        if not (by_position or rest or self._positional_only):
            return [], kwargs
        forced = wanted = 0
        for count, parameter in enumerate(self._positional, 1):
            if rest or (count <= self._positional_only and parameter.name in kwargs):
                forced = wanted = count
            elif parameter.name in by_position and not self._prefers_keywords:
                wanted = count
        args = []
        for index, parameter in enumerate(self._positional[:wanted]):
            if parameter.name in kwargs:
                args.append(kwargs.pop(parameter.name))
            elif index < forced and parameter.default is not parameter.empty:
                args.append(parameter.default)
            else:
                break
        return [*args, *rest], kwargs
