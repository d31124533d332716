"""What a message needs and a worker may lack. A need is text, and is the message's ``blocked_on``."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.db.connection import Runner

PREFIX = "needs "

# A need is a part of an index entry, whose size is limited.
_LONGEST_NAME = 200

_VERSION = re.compile(rf"^{PREFIX}version \S+ of ")

_ENCRYPTS = "encrypts with key "

_KEYS_HELD = """
SELECT hostname,
    ARRAY(SELECT entry FROM unnest(met) entry WHERE entry ~ '^(needs|encrypts with) key [0-9a-f]{8}$')
FROM workhorse.consumer c LEFT JOIN workhorse.consumer_needs n ON n.consumer = c.id
WHERE expires_at > now() AND tasks IS NOT NULL ORDER BY hostname, pid
"""


class Needing(NamedTuple):
    """The last arguments of ``workhorse.claim_needing_v2``: which blocked messages to claim."""

    need: str
    priority: int
    first_id: int
    # Only those that have been blocked for so long.
    seconds: float = 0


def task(name: str, version: VersionName | None = None) -> str:
    return f"{PREFIX}task {_fit(name)}" if version is None else f"{PREFIX}version {version} of {_fit(name)}"


def any_version(name: str) -> str:
    """No message has this need. A worker that meets it meets those for all versions of the task."""
    return f"{PREFIX}any version of {_fit(name)}"


def key(key_id: str) -> str:
    return f"{PREFIX}key {_fit(key_id)}"


def keys_held(key_ids: Sequence[str]) -> list[str]:
    """For a worker's lease. The last is no need: it tells operators which key the worker encrypts with."""
    return [*map(key, key_ids), f"{_ENCRYPTS}{key_ids[0]}"]


def key_ids_by_worker(runner: Runner) -> list[tuple[str, list[str]]]:
    """For each live worker, with the key that it encrypts with first."""
    found = []
    for hostname, met in runner.run(_KEYS_HELD):
        first = [entry.removeprefix(_ENCRYPTS) for entry in met if entry.startswith(_ENCRYPTS)]
        found.append((hostname, list(dict.fromkeys([*first, *sorted(entry[-8:] for entry in met)]))))
    return found


def _fit(name: str) -> str:
    if len(name) <= _LONGEST_NAME and name.isprintable():
        return name
    return f"#{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:32]}"


def is_among(need: str, met: Collection[str]) -> bool:
    return need in met or _VERSION.sub(f"{PREFIX}any version of ", need) in met


def is_met(runner: Runner, need: str, queue: str) -> bool:
    """Whether a live worker of the queue meets it."""
    return bool(runner.run("SELECT FROM workhorse.workers_meeting_v2($1, $2) LIMIT 1", need, queue))


def block(runner: Runner, holder: str, message_id: int, need: str, *, alike: bool, wake: bool) -> None:
    runner.run(
        "SELECT workhorse.block_v2($1, $2, $3, $4, $5)", holder, message_id, need, alike, wake, prepare=True
    )
