"""Where Kombu keeps a broker's messages in Redis, and in what form."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from celery_workhorse.operations.errors import BadRequest, NotFound

_BINDINGS = "_kombu.binding."

# Followed by a queue's name. It holds the batch that an import has taken from that queue.
_BATCH = "_workhorse.import."

# The exchanges of remote control and events, whose queues hold no tasks.
_NOT_FOR_TASKS = re.compile(r".*\.pidbox|celeryev")

_OPTIONS_HINT = "with --transport-options, or in the app's broker_transport_options"


class Binding(NamedTuple):
    routing_key: str
    pattern: str
    queue: str


class Layout:
    """``channel`` is Kombu's, and has the transport options other than ``global_keyprefix``."""

    def __init__(self, channel: Any, client: Any, prefix: str) -> None:
        if not (channel.sep and isinstance(channel.sep, str)):
            raise BadRequest("The transport option sep must be a string that is not empty.")
        self._channel = channel
        self._client = client
        self._prefix = prefix
        self.unacked_key = prefix + channel.unacked_key
        self.unacked_index_key = prefix + channel.unacked_index_key
        self._bindings = self._read_bindings()

    def batch_key(self, queue: str) -> str:
        return self._prefix + _BATCH + queue

    def list_key(self, queue: str, priority: object = 0) -> str:
        steps = self._channel.priority_steps
        step = max((step for step in steps if isinstance(priority, int) and step <= priority), default=0)
        return self._prefix + queue + (f"{self._channel.sep}{step}" if step else "")

    def queue_of(self, exchange: str, routing_key: str) -> str | None:
        """None unless exactly one queue is bound."""
        queues = {
            binding.queue
            for binding in self._bindings.get(exchange, ())
            if binding.routing_key == routing_key
            or (binding.pattern and re.match(binding.pattern, routing_key))
        }
        return routing_key if not exchange else queues.pop() if len(queues) == 1 else None

    def find_lists(
        self, named: Sequence[str], of_app: Sequence[str]
    ) -> tuple[dict[str, list[str]], list[str]]:
        """The keys of each queue's lists, and those of lists that hold tasks but fit no queue."""
        declared = {binding.queue for bindings in self._bindings.values() for binding in bindings}
        declared.update(self._names(_BATCH, "hash"))
        known = {*declared, *of_app, *named}
        lists: dict[str, list[str]] = {queue: [] for queue in named or declared}
        strays = []
        for name in sorted(self._names("", "list")):
            sent_to = None if name in known else self._addressee(self._prefix + name)
            # Any number counts as a step, so that no list is missed for want of priority_steps.
            stem, _, step = name.rpartition(self._channel.sep)
            queue = stem if step.isdecimal() and name not in known and name != sent_to else name
            if queue in known or queue == sent_to:
                if not named or queue in named:
                    lists.setdefault(queue, []).append(self._prefix + name)
            elif sent_to is not None and (not named or sent_to in named):
                strays.append(self._prefix + name)
        for queue in named:
            if not (lists[queue] or strays or queue in declared or queue in of_app):
                raise NotFound(f"Redis has no queue {queue!r}. Without a name, every queue is imported.")
        return lists, strays

    def _addressee(self, key: str) -> str | None:
        """The routing key of the task at a list's head. None for a list of anything else."""
        try:
            payload = json.loads(self._client.lindex(key, -1))
            is_task = "task" in payload["headers"] or "reply_to" in payload["properties"]
            return str(payload["properties"]["delivery_info"]["routing_key"]) if is_task else None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    def _names(self, start: str, kind: str) -> set[str]:
        """What follows the prefix and ``start`` in each key of that kind."""
        start = self._prefix + start
        return {
            key.removeprefix(start) for key in self._keys(re.sub(r"[][*?\\]", r"\\\g<0>", start) + "*", kind)
        }

    def _keys(self, pattern: str, kind: str) -> Iterator[str]:
        for key in self._client.scan_iter(match=pattern, count=5000, _type=kind):
            yield key.decode(errors="replace")

    def _read_bindings(self) -> dict[str, list[Binding]]:
        """Also refuses options that do not fit the data, under which an import would miss messages."""
        tables = [key.partition(_BINDINGS) for key in self._keys(f"*{_BINDINGS}*", "set")]
        prefixes = sorted({prefix for prefix, _, _ in tables})
        if prefixes and self._prefix not in prefixes:
            raise BadRequest(
                f"The queues in this Redis database have the prefix {' or '.join(map(repr, prefixes))}, not "
                f"{self._prefix!r}. Give the old broker's global_keyprefix {_OPTIONS_HINT}."
            )
        bindings = defaultdict(list)
        members = 0
        for exchange in {exchange for prefix, _, exchange in tables if prefix == self._prefix}:
            if not _NOT_FOR_TASKS.fullmatch(exchange):
                for member in self._client.smembers(self._prefix + _BINDINGS + exchange):
                    members += 1
                    if binding := _binding(member.decode(errors="replace"), self._channel.sep):
                        bindings[exchange].append(binding)
        if members and not bindings:
            raise BadRequest(
                f"The queues in this Redis database do not have the separator {self._channel.sep!r}. "
                f"Give the old broker's sep {_OPTIONS_HINT}."
            )
        return bindings


def _binding(member: str, separator: str) -> Binding | None:
    parts = member.split(separator)
    if len(parts) == 3:
        return Binding(*parts)
    # The names hold the separator themselves. Only a topic's binding has a pattern.
    routing_key, found, queue = member.partition(2 * separator)
    return Binding(routing_key, "", queue) if found else None


def content_of(stored: bytes | str) -> dict[str, Any] | None:
    """A list's entry as the message that its producer gave to Kombu. None if it is not one."""
    try:
        payload = json.loads(stored)
        properties, body = {**payload["properties"]}, payload["body"]
        if properties.pop("body_encoding", None) == "base64":
            body = base64.b64decode(body)
        for name in ("delivery_info", "delivery_tag"):
            properties.pop(name, None)
        return {
            "content_type": payload.get("content-type"),
            "content_encoding": payload.get("content-encoding"),
            "headers": {**(payload.get("headers") or {})},
            "properties": properties,
            "body": body.encode() if isinstance(body, str) else bytes(memoryview(body)),
        }
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
