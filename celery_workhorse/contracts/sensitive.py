"""Sensitive keys: how they are written, and how they travel with a call."""

import dataclasses
import functools
import re
from collections.abc import Iterable

from celery_workhorse.contracts.json_values import MAX_DEPTH
from celery_workhorse.contracts.pointers import Steps, pointer, split_pointer
from celery_workhorse.contracts.sensitive_names import DEFAULT_PATTERNS, Patterns, pattern_problem

Keys = frozenset[str]

# Each step of a key leads to the next steps, or to None where the key ends.
KeyTree = dict[str, "KeyTree | None"]

_BAD_ESCAPE = re.compile("~(?![01])")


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
    # Patterns for the names of arguments, and of keys at any depth. They hide a value only from observers.
    names: Patterns = frozenset()

    def __bool__(self) -> bool:
        """Whether a contract has marked a key."""
        return bool(self.payload or self.result or self.inherited)

    def __or__(self, other: "Sensitive") -> "Sensitive":
        if self.covers(other):
            return self
        if other.covers(self):
            return other
        return Sensitive(
            self.payload | other.payload,
            self.result | other.result,
            self.inherited | other.inherited,
            self.names | other.names,
        )

    def covers(self, other: "Sensitive") -> bool:
        return self is other or (
            self.payload >= other.payload
            and self.result >= other.result
            and self.inherited >= other.inherited
            and self.names >= other.names
        )

    def to_json(self) -> dict[str, list[str]]:
        """Without the default names, which a reader has already."""
        fields = {**vars(self), "names": self.names - DEFAULT_PATTERNS}
        return {name: sorted(keys) for name, keys in fields.items() if keys}

    @classmethod
    def from_json(cls, data: object) -> "Sensitive":
        """Raises ValueError. Fields that a later release may add are skipped."""
        if not isinstance(data, dict):
            raise ValueError("sensitive keys must be an object")
        lists = [data.get(name, []) for name in ("payload", "result", "inherited")]
        if not all(isinstance(keys, list) and not any(map(key_problem, keys)) for keys in lists):
            raise ValueError("sensitive keys must be lists of names or JSON Pointers")
        names = data.get("names", [])
        if not isinstance(names, list) or any(map(pattern_problem, names)):
            raise ValueError("sensitive names must be a list of patterns")
        return cls(*map(frozenset, [*lists, names]))


NOTHING = Sensitive()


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
