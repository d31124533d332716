"""A function's parameters as one line of text, and the changes to them that break an earlier call."""

import inspect
from collections.abc import Iterator
from inspect import Parameter, Signature

from celery_workhorse.contracts.schemas.compiled import CompiledSchema

_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class _AnyDefault:
    def __repr__(self) -> str:
        return "..."


def as_text(signature: Signature) -> str:
    """As in ``(to, copies=..., **options)``. A default's value is left out: it may be a secret."""
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _AnyDefault())
        for p in signature.parameters.values()
    ]
    return str(Signature(bare))


def from_text(text: str) -> Signature:
    """Raises ``ValueError`` for a text that ``as_text`` did not write."""
    parameters: list[Parameter] = []
    kind: inspect._ParameterKind = Parameter.POSITIONAL_OR_KEYWORD
    for word in filter(None, text[1:-1].split(", ")):
        if word == "/":
            parameters = [p.replace(kind=Parameter.POSITIONAL_ONLY) for p in parameters]
        elif word.startswith("**"):
            parameters.append(Parameter(word[2:] or word, Parameter.VAR_KEYWORD))
        elif word.startswith("*"):
            kind = Parameter.KEYWORD_ONLY
            parameters += [Parameter(word[1:], Parameter.VAR_POSITIONAL)] if word[1:] else []
        else:
            default = _AnyDefault() if word.endswith("=...") else Parameter.empty
            parameters.append(Parameter(word.removesuffix("=...") or word, kind, default=default))
    signature = Signature(parameters)
    if str(signature) != text:
        raise ValueError(f"{text!r} is not a list of parameters")
    return signature


class Parts:
    def __init__(self, signature: Signature) -> None:
        every = signature.parameters.values()
        self.positional = [p for p in every if p.kind in _BY_POSITION]
        self.keywords = [p.name for p in every if p.kind in _BY_KEYWORD]
        self.named = {p.name: p for p in every if p.kind in (*_BY_POSITION, *_BY_KEYWORD)}
        self.required = [name for name, p in self.named.items() if p.default is p.empty]
        self.rest = next((p.name for p in every if p.kind is p.VAR_POSITIONAL), None)
        self.options = next((p.name for p in every if p.kind is p.VAR_KEYWORD), None)


def breaking_changes(before: Signature, after: Signature) -> list[str]:
    """Why a call that fitted ``before`` may fail, or give a value to another parameter."""
    return list(dict.fromkeys(_breaking_changes(Parts(before), Parts(after))))


def successors(before: Signature, after: Signature) -> list[tuple[str, str]]:
    """Pairs of an old parameter and a new one that gets values which the old one got."""
    old, new = Parts(before), Parts(after)
    renamed = {was: name for name, was in _renamed(old, new).items()}
    pairs = [(name, name if name in new.named else renamed.get(name, new.options)) for name in old.named]
    pairs += [(old.options, name) for name in new.keywords if old.options and name not in old.named]
    every = [*pairs, (old.rest, new.rest), (old.options, new.options)]
    return [(was, name) for was, name in every if was and name]


def _renamed(old: Parts, new: Parts) -> dict[str, str]:
    """Callers never saw the name of a positional-only parameter, so it may change."""
    return {
        successor.name: parameter.name
        for parameter, successor in zip(old.positional, new.positional, strict=False)
        if parameter.kind is parameter.POSITIONAL_ONLY
        and parameter.name not in new.named
        and successor.name not in old.named
    }


def _breaking_changes(old: Parts, new: Parts) -> Iterator[str]:
    renamed = _renamed(old, new)
    places = {renamed.get(p.name, p.name): index for index, p in enumerate(new.positional)}
    for index, parameter in enumerate(old.positional):
        name = parameter.name
        if name in places:
            if places[name] != index:
                yield f"{name!r} has moved from position {index + 1} to {places[name] + 1}"
        elif name in new.named:
            yield f"{name!r} can no longer be given by position"
        elif index < len(new.positional) or not new.rest:
            yield f"{name!r} is gone"
    for name in old.keywords:
        if name in new.named and name not in new.keywords:
            yield f"{name!r} can no longer be given by keyword"
        elif name not in new.named and not new.options:
            yield f"{name!r} is gone"
    for name in new.required:
        if renamed.get(name, name) not in old.required:
            yield f"{name!r} has lost its default" if name in old.named else f"{name!r} is new and required"
    for parameter in new.positional[: len(old.positional)]:
        if old.options and parameter.name in new.keywords and parameter.name not in old.keywords:
            yield f"{parameter.name!r} could now clash with a keyword in **{old.options}"
    if old.rest and not new.rest:
        yield f"*{old.rest} is gone"
    elif old.rest and len(new.positional) > len(old.positional):
        yield f"{new.positional[len(old.positional)].name!r} would take a value from *{old.rest}"
    if old.options and not new.options:
        yield f"**{old.options} is gone"


def breaking_changes_by_name(
    before: Signature, after: Signature, schema: CompiledSchema | None
) -> Iterator[str]:
    """The same for a task with a contract, whose calls are bound by name and have met ``schema``."""
    old, new = Parts(before), Parts(after)
    schema = schema or CompiledSchema.of(True)
    for name in (*old.named, *filter(None, [old.rest])):
        if not (name in new.named or name == new.rest or new.options or schema.forbids_key(name)):
            yield f"{name!r} is gone"
    for name in new.required:
        if name not in old.required and name not in schema.names_under("required"):
            yield f"{name!r} has lost its default" if name in old.named else f"{name!r} is new and required"
    if old.options and not new.options and not schema.is_closed:
        yield f"**{old.options} is gone"
