"""Where the values are that redaction would remove, and putting other values in those places."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import Parameters
from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.json_values import MAX_DEPTH, NotJSON, has_text_keys, key_text, simplify
from celery_workhorse.contracts.pointers import Steps, pointer
from celery_workhorse.contracts.redaction.by_key import text_holds_key
from celery_workhorse.contracts.redaction.by_name import named_arguments
from celery_workhorse.contracts.redaction.calls import (
    HeaderResolver,
    for_own_arguments,
    map_target_headers,
    named_secrets,
    remover_of,
)
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive import Keys, KeyTree, Sensitive, key_tree


def parts_of(call: Call) -> dict[str, Any]:
    """The value in which a call's places start."""
    return {"args": call.args, "kwargs": call.kwargs, "original": call.original}


def in_call(call: Call, supplied: signatures.Supplied, resolve: HeaderResolver) -> list[Steps]:
    """Positional arguments count from the end, because Celery puts a parent's result in front of them."""
    headers, args, kwargs = call.contract_headers, call.args, call.kwargs
    if supplied != 0:
        headers = for_own_arguments(headers, len(args), supplied)
    found = by_names(call._replace(contract_headers=headers), resolve)
    if headers.task in signatures.MAPS:
        _in_map(resolve(signatures.headers_of(signatures.map_target(kwargs))), call, found)
    sensitive = headers.sensitive
    if not (sensitive.payload or sensitive.inherited):
        return found
    if args:
        places = [("args", str(index)) for index in range(-len(args), 0)]
        _in_positional(sensitive, headers.parameters, args, places, found)
    if kwargs:
        _in_named(sensitive, kwargs, ("kwargs",), found)
    if isinstance(call.original, dict) and "payload" in call.original:
        _in_named(sensitive, call.original["payload"], ("original", "payload"), found)
    return found


def by_names(call: Call, resolve: HeaderResolver) -> list[Steps]:
    """The places of the values that are secret by their names, and of the strings that quote one."""
    headers, args, kwargs = call.contract_headers, call.args, call.kwargs
    original = call.original.get("payload") if isinstance(call.original, dict) else None
    secrets = named_secrets(headers, args, kwargs, resolve)
    if original:
        secrets += named_secrets(headers, (), original)
    if not secrets:
        return []
    values: list[tuple[str | None, Any, Steps]] = []
    if headers.task in signatures.MAPS:
        headers = map_target_headers(headers, kwargs, resolve)
        for index, item in enumerate(signatures.mapped_calls(call.contract_headers.task, kwargs)):
            for position, (name, value) in enumerate(named_arguments(headers.positional_names, item)):
                inner = () if call.contract_headers.task == "celery.map" else (str(position),)
                values.append((name, value, ("kwargs", "it", str(index), *inner)))
    else:
        for index, (name, value) in enumerate(named_arguments(headers.positional_names, args), -len(args)):
            values.append((name, value, ("args", str(index))))
        values += [(name, value, ("kwargs", name)) for name, value in kwargs.items()]
        if original:
            values.append((None, original, ("original", "payload")))
    remover = remover_of(headers, secrets)
    return [place for value in values for place, _ in remover.places(*value)]


def whole_arguments(call: Call) -> list[tuple[Any, str]] | None:
    """A quick ``in_call`` for the usual complete call, whose sensitive keys are all names of arguments.

    Gives each one's index in ``args`` or name in ``kwargs``, with its pointer. None for any other call.
    """
    headers, count = call.contract_headers, len(call.args)
    if headers.sensitive.inherited or call.original is not None or headers.task in signatures.MAPS:
        return None
    places = _whole_arguments(headers.sensitive.payload, headers.parameters, count)
    if places is None:
        return None
    kwargs = call.kwargs
    if len(places) == 1 and places[0][0] in kwargs:
        return places
    return [place for place in places if type(place[0]) is int or place[0] in kwargs]


@functools.lru_cache(maxsize=1024)
def _whole_arguments(keys: Keys, parameters: Parameters | None, count: int) -> list[tuple[Any, str]] | None:
    tree, names = key_tree(keys), (parameters or ())[:count]
    if "*" in tree or any(tree.values()) or len(names) < count or any(one.startswith("*") for one in names):
        return None
    positional = [(index, f"/args/{index}") for index, name in enumerate(names, -count) if name in tree]
    return [*positional, *((name, pointer(["kwargs", name])) for name in tree)]


def in_result(keys: Keys, result: Any) -> list[Steps]:
    """The places in ``{"result": result}``, as the task that gets the result would find them."""
    found: list[Steps] = []
    if keys:
        _in_inherited(keys, result, ("result",), found)
    return found


def _in_map(target: ContractHeaders, call: Call, found: list[Steps]) -> None:
    sensitive = target.sensitive
    for index, item in enumerate(call.kwargs["it"] if sensitive.payload or sensitive.inherited else ()):
        place = ("kwargs", "it", str(index))
        if call.contract_headers.task == "celery.map":
            _in_positional(sensitive, target.parameters, [item], [place], found)
        elif type(item) in (list, tuple):
            places = [(*place, str(position)) for position in range(len(item))]
            _in_positional(sensitive, target.parameters, item, places, found)
        else:
            found.append(place)


