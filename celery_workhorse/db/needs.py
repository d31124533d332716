"""What a message needs and a worker may lack.

Such a message is blocked until a worker that has it claims it.
"""

import hashlib
import json
from collections.abc import Collection
from typing import NamedTuple

from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.db.connection import Runner

# Begins each need as operators see it.
PREFIX = "needs "

# A need is a part of an index entry, whose size is limited.
_LONGEST_NAME = 200


class Need(NamedTuple):
    """A blocked message's ``blocked_on`` and ``blocked_value``.

    functions/need_reasons.sql lists the reasons.
    """

    reason: str
    # One name, or a task's name and then a part of that task.
    value: tuple[str, ...]

    def __str__(self) -> str:
        """As functions/blocked_text.sql has it: "needs version 2 of charge"."""
        return f"{self.reason} {' of '.join(reversed(self.value))}"

    def is_among(self, met: Collection["Need"]) -> bool:
        """As functions/is_need_met.sql has it."""
        return (self in met or Need(self.reason, self.value[:1]) in met) and self.excepted() not in met

    def excepted(self) -> "Need":
        """What a worker lists if it meets the needs of this reason and task, but not this one."""
        return Need(f"not {self.reason}", self.value)


def task(name: str, version: VersionName | None = None) -> Need:
    if version is None:
        return Need("needs task", (_fit(name),))
    return Need("needs version", (_fit(name), _fit(str(version))))


def any_version(name: str) -> Need:
    """No message has this need. A worker that meets it meets those for all versions of the task."""
    return Need("needs version", (_fit(name),))


def of_function(kind: str, task: str, name: str | None) -> Need:
    """The kinds are in contracts/call_shapes.py."""
    return Need(f"{PREFIX}{kind}", (_fit(task),) if name is None else (_fit(task), _fit(name)))


def key(key_id: str) -> Need:
    return Need("needs key", (_fit(key_id),))


def _fit(name: str) -> str:
    if len(name) <= _LONGEST_NAME and name.isprintable():
        return name
    return f"#{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:32]}"


def is_met(runner: Runner, need: Need, queue: str) -> bool:
    """Whether a live worker of the queue meets it."""
    return bool(
        runner.run("SELECT workhorse.is_need_met($1, $2, $3)", need.reason, list(need.value), queue)[0][0]
    )


def block(runner: Runner, holder: str, message_id: int, need: Need, *, alike: bool | str, wake: bool) -> None:
    text = json.dumps(alike) if isinstance(alike, str) else "" if alike else None
    statement = "SELECT workhorse.block($1, $2, $3, $4, $5, $6)"
    runner.run(statement, holder, message_id, need.reason, list(need.value), text, wake, prepare=True)
