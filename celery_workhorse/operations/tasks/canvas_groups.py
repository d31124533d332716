"""The members of a group or a chord, by the id of its ``GroupResult``."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from celery_workhorse.db import history
from celery_workhorse.db.chords import KEPT
from celery_workhorse.db.connection import Runner
from celery_workhorse.message import TaskMessage, UndecodableError
from celery_workhorse.operations import decoding, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.decoding import is_id
from celery_workhorse.operations.tasks import canvas_sql as stored
from celery_workhorse.operations.tasks import sql as stored_tasks
from celery_workhorse.operations.tasks import task_states

MOST_MEMBERS = 10_000

_TABLES = ("message", "dead_letter")

_RECORDED = """
SELECT task_id FROM workhorse.attempt
WHERE hashtextextended(group_id, 0) = hashtextextended($1, 0) AND group_id IS NOT NULL
  AND (group_id = $1) IS TRUE LIMIT $2
"""

_OF_CHORD = """
(SELECT unnest(members[:$3]) FROM workhorse.chord_history WHERE group_id = $1)
UNION ALL (SELECT task_id FROM workhorse.chord_part WHERE group_id IN ($1, $2) LIMIT $3)
"""

_BODY = "SELECT unnest(body) FROM workhorse.chord_history WHERE group_id = $1"

# No index serves this, so it is only for where the history is off.
_RESULTS = """
SELECT task_id, content_type, meta FROM workhorse.result
WHERE octet_length(meta) <= 32 * 1024 AND position(convert_to($1, 'UTF8') IN meta) > 0
  AND (expires_at <= now()) IS NOT TRUE LIMIT $2
"""


class Member(NamedTuple):
    id: str
    task: str | None
    state: str


class Group(NamedTuple):
    id: str
    # Those that have succeeded come last.
    members: list[Member]
    states: dict[str, int]
    # False if it has more members than these.
    is_whole: bool
    # False if only a part of the queue was searched for them.
    searched_all: bool


def find(admin: Admin, group_id: str, *, search_all: bool = False) -> Group | None:
    group_id, limit = group_id.strip(), MOST_MEMBERS + 1
    if not is_id(group_id):
        return None
    with statements.transaction(admin.database) as broker:
        backend = broker if admin.results is admin.database else admin.results
        # In the order in which a task moves, so that one which moves meanwhile is not missed.
        found = [
            *_with_messages(broker, group_id, limit, search_all),
            *(row[0] for row in broker.run(_RECORDED, group_id, limit)),
            *(row[0] for row in backend.run(_OF_CHORD, group_id, KEPT + group_id, limit)),
            *(_with_results(backend, group_id, limit) if history.is_empty(broker) else ()),
        ]
        # Celery gives a chord's body the id of its header too.
        body = {row[0] for row in backend.run(_BODY, group_id)}
        ids = sorted({one for one in found if is_id(one)} - body)
        if not ids:
            return None
        members = _members(broker, backend, ids[:MOST_MEMBERS])
        searched_all = search_all or all(stored.is_searched_whole(broker, table) for table in _TABLES)
    members.sort(key=lambda member: (member.state == "succeeded", member.state))
    states = collections.Counter(member.state for member in members)
    return Group(group_id, members, dict(states), len(ids) <= MOST_MEMBERS, searched_all)


def _with_messages(broker: Runner, group_id: str, limit: int, everywhere: bool) -> Iterator[str]:
    """A message may only mention the id, or carry a member as a later step."""
    for table in _TABLES:
        ids = stored.mentioning(broker, table, [group_id], limit, everywhere=everywhere)
        for start in range(0, len(ids), 200):
            for row in stored.contents(broker, table, ids[start : start + 200], []):
                with contextlib.suppress(UndecodableError, *decoding.MALFORMED):
                    message = TaskMessage.stored(row.envelope, row.body)
                    if message.group_id == group_id or _leads_to(
                        message.parts[2].get("chain") or (), group_id
                    ):
                        yield row.task_id


def _leads_to(chain: Sequence[Any], group_id: str) -> bool:
    """Of a member that is a chain, only the last step has the group's id. Its current step stands for it."""
    return bool(chain) and (chain[0].get("options") or {}).get("group_id") == group_id


def _with_results(backend: Runner, group_id: str, limit: int) -> list[str]:
    parents = {}
    for task_id, content_type, meta in backend.run(_RESULTS, group_id, limit):
        with contextlib.suppress(UndecodableError, ValueError, *decoding.MALFORMED):
            if (fields := decoding.result_of(content_type, meta)).get("group_id") == group_id:
                parents[task_id] = str(fields.get("parent_id"))
    # A member has sent the body.
    return [task_id for task_id, parent in parents.items() if parent not in parents]


def _members(broker: Runner, backend: Runner, ids: Sequence[str]) -> list[Member]:
    known: dict[str, Member] = {}

    def note(task_id: str, task: str | None, state: str) -> None:
        known.setdefault(task_id, Member(task_id, task, state))

    for live in stored_tasks.live(broker, ids):
        note(str(live.task_id), live.task, "cancelled" if live.cancelled else live.state)
    for task_id, task in broker.run(
        "SELECT task_id, task FROM workhorse.dead_letter WHERE task_id = ANY ($1)", list(ids)
    ):
        note(task_id, task, "dead")
    for attempt in stored.last_attempts(broker, ids):
        note(attempt.task_id, attempt.task, task_states.after(attempt.outcome))
    rest = [task_id for task_id in ids if task_id not in known]
    for task_id, task, state in backend.run(
        "SELECT task_id, task, state FROM workhorse.results_view WHERE task_id = ANY ($1)", rest
    ):
        note(task_id, task, task_states.of_result(state))
    return [known.get(task_id) or Member(task_id, None, task_states.UNKNOWN) for task_id in ids]
