"""What is stored under each encryption key, and moving all of it to the newest."""

import collections
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from celery_workhorse.contracts.errors import DecryptionError
from celery_workhorse.db import audit, leases
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.encryption.keyring import SETTING, Keyring
from celery_workhorse.message import UndecodableError
from celery_workhorse.operations import statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters.redrive import NAMED
from celery_workhorse.operations.errors import Refused, SkippedMessage
from celery_workhorse.operations.keys import sql
from celery_workhorse.operations.keys.row_secrets import RowReader
from celery_workhorse.operations.keys.sql import Kind, StoredRow
from celery_workhorse.operations.text import counted
from celery_workhorse.operations.verdict import Meter

# In the order in which a value can move, so that one that moves during a scan is met again.
_KINDS: tuple[Kind, ...] = (
    "schedules",
    "finish_records",
    "chord_parts",
    "chord_bodies",
    "messages",
    "dead_letters",
)

# Most tasks that are running have ended by then.
_PAUSES_SECONDS = (0.1, 0.4, 1.5)

_IN_USE = "A worker has it. Run this again when that worker has finished it or stopped."


class Stored(NamedTuple):
    """Counts of rows, and not of the values in them."""

    messages: int = 0
    dead_letters: int = 0
    chord_parts: int = 0
    chord_bodies: int = 0
    finish_records: int = 0
    schedules: int = 0

    def in_words(self) -> str:
        nouns = ("message", "dead letter", "chord part", "stored chord", "finish_on record", "schedule")
        return ", ".join(counted(count, noun) for count, noun in zip(self, nouns, strict=True) if count)


class KeyUse(NamedTuple):
    key_id: str
    # Its place in this app's setting, from 1. None if the app lacks it.
    position: int | None
    stored: Stored
    # The live workers that hold it, and those of them that encrypt with it.
    workers: list[str]
    encrypting: list[str]


class Listing(NamedTuple):
    keys: list[KeyUse]
    # What holds a sensitive value that is not encrypted, and what could not be searched for one.
    plain: Stored
    unreadable: Stored
    workers_without_keys: list[str]

    def remarks(self) -> Iterator[str]:
        if any(self.plain):
            yield f"Sensitive values are not encrypted in {self.plain.in_words()}."
        if any(self.unreadable):
            yield f"Could not search {self.unreadable.in_words()} for values that are not encrypted."
        if self.keys and self.workers_without_keys:
            yield f"Workers with no key: {', '.join(self.workers_without_keys)}."


class Rotation(NamedTuple):
    key_id: str
    rotated: Stored
    left: int
    reasons: list[SkippedMessage]


def listing(admin: Admin, meter: Meter, limit: int | None = None) -> Listing:
    """Needs no key. ``limit`` bounds the rows of each kind that are searched."""
    reader, workers = _reader(admin), leases.key_ids_by_worker(admin.database)
    by_key: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    plain: collections.Counter[str] = collections.Counter()
    unreadable: collections.Counter[str] = collections.Counter()
    for kind, rows in _batches(admin, meter, "Reading", limit):
        for row in rows:
            try:
                secrets = reader.secrets(kind, row)
            except UndecodableError:
                unreadable[kind] += 1
                continue
            plain[kind] += secrets.has_plain
            for key_id in () if kind in ("messages", "dead_letters") else secrets.key_ids:
                by_key[key_id][kind] += 1
    for kind, key_id, count in sql.count_messages_by_key(admin.database):
        by_key[key_id][kind] = count
    own = Keyring.of(admin.app).ids
    keys = [
        KeyUse(
            key_id,
            own.index(key_id) + 1 if key_id in own else None,
            Stored(**by_key[key_id]),
            [name for name, held in workers if key_id in held],
            [name for name, held in workers if held[:1] == [key_id]],
        )
        for key_id in dict.fromkeys([*own, *sorted({*by_key, *(one for _, held in workers for one in held)})])
    ]
    return Listing(keys, Stored(**plain), Stored(**unreadable), [name for name, held in workers if not held])


