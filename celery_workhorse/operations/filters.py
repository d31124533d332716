"""The filters that every list and every action on many tasks takes."""

import dataclasses
from collections.abc import Iterable, Mapping
from datetime import datetime

from celery_workhorse.contracts import tags
from celery_workhorse.contracts.tags import Tags
from celery_workhorse.db.tags import HAS_TAGS, HAS_VALUE
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.scans import Rows, Table
from celery_workhorse.operations.statements import Where
from celery_workhorse.operations.text import moment

# The time that ``since`` and ``until`` go by.
_TIMES = {"message": "enqueued_at", "attempt": "finished_at", "dead_letter": "died_at", "result": "stored_at"}

# A message that waits belongs to no release.
_CLAIMED_BY_RELEASE = "consumer = ANY (ARRAY(SELECT id FROM workhorse.consumer WHERE release = ?))"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Filter:
    task: str | None = None
    queue: str | None = None
    version: str | None = None
    release: str | None = None
    # A task must have them all.
    tags: Tags | None = None
    # The value of a tag of any name.
    tag_value: str | None = None
    since: datetime | None = None
    until: datetime | None = None

    @property
    def is_by_tag(self) -> bool:
        return bool(self.tags) or self.tag_value is not None

    def where(self, table: str, *conditions: str) -> Where:
        where = Where([*conditions]).add("task = ?", self.task).add("queue = ?", self.queue)
        where.add("contract_version = ?", self.version)
        where.add(_CLAIMED_BY_RELEASE if table == "message" else "release = ?", self.release)
        where.add(HAS_TAGS, tags.to_column(self.tags)).add(HAS_VALUE, self.tag_value)
        return where.add(f"{_TIMES[table]} >= ?", self.since).add(f"{_TIMES[table]} < ?", self.until)

    def rows_in(self, table: Table, where: Where) -> Rows:
        return Rows(table, where, self.is_by_tag, self.named())

    def named(self) -> dict[str, str]:
        """Those that were given, as a confirmation and the audit show them. Not the ids."""
        named = {}
        for name, value in vars(self).items():
            if name == "tags" and value:
                named["tag"] = ", ".join(tags.to_column(value) or ())
            elif isinstance(value, str | datetime):
                named[name] = moment(value) if isinstance(value, datetime) else value
        return named

    def check(self, **choices: tuple[str, ...]) -> None:
        for name, value in self.named().items():
            if "\0" in value:
                raise BadRequest(
                    f"The {name} has a NUL character, which cannot be stored as text.", field=name
                )
            if value not in choices.get(name, [value]):
                raise BadRequest(
                    f"{value!r} is not a {name}. They are: {', '.join(choices[name])}.", field=name
                )


def checked_tags(given: Mapping[str, object]) -> dict[str, str]:
    if problem := tags.problem_with(given):
        raise BadRequest(f"No task can have these tags: {problem}.", field="tag")
    return tags.sound(given)


def parse_tags(texts: Iterable[str]) -> dict[str, str]:
    """From NAME=VALUE. A value keeps its spaces, since it may have been tagged with them."""
    parsed: dict[str, str] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not value:
            raise BadRequest(f"{text!r} is not a tag. Write NAME=VALUE, as in order_id=4711.", field="tag")
        if parsed.setdefault(name.strip(), value) != value:
            raise BadRequest(f"A task has one value for the tag {name!r}, so give only one.", field="tag")
    return checked_tags(parsed)