def _in_positional(
    sensitive: Sensitive,
    parameters: Parameters | None,
    args: Sequence[Any],
    places: Sequence[Steps],
    found: list[Steps],
) -> None:
    names = parameters or ()
    rest = len(names) - 1 if names and names[-1].startswith("*") else len(args)
    for index, (value, place) in enumerate(zip(args, places, strict=True)):
        if sensitive.inherited:
            _in_inherited(sensitive.inherited, value, place, found)
        if not sensitive.payload:
            continue
        trees = [key_tree(sensitive.payload)]
        if index >= rest:
            _follow((names[-1][1:], str(index - rest)), value, trees, True, False, place, found)
        elif index < len(names):
            _follow((names[index],), value, trees, True, False, place, found)
        else:
            # An argument without a name could be any of the keys.
            found.append(place)


def _in_named(sensitive: Sensitive, payload: Any, place: Steps, found: list[Steps]) -> None:
    if sensitive.payload:
        _find(payload, [key_tree(sensitive.payload)], True, False, place, found)
    if sensitive.inherited and isinstance(payload, dict):
        for name, value in payload.items():
            _in_inherited(sensitive.inherited, value, (*place, name), found)


def _in_inherited(keys: Keys, value: Any, place: Steps, found: list[Steps]) -> None:
    if len(place) > MAX_DEPTH:
        found.append(place)
        return
    _find(value, [key_tree(keys)], False, False, place, found)
    if isinstance(value, list | tuple):
        inside: list[Steps] = []
        for index, item in enumerate(value):
            _in_inherited(keys, item, (*place, str(index)), inside)
        found += inside if type(value) in (list, tuple) else [place][: len(inside)]


def _find(
    value: Any, trees: list[KeyTree], any_text: bool, named: bool, place: Steps, found: list[Steps]
) -> None:
    """Finds what ``by_key.remove`` removes. Its arguments are explained there."""
    kind = type(value)
    if value is None or kind in (int, float, bool):
        return
    if kind is dict and has_text_keys(value):
        is_direct = len(trees) == 1 and "*" not in trees[0]
        for name in [name for name in trees[0] if name in value] if is_direct else value:
            _follow((name,), value[name], trees, any_text, named, (*place, name), found)
    elif kind is list or kind is tuple:
        for index, item in enumerate(value):
            _follow((str(index),), item, trees, any_text, named, (*place, str(index)), found)
    elif kind is str:
        if (named and any_text) or text_holds_key(value, trees, named):
            found.append(place)
    elif _holds_key(value, trees, any_text, named):
        # An object that a serializer rebuilds cannot have a part taken out.
        found.append(place)


def _holds_key(value: Any, trees: list[KeyTree], any_text: bool, named: bool) -> bool:
    inside: list[Steps] = []
    try:
        plain = value if type(value) is dict else simplify(value)
        if type(plain) is dict:
            for key, item in plain.items():
                _follow((key_text(key),), item, trees, any_text, named, (), inside)
        else:
            _find(plain, trees, any_text, named, (), inside)
    except NotJSON:
        return True
    return bool(inside)


def _follow(
    steps: Steps,
    item: Any,
    trees: list[KeyTree],
    any_text: bool,
    named: bool,
    place: Steps,
    found: list[Steps],
) -> None:
    for name in steps:
        below = []
        for tree in trees:
            for step in (name,) if name == "*" else (name, "*"):
                if step in tree:
                    subtree = tree[step]
                    if subtree is None:
                        found.append(place)
                        return
                    below.append(subtree)
                    named = named or step != "*"
        if not below:
            return
        trees = below
    _find(item, trees, any_text, named, place, found)


def value_at(value: Any, place: Steps) -> Any:
    """Raises LookupError if the value has no such place."""
    for step in place:
        value = value[_index(value, step)]
    return value


def outermost(places: Iterable[Steps]) -> list[Steps]:
    """Each place once, and none that lies inside another."""
    kept: list[Steps] = []
    for place in sorted(places):
        if not kept or place[: len(kept[-1])] != kept[-1]:
            kept.append(place)
    return kept


def replace_at(
    value: Any, places: Sequence[Steps], change: Callable[[Steps, Any], Any], depth: int = 0
) -> Any:
    """A copy in which ``change`` has replaced the value at each place, the outer ones first.

    The copy shares whatever stays whole. Raises LookupError if the value lacks one of the places.
    """
    by_step: dict[str, list[Steps]] = {}
    for place in places:
        if len(place) == depth:
            value = change(place, value)
        else:
            by_step.setdefault(place[depth], []).append(place)
    if not by_step:
        return value
    if not isinstance(value, dict | list | tuple):
        raise LookupError
    copy: Any = dict(value) if isinstance(value, dict) else list(value)
    for step, below in by_step.items():
        index = _index(copy, step)
        copy[index] = replace_at(copy[index], below, change, depth + 1)
    return tuple(copy) if type(value) is tuple else copy


def _index(container: Any, step: str) -> Any:
    if isinstance(container, Mapping):
        return step
    if isinstance(container, list | tuple) and len(step) < 20 and step.removeprefix("-").isdecimal():
        return int(step)
    raise LookupError
