"""The stored rows that several features read, before anything in them is decoded or redacted."""

from datetime import datetime
from typing import NamedTuple


class StoredMessage(NamedTuple):
    row_id: int
    task_id: str | None
    task: str
    version: str | None
    envelope: str
    body: bytes
    # Of a dead letter.
    reason: str | None = None
    error: str | None = None


class WithheldErrors(NamedTuple):
    """An error's text is withheld for these tasks and for calls with these keys, but not for these types."""

    tasks: list[str]
    result_keys: list[str]
    value_free_types: list[str]


class Content(NamedTuple):
    envelope: str
    body: bytes
    error: str | None
    traceback: str | None


class Result(NamedTuple):
    task: str | None
    state: str
    stored_at: datetime
    content_type: str
    meta: bytes
    tags: list[str] | None = None
