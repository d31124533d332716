"""How an operator's statement is built and run. Unlike a worker's, it may scan a whole table."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from celery_workhorse.db import schema
from celery_workhorse.db.connection import Connection, Row
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import SchemaError

# A scan of many millions of rows is silent for longer than the usual deadline.
_DEADLINE_SECONDS = 300

# Compiling takes longer than most of these run. One timeout ends a scan whose reader has given up;
# the other frees the locks of a command that was suspended.
_SETTINGS = """
SELECT set_config('jit', 'off', true), set_config('statement_timeout', $1, true),
    set_config('idle_in_transaction_session_timeout', '60s', true)
"""


class ExistingDatabase(Database):
    """Never installs or upgrades: a look at the wrong database, or from newer code, must change nothing."""

    def connect(self, deadline: float | None = None, *, check_schema: bool = True) -> Connection:
        connection = super().connect(deadline, check_schema=False)
        try:
            if check_schema and (problem := schema_problem(connection)):
                raise SchemaError(" ".join(problem))
        except BaseException:
            connection.close()
            raise
        return connection

    @classmethod
    def like(cls, database: Database) -> Database:
        key = (cls, frozenset(database.parameters.items()), database.options)
        return cls._shared.setdefault(key, cls(database.parameters, database.options))


def schema_problem(connection: Connection) -> tuple[str, str] | None:
    """What is wrong with the schema, and the cure."""
    installed = schema.installed(connection)
    cure = "Run `celery workhorse migrate` as the database's owner"
    if not installed.version:
        return (
            f'The schema "{connection.schema}" is not installed in this database.',
            f"{cure}. If the app uses another schema, name it with `celery workhorse --schema NAME`.",
        )
    if installed.is_behind:
        return f'The schema "{connection.schema}" is behind: it {installed.shortfall}.', f"{cure}."
    return None


@contextlib.contextmanager
def transaction(database: Database) -> Iterator[Connection]:
    with database.transaction() as connection, connection.allowing(_DEADLINE_SECONDS):
        connection.run(_SETTINGS, f"{_DEADLINE_SECONDS}s")
        yield connection


def read(database: Database, sql: str, *params: Any) -> list[Row]:
    with transaction(database) as connection:
        return connection.run(sql, *params)


@dataclasses.dataclass
class Where:
    """Only the conditions that were asked for, so that the planner sees no ``OR $1 IS NULL``."""

    conditions: list[str] = dataclasses.field(default_factory=list)
    params: list[Any] = dataclasses.field(default_factory=list)

    def add(self, condition: str, value: Any) -> "Where":
        """``?`` stands for the value. With a value of None the condition is left out."""
        if value is not None:
            self.conditions.append(condition.replace("?", self.param(value)))
        return self

    def param(self, value: Any) -> str:
        self.params.append(value)
        return f"${len(self.params)}"

    def __str__(self) -> str:
        return " AND ".join(self.conditions) or "true"
