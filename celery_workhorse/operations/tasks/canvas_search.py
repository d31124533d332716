"""Pieces together the canvas around a task.

A message holds the steps that come after it. The history, results and chords tell which came before.
"""

import collections
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kombu.utils.functional import maybe_list

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.signatures import Signature
from celery_workhorse.db import history
from celery_workhorse.db.connection import Runner
from celery_workhorse.message import TaskMessage, UndecodableError
from celery_workhorse.operations import decoding, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.decoding import is_id
from celery_workhorse.operations.tasks import canvas_sql as stored
from celery_workhorse.operations.tasks import sql as stored_tasks
from celery_workhorse.operations.tasks import task_states
from celery_workhorse.operations.tasks.canvas import Canvas, Step

# These keep a picture readable, and its page quick.
MOST_STEPS = 150
MOST_SIDE_BY_SIDE = 24
_MOST_ROUNDS = 40
_MOST_SEARCHES = 2
_MOST_SEARCHED_IDS = 3

_TABLES = ("message", "dead_letter")

# A task's id, or for a signature that has none yet, its name and the steps before it.
Key = str | tuple[Any, ...]


class Search(NamedTuple):
    canvas: Canvas
    # The signatures of the steps that a message carries, by task id. They are not redacted.
    signatures: Mapping[str, Signature]


class _Graph:
    def __init__(self, task_id: str) -> None:
        self._task_id = task_id
        self.after: dict[Key, set[Key]] = {task_id: set()}
        self.names: dict[Key, str] = {}
        self.states: dict[Key, str] = {}
        self.signatures: dict[str, Signature] = {}
        # By group id: the tasks that return to the group, and those that its chord's body begins with.
        self.members: dict[str, set[Key]] = collections.defaultdict(set)
        self.bodies: dict[str, set[Key]] = collections.defaultdict(set)
        # The ids that failures have sent, and the names of each step's errbacks, as a message gives them.
        self.errback_ids: set[Key] = set()
        self.errback_names: dict[Key, set[str]] = collections.defaultdict(set)
        # The steps that have only a failure's result, such as the body of a failed chord.
        self.cut_off: set[Key] = set()
        self.is_whole = True

    def add(self, key: Key, after: Iterable[Key] = ()) -> None:
        if key not in self.after and len(self.after) >= MOST_STEPS:
            self.is_whole = False
        else:
            self.after.setdefault(key, set()).update(other for other in after if other != key)

    def add_group(self, group_id: str, members: Iterable[Key], body: Iterable[Key] = ()) -> None:
        self.bodies[group_id].update(body)
        for key in self.bodies[group_id]:
            self.add(key)
        for key in members:
            if key in self.after or len(self.members[group_id]) < MOST_SIDE_BY_SIDE:
                self.members[group_id].add(key)
                self.add(key)
            else:
                self.is_whole = False

    def add_parent(self, task_id: str, parent_id: object) -> None:
        if is_id(parent_id):
            self.add(parent_id)
            self.add(task_id, [parent_id])

    def add_followers(self, fields: Mapping[str, Any], last: list[Key], group_id: object) -> list[Key]:
        """``fields`` are a message's embedded signatures or a signature's options. Returns the last steps."""
        for callback in maybe_list(fields.get("callbacks") or fields.get("link")) or ():
            self._add_signature(callback, last)
        for errback in signatures.first_tasks(maybe_list(fields.get("errbacks") or fields.get("link_error"))):
            for step in last:
                self.errback_names[step].add(errback["task"])
        if is_id(group_id):
            first = signatures.first_tasks(fields.get("chord"))
            self.add_group(group_id, last, [key for task in first if (key := _id_of(task))])
        self._add_signature(fields.get("chord"), last)
        # Celery stores the rest of a chain with its last step first.
        for later in reversed(fields.get("chain") or ()):
            last = self._add_signature(later, last)
        return last

    def _add_signature(self, signature: Any, before: list[Key]) -> list[Key]:
        if isinstance(signature, list | tuple):
            self.is_whole &= len(signature) <= MOST_SIDE_BY_SIDE
            members = [
                member
                for position, member in enumerate(signature)
                if position < MOST_SIDE_BY_SIDE or self._task_id in map(_id_of, signatures.tasks_in(member))
            ]
            return [key for member in members for key in self._add_signature(member, before)] or before
        if not signatures.is_signature(signature):
            return before
        kind, inner, last = signature.get("subtask_type"), signature.get("kwargs"), before
        if kind == "chain":
            for step in inner["tasks"]:
                last = self._add_signature(step, last)
        elif kind == "group":
            last = self._add_signature(inner["tasks"], before)
        elif kind == "chord":
            last = self._add_signature(inner["body"], self._add_signature(inner["header"], before))
        else:
            key: Key = _id_of(signature) or (signature["task"], *before[:1])
            self.add(key, before)
            self.names.setdefault(key, signature["task"])
            if isinstance(key, str):
                self.signatures.setdefault(key, signature)
            last = [key]
        options = signature.get("options") or {}
        return self.add_followers(options, last, options.get("chord") and options.get("group_id"))

    def canvas(self, searched_all: bool) -> Canvas:
        for group_id, body in self.bodies.items():
            for key in body:
                self.add(key, self.members[group_id])
        keys = self._connected()
        positions = {key: position for position, key in enumerate(keys)}
        steps = [
            Step(
                key if isinstance(key, str) else None,
                self.names.get(key),
                self.states.get(key) or (task_states.PENDING if key in self.names else task_states.UNKNOWN),
                sorted(positions[other] for other in self.after[key] if other in positions),
                self._is_errback(key),
            )
            for key in keys
        ]
        return Canvas(steps, self.is_whole, searched_all)

    def _is_errback(self, key: Key) -> bool:
        if key in self.errback_ids:
            return True
        if key in self.cut_off or key in self.signatures or any(key in body for body in self.bodies.values()):
            return False
        return any(
            before in self.cut_off or self.names.get(key) in self.errback_names.get(before, ())
            for before in self.after[key]
        )

    def _connected(self) -> list[Key]:
        """A search also finds messages that merely mention the id. In an order that a refresh keeps."""
        links = [{key, *before} for key, before in self.after.items()] + list(self.members.values())
        found: set[Key] = {self._task_id}
        while touching := [link for link in links if link & found and not link <= found]:
            found.update(*touching)
        return sorted(found & self.after.keys(), key=lambda key: (self.names.get(key, ""), str(key)))


