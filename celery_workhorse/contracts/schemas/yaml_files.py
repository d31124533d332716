"""YAML as JSON values, by the rules of YAML 1.2, which OpenAPI and JSON Schema tools follow.

PyYAML's own loaders follow YAML 1.1, where ``on`` and ``no`` are booleans and ``2024-01-31`` is a date.
ruamel.yaml would change stored bundles: it reads ``2024_01`` as a number, and merges keys in another order.
Its Python parser also refuses a tab after a colon, and its C parser crashes on deep nesting.
"""

import re
from collections.abc import Callable
from typing import Any

import yaml

from celery_workhorse.contracts.files import without_repeated_keys
from celery_workhorse.contracts.schemas.limits import MAX_ALIASED_VALUES

_TAG = "tag:yaml.org,2002:"
_SCALARS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": ("~|null|Null|NULL|", lambda _: None),
    "bool": ("true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    "int": ("[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+", lambda text: int(text, 0 if text[1:2].isalpha() else 10)),
    "float": (
        r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
        lambda text: float(text.replace(".", "") if text[-1:].isalpha() else text),
    ),
    "merge": ("<<", str),
}
_TEXT_TAGS = {"str", "timestamp", "binary"}


class _Composer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """Builds nodes in Python, because deep nesting overflows the stack of the C composer."""

    def __init__(self, content: bytes) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(content)
        self.check_event, self.get_event = parser.check_event, parser.get_event
        self.peek_event = parser.peek_event


for _name, (_pattern, _) in _SCALARS.items():
    _Composer.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(content: bytes) -> Any:
    """Raises ValueError or RecursionError. The values of an anchor and its aliases are one object."""
    try:
        root = _Composer(content).get_single_node()
    except yaml.MarkedYAMLError as error:
        place = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(", ".join(filter(None, [error.context, error.problem])) + place) from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    return None if root is None else _Values().of(root)


class _Values:
    def __init__(self) -> None:
        # Each node's value, and how many values that is when its aliases are written out.
        self._done: dict[yaml.Node, tuple[Any, int]] = {}
        self._started: set[yaml.Node] = set()
        self._count = 0
        self._aliased = 0

    def of(self, node: yaml.Node) -> Any:
        if node in self._done:
            value, count = self._done[node]
            self._count += count
            self._aliased += count
            if self._aliased > MAX_ALIASED_VALUES:
                raise _error(node, f"its aliases repeat more than {MAX_ALIASED_VALUES:,} values; use $ref")
            return value
        if node in self._started:
            raise _error(node, "an anchor contains its own alias; use $ref")
        self._started.add(node)
        before = self._count
        self._count += 1
        value = self._convert(node)
        self._done[node] = value, self._count - before
        return value

    def _convert(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.of(item) for item in node.value]
        tag = node.tag.removeprefix(_TAG)
        if tag in _SCALARS:
            return _SCALARS[tag][1](node.value)
        if tag not in _TEXT_TAGS:
            raise _error(node, f"the tag {tag!r} has no meaning in JSON")
        return node.value

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        pairs = []
        merged: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error(key, "a key must be text or a number")
            value = self.of(item)
            if key.tag != _TAG + "merge":
                # As it is written: the key 200 is "200".
                pairs.append((key.value, value))
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise _error(key, "<< takes a mapping or a list of them")
                merged.update({name: source[name] for name in source if name not in merged})
        try:
            return {**merged, **without_repeated_keys(pairs)}
        except ValueError as error:
            raise _error(node, str(error)) from None


def _error(node: yaml.Node, reason: str) -> ValueError:
    return ValueError(f"{reason} (line {node.start_mark.line + 1})")
