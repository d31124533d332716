"""The column ``tags``: how it is written and searched, and which tags the current ending passes on."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from celery_workhorse.contracts.tags import Tags, to_column
from celery_workhorse.db import endings
from celery_workhorse.db.connection import Runner

# Conditions that the indexes on tags can serve; `tags @> ...` alone reads the whole table.
# ? stands for an array of NAME=VALUE, all of which a row must have.
HAS_TAGS = "tags IS NOT NULL AND workhorse.tag_buckets(tags) @> workhorse.tag_buckets(?) AND tags @> ?"
# ? stands for a value, under any name. Those are the 16 buckets that tag_buckets can give it.
HAS_VALUE = """tags IS NOT NULL AND workhorse.tag_buckets(tags) && ARRAY(
    SELECT (workhorse.tag_buckets(ARRAY['=' || ?::text]))[1] & ~15 | name FROM generate_series(0, 15) name)
AND EXISTS (SELECT FROM unnest(tags) tag WHERE substr(tag, strpos(tag, '=') + 1) = ?)"""

_in_place_of_own: ContextVar[Tags | None] = ContextVar("tags", default=None)


def passed_on() -> Tags | None:
    """The tags for what the task that runs or ends in this thread sends and stores."""
    ending = endings.current_ending.get()
    other = _in_place_of_own.get()
    return other if other is not None or ending is None else ending.tags


@contextlib.contextmanager
def passing_on(tags: Tags) -> Iterator[None]:
    """What follows a chord has the chord's tags, and not those of the member that happens to be last."""
    token = _in_place_of_own.set(tags)
    try:
        yield
    finally:
        _in_place_of_own.reset(token)


def array_literal(tags: Tags) -> str | None:
    """As text, because a statement for many messages cannot take an array of arrays."""
    quoted = (tag.replace("\\", "\\\\").replace('"', '\\"') for tag in to_column(tags) or ())
    return '{"' + '","'.join(quoted) + '"}' if tags else None


def set_on_claim(runner: Runner, claim: endings.Claim, tags: Tags) -> None:
    statement = "UPDATE workhorse.message SET tags = $3 WHERE id = $2 AND (consumer = $1) IS TRUE"
    runner.run(statement, claim.holder, claim.message_id, to_column(tags), prepare=True)
