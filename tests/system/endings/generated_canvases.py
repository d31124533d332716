"""Seeded canvases of chains, groups and chords, in which one task ends in a chosen way."""

import random

from celery import chain, chord, group

# What the task's function does, or what keeps it from running, and the state that its result gets.
WAYS = {
    "succeed": "SUCCESS",
    "retry": "SUCCESS",
    "replace": "SUCCESS",
    "fail": "FAILURE",
    "give_up": "FAILURE",
    "replace_by_failure": "FAILURE",
    "reject": "FAILURE",
    "die": "FAILURE",
    "hang": "FAILURE",
    "unserializable": "FAILURE",
    "unknown": "FAILURE",
    "unroutable": "FAILURE",
    "revoked": "REVOKED",
    "expired": "REVOKED",
    # Celery leaves the state to a task that raises Ignore.
    "ignore": "PENDING",
}

_DEPTH = 3


class Canvas:
    def __init__(self, app, seed, way):
        self._app, self._random = app, random.Random(seed)
        self._prefix = f"{way}-{seed}"
        self.way = way
        self.ids = []
        self.shape = self._container(_DEPTH)
        self.chosen = self._random.choice(self.ids)

    def __repr__(self):
        return f"{self.chosen} in {self.shape}".replace(f"'{self._prefix}-", "'")

    def _container(self, depth):
        kind = self._random.choice(["chain", "group", "chord"])
        return (kind, *(self._node(depth - 1) for _ in range(self._random.randint(2, 3))))

    def _node(self, depth):
        if depth and self._random.random() < 0.55:
            return self._container(depth)
        self.ids.append(f"{self._prefix}-{len(self.ids)}")
        return self.ids[-1]

    def signature(self, node=None):
        node = node or self.shape
        if isinstance(node, str):
            return self._task(node)
        parts = [self.signature(part) for part in node[1:]]
        if node[0] == "chord":
            return chord(parts[:-1], parts[-1], app=self._app)
        if node[0] == "group":
            return group(parts, app=self._app)
        # Given an app, Celery keeps the steps as they are. Without one it merges some, as `|` does.
        return chain(*parts, app=self._app) if self._random.random() < 0.5 else chain(*parts)

    def _task(self, task_id):
        way = self.way if task_id == self.chosen else "succeed"
        options = {
            "hang": {"time_limit": 0.2},
            "expired": {"expires": "2001-01-01T00:00:00+00:00"},
            "unroutable": {"exchange": "nowhere", "routing_key": "nowhere"},
        }.get(way, {})
        name = "no_such_task" if way == "unknown" else "step"
        return self._app.signature(name, (way,), immutable=True, task_id=task_id, **options)