def rotate(admin: Admin, *, dry_run: bool, meter: Meter) -> Rotation:
    """Each batch is one transaction, so an interrupted run can be repeated."""
    keyring = Keyring.of(admin.app)
    if not keyring:
        raise ConfigurationError(f"This app has no {SETTING}. Put `-A APP` before the word `workhorse`.")
    newest = keyring.ids[0]
    # A worker with no keys at all may be one that serves only tasks without secrets.
    if behind := [
        name for name, held in leases.key_ids_by_worker(admin.database) if held and newest not in held
    ]:
        raise Refused(
            f"The worker {behind[0]} lacks the newest key, {newest}, and could not run what is encrypted "
            "with it. Give every worker that key first."
        )
    run = _Run(admin, newest, dry_run)
    in_use = [(kind, run.over(kind, rows)) for kind, rows in _batches(admin, meter, "Encrypting")]
    for pause in _PAUSES_SECONDS:
        if in_use := [(kind, rows) for kind, rows in in_use if rows]:
            time.sleep(pause)
            in_use = [
                (
                    kind,
                    run.over(kind, sql.fetch(_database(admin, kind), kind, [r.key for r in rows])),
                )
                for kind, rows in in_use
            ]
    for _, rows in in_use:
        for row in rows:
            run.leave(row, _IN_USE)
    return Rotation(newest, Stored(**run.rotated), run.left, run.reasons)


class _Run:
    def __init__(self, admin: Admin, newest: str, dry_run: bool) -> None:
        self._admin = admin
        self._reader = _reader(admin)
        self._newest = newest
        self._dry_run = dry_run
        self.rotated: collections.Counter[str] = collections.Counter()
        self.left = 0
        self.reasons: list[SkippedMessage] = []

    def over(self, kind: Kind, rows: list[StoredRow]) -> list[StoredRow]:
        """Returns those to try again, without their data."""
        changes = [(row, new) for row in rows if (new := self._rotated(kind, row))]
        replaced = (
            self._replace(kind, changes) if changes and not self._dry_run else {r.key for r, _ in changes}
        )
        self.rotated[kind] += len(replaced)
        return [row._replace(data=b"", context=None) for row, _ in changes if row.key not in replaced]

    def leave(self, row: StoredRow, reason: str) -> None:
        self.left += 1
        if len(self.reasons) < NAMED:
            self.reasons.append(SkippedMessage(str(row.task_id), reason))

    def _rotated(self, kind: Kind, row: StoredRow) -> StoredRow | None:
        try:
            secrets = self._reader.secrets(kind, row)
            if secrets.has_plain or secrets.key_ids - {self._newest}:
                return secrets.rotated()
        except (DecryptionError, UndecodableError) as error:
            self.leave(row, str(error))
        return None

    def _replace(self, kind: Kind, changes: list[tuple[StoredRow, StoredRow]]) -> set[tuple[Any, ...]]:
        with statements.transaction(_database(self._admin, kind)) as connection:
            if replaced := sql.replace(connection, kind, changes):
                audit.record(connection, self._admin.actor, "rotate", self._newest, **{kind: len(replaced)})
        return replaced


def _reader(admin: Admin) -> RowReader:
    # The tasks' modules hold their contracts, and may register the types that their arguments have.
    admin.app.loader.import_default_modules()
    return RowReader(admin)


def _database(admin: Admin, kind: Kind) -> Database:
    return admin.results if kind.startswith("chord") else admin.database


def _batches(
    admin: Admin, meter: Meter, label: str, limit: int | None = None
) -> Iterator[tuple[Kind, list[StoredRow]]]:
    with meter(label, sum(sql.count(_database(admin, kind), kind) for kind in _KINDS)) as progress:
        for kind in _KINDS:
            seen = 0
            for rows in sql.batches(_database(admin, kind), kind):
                yield kind, rows
                progress(len(rows))
                if limit is not None and (seen := seen + len(rows)) >= limit:
                    break
