"""Takes messages from Redis.

A batch goes from its list to a hash of its own in one atomic step, so no old worker can get it too. It stays
there until it is committed here, and the next import finds it there if this one dies.
"""

import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from celery_workhorse.operations.importing.redis_layout import Layout, content_of
from celery_workhorse.operations.importing.report import Tally
from celery_workhorse.operations.importing.source import BATCH_BYTES, BATCH_MESSAGES, SourceMessage, queues_of
from celery_workhorse.operations.verdict import Meter

# For the reads that Redis cannot limit by size.
_PAGE = 100

# No connection need show such a worker: Redis's `timeout`, or a proxy, drops those of one that is busy.
_HELD = (
    "An old worker may hold it and run it, and Redis cannot tell whether one is alive. Stop the old workers "
    "of this queue, wait until they have exited, and run this again with --workers-stopped."
)
_NO_QUEUE = "Its exchange and routing key lead to no queue, or to several. An old worker can restore it."
_STRAY = (
    "This list holds tasks, but is no queue under the transport options given. Check sep and "
    "global_keyprefix, or name the list as a queue."
)

# A script is not rolled back if it fails, so each of these adds a message before it removes it. Each begins
# with a deletion, because Redis lets a script that has written go on when its memory is full.
_TAKE = """
if redis.call('EXISTS', KEYS[1]) == 0 then
    redis.call('DEL', KEYS[1])
    local size = 0
    for number = 1, tonumber(ARGV[2]) do
        local message = redis.call('LINDEX', KEYS[2], -1)
        if not message or size >= tonumber(ARGV[3]) then break end
        redis.call('HSET', KEYS[1], 'id', ARGV[1], 'list', KEYS[2], number, message)
        redis.call('RPOP', KEYS[2])
        size = size + #message
    end
end
return redis.call('HGETALL', KEYS[1])
"""

# To the far end of the list, so that the next batch does not meet them again.
_PUT_BACK = """
if redis.call('HGET', KEYS[1], 'id') ~= ARGV[1] then return end
redis.call('HDEL', KEYS[1], '')
for place = 2, #ARGV do
    local message = redis.call('HGET', KEYS[1], ARGV[place])
    if message then
        redis.call('LPUSH', KEYS[2], message)
        redis.call('HDEL', KEYS[1], ARGV[place])
    end
end
"""

_REMOVE = "if redis.call('HGET', KEYS[1], 'id') == ARGV[1] then redis.call('DEL', KEYS[1]) end"

# What a worker does with an unacknowledged message once its visibility timeout has passed.
_RESTORE = """
redis.call('HDEL', KEYS[1], '')
for place = 3, #KEYS do
    local tag, message = ARGV[2 * place - 5], ARGV[2 * place - 4]
    if redis.call('HEXISTS', KEYS[1], tag) == 1 then
        redis.call('RPUSH', KEYS[place], message)
        redis.call('HDEL', KEYS[1], tag)
        redis.call('ZREM', KEYS[2], tag)
    end
end
"""


class _Unacked(NamedTuple):
    tag: bytes
    queue: str
    list_key: str
    stored: str


class _Batch(NamedTuple):
    key: str
    id: bytes
    list_key: bytes


