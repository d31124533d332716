"""The audit's part in an erasure: one entry with the counts, and the value cut out of all the others."""

import json
import re
from collections.abc import Mapping
from typing import Any

from celery_workhorse.operations import statements
from celery_workhorse.operations.context import Admin

ACTION = "erase"
ERASED = "[erased]"

_BATCH = 200

_CANDIDATES = f"""
SELECT id, subject, detail::text FROM workhorse.audit
WHERE id > $1 AND action <> '{ACTION}' AND (strpos(subject, $2) > 0 OR strpos(detail::text, $3) > 0)
ORDER BY id LIMIT {_BATCH}
"""

# What only looks like the value: a part of a random id, of a time, or the size of a batch.
_COINCIDENCE = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[\d,]+ tasks?|[\d-]{10} [\d:]{8}Z")


def begin(admin: Admin, name: str) -> int:
    """Before anything is erased, so that a run which is killed has its entry too."""
    statement = "INSERT INTO workhorse.audit (actor, action, subject) VALUES ($1, $2, $3) RETURNING id"
    return int(admin.database.run(statement, admin.actor, ACTION, name)[0][0])


def set_counts(admin: Admin, entry: int, counts: Mapping[str, int]) -> None:
    admin.database.run("UPDATE workhorse.audit SET detail = $2 WHERE id = $1", entry, json.dumps(counts))


def cut_value(admin: Admin, name: str, value: str) -> None:
    """Not out of the actors, or an operator could erase who has done what."""
    cutter, after = _Cutter(name, value), 0
    while rows := statements.read(admin.database, _CANDIDATES, after, value, json.dumps(value)[1:-1]):
        for entry, subject, text in rows:
            before = [subject, json.loads(text)]
            if (cut := cutter.cut(before)) != before:
                statement = "UPDATE workhorse.audit SET subject = $2, detail = $3 WHERE id = $1"
                admin.database.run(statement, entry, cut[0], json.dumps(cut[1]))
        after = rows[-1][0]


class _Cutter:
    def __init__(self, name: str, value: str) -> None:
        self._name, self._value = name, value
        escaped = re.escape(value)
        # Another tag's value may begin with this one.
        whole = rf"{escaped}(?![-.@+]?\w)"
        self._as_tag = re.compile(rf"(?<!\w)({re.escape(name)}=){whole}")
        # A small number stands for too many other things.
        is_telling = not (value.isdecimal() and len(value) < 4)
        self._as_word = re.compile(
            rf"(?<==){whole}|(?<![^\W_])(?<!=){escaped}(?![^\W_])" if is_telling else "(?!)"
        )

    def cut(self, part: Any, key: str | None = None) -> Any:
        if isinstance(part, dict):
            return {inner: self.cut(item, inner) for inner, item in part.items()}
        if isinstance(part, list):
            return [self.cut(item) for item in part]
        if key in (self._name, "tag_value", "text") and str(part) == self._value:
            return ERASED
        if not isinstance(part, str) or (part != self._value and _COINCIDENCE.fullmatch(part)):
            return part
        return self._as_word.sub(ERASED, self._as_tag.sub(rf"\1{ERASED}", part))
