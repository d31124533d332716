"""Removing the keys that a contract marks from a call or a result."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from celery_workhorse.contracts.binding import Parameters
from celery_workhorse.contracts.json_values import MAX_DEPTH, NotJSON, has_text_keys, key_text, simplify
from celery_workhorse.contracts.sensitive import Keys, KeyTree, Sensitive, key_tree

_OPENS_AS_JSON = re.compile(r'\ufeff?\s*[{\["]')
_HIDDEN = object()


def remove_from_result(sensitive: Sensitive, result: Any) -> Any:
    return remove(sensitive.result, result)


def remove_from_progress(sensitive: Sensitive, meta: Any) -> Any:
    """What a task reports about itself may be built from its payload as well as from its result."""
    return remove(sensitive.payload | sensitive.result | sensitive.inherited, meta)


def remove_from_call(
    sensitive: Sensitive, parameters: Parameters | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Arguments that follow a removed one are given by name, so that none appears in a wrong place."""
    if sensitive.inherited:
        args = [remove_inherited(sensitive.inherited, value) for value in args]
        kwargs = {name: remove_inherited(sensitive.inherited, value) for name, value in kwargs.items()}
    if not sensitive.payload:
        return args, kwargs
    kwargs = remove(sensitive.payload, kwargs, any_text=True)
    if not args:
        return args, kwargs
    # An argument without a name could be any of the keys, so it is left out.
    named = dict(zip(parameters or (), args, strict=False))
    rest = next((name for name in named if name.startswith("*")), None)
    if rest is not None:
        del named[rest]
        named[rest[1:]] = list(args[len(named) :])
    shown = remove(sensitive.payload, named, any_text=True)
    positional: list[Any] = []
    for name in named:
        if name not in shown:
            break
        value = shown.pop(name)
        positional.extend(value if f"*{name}" == rest else [value])
    return tuple(positional), {**shown, **kwargs}


def remove(keys: Keys, value: Any, *, any_text: bool = False) -> Any:
    """The value without the keys. It is not changed, and shares with the answer whatever stays whole.

    A key cannot be cut out of a string, so a string that holds one is removed whole. With ``any_text``,
    so is every string that a pointer leads into by name. That is too much for a result, which callers use.
    """
    if not keys:
        return value
    pruned = _prune(value, [key_tree(keys)], any_text, named=False)
    return None if pruned is _HIDDEN else pruned


def remove_inherited(keys: Keys, value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        return None
    value = remove(keys, value)
    if isinstance(value, list | tuple):
        return [remove_inherited(keys, item, depth + 1) for item in value]
    return value


def _prune(value: Any, trees: list[KeyTree], any_text: bool, *, named: bool) -> Any:
    """``named``: a key has led here by a name or an index, and not by ``*`` alone."""
    kind = type(value)
    if value is None or kind in (int, float, bool):
        return value
    try:
        if kind is dict:
            if len(trees) == 1 and "*" not in trees[0] and has_text_keys(value):
                return _prune_named(value, trees[0], any_text)
            pairs = (
                (key, _follow(key_text(key), item, trees, any_text, named)) for key, item in value.items()
            )
            return {key: item for key, item in pairs if item is not _HIDDEN}
        if kind is list or kind is tuple:
            items = (_follow(str(index), item, trees, any_text, named) for index, item in enumerate(value))
            return kind(item for item in items if item is not _HIDDEN)
        plain = value if kind is str else simplify(value)
    except NotJSON:
        # There is no telling what it holds, and its repr may show all of it.
        return _HIDDEN
    if isinstance(plain, str):
        return _HIDDEN if (named and any_text) or text_holds_key(plain, trees, named) else value
    return _prune(plain, trees, any_text, named=named) if isinstance(plain, dict | list | tuple) else value


def text_holds_key(text: str, trees: list[KeyTree], named: bool) -> bool:
    if named and any(step in text for tree in trees for step in tree if step != "*" and not step.isdecimal()):
        return True
    if not _OPENS_AS_JSON.match(text):
        return False
    try:
        # Constants as text, since NaN is not equal to itself.
        parsed = json.loads(text.lstrip("\ufeff"), parse_constant=str)
    except ValueError:
        return False
    except RecursionError:
        return True
    return bool(_prune(parsed, trees, False, named=named) != parsed)


def _prune_named(value: dict[str, Any], tree: KeyTree, any_text: bool) -> dict[str, Any]:
    """The usual case, in which the keys can be looked up."""
    kept = dict(value)
    for name, below in tree.items():
        if name in kept:
            kept[name] = _HIDDEN if below is None else _prune(kept[name], [below], any_text, named=True)
            if kept[name] is _HIDDEN:
                del kept[name]
    return kept


def _follow(name: str, item: Any, trees: list[KeyTree], any_text: bool, named: bool) -> Any:
    below = []
    for tree in trees:
        for step in {name, "*"} & tree.keys():
            subtree = tree[step]
            if subtree is None:
                return _HIDDEN
            below.append(subtree)
            named = named or step != "*"
    return _prune(item, below, any_text, named=named) if below else item