class RedisSource:
    priority_order = "low_first"

    def __init__(
        self, app: Any, channel: Any, prefix: str, named: Sequence[str], workers_stopped: bool
    ) -> None:
        with channel.conn_or_acquire() as client:
            self._client = client
        self._layout = Layout(channel, client, prefix)
        self._named = named
        self._of_app = queues_of(app)
        self._workers_stopped = workers_stopped

    def preview(self, tally: Tally, meter: Meter) -> Iterator[list[SourceMessage]]:
        lists = self._find_lists(tally)
        for page in self._unacked(tally, meter):
            yield [self._message(entry.queue, entry.stored) for entry in page]
        with meter("Reading", self._count(lists)) as progress:
            for queue, keys in lists.items():
                batch = self._client.hgetall(self._layout.batch_key(queue))
                yield [self._message(queue, stored) for name, stored in batch.items() if name.isdigit()]
                for key in keys:
                    for start in range(0, self._client.llen(key), _PAGE):
                        entries = self._client.lrange(key, start, start + _PAGE - 1)
                        yield [self._message(queue, stored) for stored in entries]
                        progress(len(entries))

    def prepare(self, tally: Tally, meter: Meter) -> int:
        # First, so that a wrong name is refused before anything changes.
        lists = self._find_lists(tally)
        keys = [self._layout.unacked_key, self._layout.unacked_index_key]
        for page in self._unacked(tally, meter):
            arguments = [value for entry in page for value in (entry.tag, entry.stored)]
            self._run(_RESTORE, [*keys, *(entry.list_key for entry in page)], *arguments)
            for entry in page:
                if entry.list_key not in lists.setdefault(entry.queue, []):
                    lists[entry.queue].append(entry.list_key)
        lengths = {key: self._client.llen(key) for keys in lists.values() for key in keys}
        self._batches = self._take_all(lists, lengths)
        return self._count(lists)

    def take(self) -> list[SourceMessage] | None:
        return next(self._batches, None)

    def put_back(self, messages: Sequence[SourceMessage]) -> None:
        key, batch_id, list_key = self._batch
        self._run(_PUT_BACK, [key, list_key], batch_id, *sorted(message.tag for message in messages))

    def remove(self) -> None:
        self._run(_REMOVE, [self._batch.key], self._batch.id)

    def _run(self, script: str, keys: Sequence[object], *arguments: object) -> Any:
        return self._client.eval(script, len(keys), *keys, *arguments)

    def _find_lists(self, tally: Tally) -> dict[str, list[str]]:
        lists, strays = self._layout.find_lists(self._named, self._of_app)
        for queue in lists:
            tally.add_queue(queue)
        for key in strays:
            tally.leave(key, _STRAY, messages=self._client.llen(key))
        return dict(sorted(lists.items()))

    def _count(self, lists: dict[str, list[str]]) -> int:
        # A batch's hash has two fields that are not messages.
        taken = sum(max(0, self._client.hlen(self._layout.batch_key(queue)) - 2) for queue in lists)
        return int(taken + sum(self._client.llen(key) for keys in lists.values() for key in keys))

    def _take_all(
        self, lists: dict[str, list[str]], lengths: dict[str, int]
    ) -> Iterator[list[SourceMessage]]:
        for queue, list_keys in lists.items():
            key = self._layout.batch_key(queue)
            # A queue with no list can still have the batch of an interrupted import.
            for list_key in sorted(list_keys) or [self._layout.list_key(queue)]:
                remaining = lengths.get(list_key, 0)
                while True:
                    new_id = uuid.uuid4().bytes
                    flat = self._run(
                        _TAKE, [key, list_key], new_id, min(remaining, BATCH_MESSAGES), BATCH_BYTES
                    )
                    if not flat:
                        break
                    fields = dict(zip(flat[::2], flat[1::2], strict=True))
                    self._batch = _Batch(key, fields.pop(b"id"), fields.pop(b"list"))
                    is_new = self._batch.id == new_id
                    remaining -= len(fields) * is_new
                    first = int.from_bytes(self._batch.id, "big")
                    yield [
                        self._message(
                            queue, fields[b"%d" % tag], tag, first ^ tag, may_be_duplicate=not is_new
                        )
                        for tag in sorted(map(int, fields))
                    ]

    def _message(
        self,
        queue: str,
        stored: bytes | str,
        tag: int = 0,
        fingerprint: int = 0,
        may_be_duplicate: bool = False,
    ) -> SourceMessage:
        content = content_of(stored)
        # After the visibility timeout, Redis offers an ETA task again while its worker still holds it.
        is_held = content and content["headers"].pop("redelivered", None) and not self._workers_stopped
        obstacle = _HELD if is_held else None
        return SourceMessage(tag, queue, uuid.UUID(int=fingerprint), may_be_duplicate, content, obstacle)

    def _unacked(self, tally: Tally, meter: Meter) -> Iterator[list[_Unacked]]:
        """The unacknowledged messages that no worker holds any more. The others are counted as left."""
        key, cursor = self._layout.unacked_key, 0
        if not (total := self._client.hlen(key)):
            return
        with meter("Unacknowledged", total) as progress:
            while True:
                cursor, entries = self._client.hscan(key, cursor, count=_PAGE)
                found = (self._restorable(tag, stored, tally) for tag, stored in entries.items())
                if page := [entry for entry in found if entry]:
                    yield page
                progress(len(entries))
                if not cursor:
                    return

    def _restorable(self, tag: bytes, stored: bytes, tally: Tally) -> _Unacked | None:
        try:
            payload, exchange, routing_key = json.loads(stored)
            task_id, priority = payload["headers"].get("id"), payload["properties"].get("priority")
            queue = self._layout.queue_of(str(exchange or ""), str(routing_key))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            tally.leave(self._layout.unacked_key, "It is not an unacknowledged message of Kombu's.")
            return None
        if queue is None:
            tally.leave(self._layout.unacked_key, _NO_QUEUE, task_id)
        elif self._named and queue not in self._named:
            pass
        elif not self._workers_stopped:
            tally.leave(queue, _HELD, task_id)
        else:
            return _Unacked(tag, queue, self._layout.list_key(queue, priority), json.dumps(payload))
        return None
