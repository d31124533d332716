"""The calls that have a tag's value in their arguments, but not the tag.

Their producer lacked the task's code, or had a release without the tag, and no worker has started them.
Only the app's code can tell them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db import claims
from celery_workhorse.message import TaskMessage, UndecodableError, accepted_by
from celery_workhorse.operations import decoding, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.erasure.sql import Table
from celery_workhorse.operations.versions.contracts import has_tasks
from celery_workhorse.task import flow_keys, previous_names, tagging
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.task.tag_options import tagged_arguments

_BATCH = 500

# In these, $1 is the tag's name and =.
_LACKS_TAG = "NOT EXISTS (SELECT FROM unnest(tags) tag WHERE tag ^@ $1)"

_CANDIDATES = f"""
SELECT id FROM workhorse.{{}} WHERE task = ANY ($2) AND task_id IS NOT NULL AND {_LACKS_TAG} ORDER BY id + 0
"""

_FIRST_CALLS = f"""
SELECT id, task, task_id, envelope, body FROM workhorse.{{0}} WHERE id = ANY ((
    SELECT workhorse.within_bytes(array_agg(id), array_agg(size), {claims.CLAIM_BYTES}) FROM (
        SELECT id, octet_length(body) AS size FROM workhorse.{{0}} WHERE id = ANY ($1) ORDER BY id) sized
)::bigint[]) ORDER BY id
"""

_ADD_TAG = f"UPDATE workhorse.{{}} SET tags = ($1 || $2::text) || tags WHERE id = ANY ($3) AND {_LACKS_TAG}"


def find(admin: Admin, table: Table, name: str, value: str) -> list[int]:
    """The ids of their rows, among the messages or the dead letters."""
    if not has_tasks(admin.app):
        return []
    registry = ContractRegistry.of(admin.app)
    tasks = {
        stored_as: task
        for task in list(registry.tasks)
        if (tagged := tagged_arguments(registry, task)) and name in tagged.places
        for stored_as in (task, *previous_names.names_of(registry.tasks[task]))
    }
    if not tasks:
        return []
    tasks |= {task: task for task in signatures.MAPS}
    rows = statements.read(admin.database, _CANDIDATES.format(table.name), f"{name}=", list(tasks))
    return [
        row_id
        for row_id, task, *call in _calls(admin, table, [row_id for (row_id,) in rows])
        if _value_in(registry, name, tasks[task], *call) == value
    ]


def add_tag(admin: Admin, table: Table, name: str, value: str) -> None:
    if ids := find(admin, table, name, value):
        with statements.transaction(admin.database) as connection:
            connection.run(_ADD_TAG.format(table.name), f"{name}=", value, ids)


def _calls(admin: Admin, table: Table, ids: Sequence[int]) -> Iterator[Sequence[Any]]:
    for start in range(0, len(ids), _BATCH):
        batch = ids[start : start + _BATCH]
        while batch and (rows := statements.read(admin.database, _FIRST_CALLS.format(table.name), batch)):
            yield from rows
            batch = [row_id for row_id in batch if row_id > rows[-1][0]]


def _value_in(
    registry: ContractRegistry, name: str, task: str, task_id: str, envelope: str, body: bytes
) -> str | None:
    try:
        message = TaskMessage.stored(envelope, body, accepted_by(registry.app))
        fields = previous_names.renamed_fields(registry.tasks[task], message.fields)
        return tagging.of_call(registry, flow_keys.call_in(task, message, fields), task_id).get(name)
    except (WorkhorseError, UndecodableError, *decoding.MALFORMED):
        return None
