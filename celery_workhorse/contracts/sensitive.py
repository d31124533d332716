"""Sensitive keys, and their removal from a value."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from celery_workhorse.contracts.binding import Parameters
from celery_workhorse.contracts.json_values import MAX_DEPTH, NotJSON, has_text_keys, key_text, simplify
from celery_workhorse.contracts.pointers import Steps, pointer, split_pointer

Keys = frozenset[str]

# Each step of a key leads to the next steps, or to None where the key ends.
KeyTree = dict[str, "KeyTree | None"]

_BAD_ESCAPE = re.compile("~(?![01])")
_OPENS_AS_JSON = re.compile(r'\ufeff?\s*[{\["]')
_HIDDEN = object()


def key_problem(key: object) -> str | None:
    if not isinstance(key, str) or not key:
        return "a key must be a string that is not empty"
    if key.startswith("/") and _BAD_ESCAPE.search(key):
        return "in a JSON Pointer, write ~ as ~0 and / as ~1"
    if key.startswith("/") and key.count("/") > MAX_DEPTH:
        return f"a JSON Pointer has at most {MAX_DEPTH} steps"
    return None


def as_pointer(key: str) -> str:
    return key if key.startswith("/") else pointer([key])


def in_each_item(keys: Iterable[str]) -> Keys:
    """The keys, for a list of the values that they were written for."""
    return frozenset(deeper for key in keys if not key_problem(deeper := "/*" + as_pointer(key)))


@dataclasses.dataclass(frozen=True)
class Sensitive:
    payload: Keys = frozenset()
    result: Keys = frozenset()
    # Keys of another task's result that has become an argument, alone or in a chord's list.
    inherited: Keys = frozenset()

    def __bool__(self) -> bool:
        return bool(self.payload or self.result or self.inherited)

    def __or__(self, other: "Sensitive") -> "Sensitive":
        if self.covers(other):
            return self
        return Sensitive(
            self.payload | other.payload, self.result | other.result, self.inherited | other.inherited
        )

    def covers(self, other: "Sensitive") -> bool:
        return self is other or (
            self.payload >= other.payload
            and self.result >= other.result
            and self.inherited >= other.inherited
        )

    def to_json(self) -> dict[str, list[str]]:
        return {
            name: sorted(keys) for name in ("payload", "result", "inherited") if (keys := getattr(self, name))
        }

    @classmethod
    def from_json(cls, data: object) -> "Sensitive":
        """Raises ValueError. Fields that a later release may add are skipped."""
        if not isinstance(data, dict):
            raise ValueError("sensitive keys must be an object")
        lists = [data.get(name, []) for name in ("payload", "result", "inherited")]
        if not all(isinstance(keys, list) and not any(map(key_problem, keys)) for keys in lists):
            raise ValueError("sensitive keys must be lists of names or JSON Pointers")
        return cls(*map(frozenset, lists))

    def redact_result(self, result: Any) -> Any:
        return remove(self.result, result)

    def redact_progress(self, meta: Any) -> Any:
        """What a task reports about itself may be built from its payload as well as from its result."""
        return remove(self.payload | self.result | self.inherited, meta)

    def redact_call(
        self, parameters: Parameters | None, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """Arguments that follow a removed one are given by name, so that none appears in a wrong place."""
        if self.inherited:
            args = [_remove_inherited(self.inherited, value) for value in args]
            kwargs = {name: _remove_inherited(self.inherited, value) for name, value in kwargs.items()}
        if not self.payload:
            return args, kwargs
        kwargs = remove(self.payload, kwargs, any_text=True)
        if not args:
            return args, kwargs
        # An argument without a name could be any of the keys, so it is left out.
        named = dict(zip(parameters or (), args, strict=False))
        rest = next((name for name in named if name.startswith("*")), None)
        if rest is not None:
            del named[rest]
            named[rest[1:]] = list(args[len(named) :])
        shown = remove(self.payload, named, any_text=True)
        positional: list[Any] = []
        for name in named:
            if name not in shown:
                break
            value = shown.pop(name)
            positional.extend(value if f"*{name}" == rest else [value])
        return tuple(positional), {**shown, **kwargs}


NOTHING = Sensitive()


def remove(keys: Keys, value: Any, *, any_text: bool = False) -> Any:
    """The value without the keys. It is not changed, and shares with the answer whatever stays whole.

    A key cannot be cut out of a string, so a string that holds one is removed whole. With ``any_text``,
    so is every string that a pointer leads into by name. That is too much for a result, which callers use.
    """
    if not keys:
        return value
    pruned = _prune(value, [key_tree(keys)], any_text, named=False)
    return None if pruned is _HIDDEN else pruned


def _remove_inherited(keys: Keys, value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        return None
    value = remove(keys, value)
    if isinstance(value, list | tuple):
        return [_remove_inherited(keys, item, depth + 1) for item in value]
    return value


def covers(keys: Keys, path: Steps) -> bool:
    """Whether the keys remove everything at the path."""
    trees = [key_tree(keys)]
    for step in path:
        below = [tree[key] for tree in trees for key in {step, "*"} & tree.keys()]
        if None in below:
            return True
        trees = [tree for tree in below if tree is not None]
    return False


@functools.lru_cache(maxsize=1024)
def key_tree(keys: Keys) -> KeyTree:
    root: KeyTree = {}
    for key in keys:
        *steps, last = split_pointer(as_pointer(key))
        node: KeyTree | None = root
        for step in steps:
            node = None if node is None else node.setdefault(step, {})
        if node is not None:
            node[last] = None
    return root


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