class _Reader:
    def __init__(self, broker: Runner, backend: Runner, task_id: str) -> None:
        self._broker, self._backend, self._task_id = broker, backend, task_id
        self._read: set[str] = set()
        self._read_groups: set[str] = set()
        self._rounds = 0
        self._carried: set[str] = set()
        self._root_id: object = None
        self._ended_groups: set[str] = set()
        self._searched: set[object] = set()
        self._has_history = not history.is_empty(broker)
        self.graph = _Graph(task_id)
        self._read_whole = [task_id]

    def add_carrier(self, task_id: str) -> None:
        """A task whose message may hold the steps that are looked for, and so is read however large it is."""
        self.graph.add(task_id)
        self._read_whole.append(task_id)

    def follow(self) -> None:
        """Read each step that is known, and then those that it names."""
        while ids := [key for key in self.graph.after if isinstance(key, str) and key not in self._read]:
            if self._rounds == _MOST_ROUNDS:
                self.graph.is_whole = False
                return
            self._rounds += 1
            self._read.update(ids)
            self._read_messages(ids)
            self._read_history(ids)
            self._read_results(ids)
            self._read_chords(ids)

    def search(self, *, everywhere: bool) -> bool:
        """Look for the messages that no known step names. Returns False if there is nothing to look for."""
        # All that comes after a live task is in its own message.
        own = [] if self._task_id in self._carried else [self._task_id, self._root_id]
        wanted = [*own, *sorted(self.graph.members.keys() - self._ended_groups)]
        ids = [one for one in dict.fromkeys(wanted) if is_id(one) and one not in self._searched]
        if ids := ids[:_MOST_SEARCHED_IDS]:
            self._searched.update(ids)
            for table in _TABLES:
                found = stored.mentioning(
                    self._broker, table, ids, 2 * MOST_SIDE_BY_SIDE, everywhere=everywhere
                )
                new = [task_id for task_id in dict.fromkeys(found) if task_id not in self.graph.after]
                if new:
                    self.add_carrier(new[0])
                self.graph.is_whole &= len(new) <= MOST_SIDE_BY_SIDE
                for task_id in new[:MOST_SIDE_BY_SIDE]:
                    self.graph.add(task_id)
        return bool(ids)

    def _read_messages(self, ids: list[str]) -> None:
        graph = self.graph
        for live in stored_tasks.live(self._broker, ids):
            graph.states[str(live.task_id)] = "cancelled" if live.cancelled else live.state
        for table in _TABLES:
            for row in stored.contents(self._broker, table, ids, self._read_whole):
                graph.names[row.task_id] = row.task
                graph.states.setdefault(row.task_id, "dead" if table == "dead_letter" else "ready")
                with contextlib.suppress(UndecodableError, *decoding.MALFORMED):
                    message = TaskMessage.stored(row.envelope, row.body)
                    graph.add_parent(row.task_id, message.fields.get("parent_id"))
                    if is_id(message.group_id):
                        graph.add_group(message.group_id, [row.task_id])
                    graph.add_followers(message.parts[2], [row.task_id], message.group_id)
                    self._carried.add(row.task_id)

    def _read_history(self, ids: list[str]) -> None:
        graph = self.graph
        for attempt in stored.last_attempts(self._broker, ids):
            if attempt.task_id not in graph.states:
                graph.names[attempt.task_id] = attempt.task
                graph.states[attempt.task_id] = task_states.after(attempt.outcome)
                graph.add_parent(attempt.task_id, attempt.parent_id)
            if attempt.task_id == self._task_id:
                self._root_id = attempt.root_id
        graph.errback_ids.update(stored.errbacks(self._broker, ids))
        children = stored.children(self._broker, ids, MOST_SIDE_BY_SIDE + 1)
        counts = collections.Counter(parent for parent, _ in children)
        graph.is_whole &= max(counts.values(), default=0) <= MOST_SIDE_BY_SIDE
        for parent, child in children:
            graph.add(child, [parent])

    def _read_results(self, ids: list[str]) -> None:
        graph, parents = self.graph, {}
        for result in stored.results(self._backend, ids):
            if result.task_id not in graph.states and result.state == "FAILURE" and self._has_history:
                graph.cut_off.add(result.task_id)
            graph.states.setdefault(result.task_id, task_states.of_result(result.state))
            if result.task:
                graph.names.setdefault(result.task_id, result.task)
            with contextlib.suppress(UndecodableError, ValueError, *decoding.MALFORMED):
                meta = decoding.result_of(result.content_type, result.meta)
                graph.add_parent(result.task_id, meta.get("parent_id"))
                for (child_id, _), members in (meta.get("children") or ())[:MOST_SIDE_BY_SIDE]:
                    if members is None and is_id(child_id):
                        parents[child_id] = result.task_id
        # The history has named the children that have ended, if they have left a trace at all.
        for live in stored_tasks.live(self._broker, list(parents)) if parents else ():
            graph.add(str(live.task_id), [parents[str(live.task_id)]])

    def _read_chords(self, ids: list[str]) -> None:
        graph = self.graph
        ended = stored.ended_chords(self._backend, ids, MOST_SIDE_BY_SIDE)
        for group_id in stored.open_chords(self._backend, ids) if self._task_id in ids else ():
            graph.add_group(group_id, [self._task_id])
        for group_id in {*graph.members, *(chord.group_id for chord in ended)} - self._read_groups:
            self._read_groups.add(group_id)
            graph.add_group(group_id, stored.returned_members(self._backend, group_id, MOST_SIDE_BY_SIDE + 1))
        for chord in ended:
            self._ended_groups.add(chord.group_id)
            graph.add_group(chord.group_id, chord.members, chord.body)
            graph.is_whole &= chord.size <= MOST_SIDE_BY_SIDE


def around(admin: Admin, task_id: str, *, search_all: bool, near: str | None) -> Search:
    """``near`` is a task that is known to be of the same canvas."""
    with statements.transaction(admin.database) as broker:
        reader = _Reader(broker, broker if admin.results is admin.database else admin.results, task_id)
        if is_id(near):
            reader.add_carrier(near)
        reader.follow()
        searches = 0
        while searches < _MOST_SEARCHES and reader.search(everywhere=search_all):
            searches += 1
            reader.follow()
        searched_all = search_all or not searches or all(stored.is_searched_whole(broker, t) for t in _TABLES)
    return Search(reader.graph.canvas(searched_all), reader.graph.signatures)


def _id_of(signature: Signature) -> str | None:
    task_id = (signature.get("options") or {}).get("task_id")
    return task_id if is_id(task_id) else None
