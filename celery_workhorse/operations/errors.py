"""Why an operator's request was not carried out."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db.errors import SchemaError, StatementError

_INSUFFICIENT_PRIVILEGE = "42501"


class NextStep(NamedTuple):
    """What an operator can do about a message. A command names its flag for it, and a page has a button."""

    kind: Literal[
        "baseline",
        "cancel",
        "detach",
        "discard",
        "force",
        "ignore",
        "list_blocked",
        "list_contracts",
        "list_dead",
        "list_queues",
        "pin",
        "redrive",
        "resume_chord",
        "resume_queue",
        "resume_tasks",
        "rollback",
        "show_task",
        "unpin",
    ]
    id: str | None = None
    task: str | None = None
    version: str | None = None
    queue: str | None = None
    # Each is NAME=VALUE.
    tags: Sequence[str] = ()


class SkippedMessage(NamedTuple):
    """One that an action on many has left as it was."""

    id: str
    reason: str
    next_steps: Sequence[NextStep] = ()


class OperationError(WorkhorseError):
    def __init__(self, message: str, *, next_steps: Sequence[NextStep] = ()) -> None:
        super().__init__(message)
        self.next_steps = next_steps


class BadRequest(OperationError):
    """A filter or a cursor that cannot work. ``field`` names the filter."""

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NotFound(OperationError):
    """No such task, queue or contract. Unless ``searched_all``, a longer search may yet find it."""

    def __init__(
        self, message: str, *, searched_all: bool = True, next_steps: Sequence[NextStep] = ()
    ) -> None:
        super().__init__(message, next_steps=next_steps)
        self.searched_all = searched_all


class Refused(OperationError):
    """The action would do harm. Nothing was changed."""


def next_steps_of(error: Exception) -> Sequence[NextStep]:
    return error.next_steps if isinstance(error, OperationError) else ()


def code_of(error: WorkhorseError, codes: Mapping[type[WorkhorseError], int], default: int) -> int:
    """An exit code or an HTTP status. A subclass has that of its base."""
    return next((code for kind, code in codes.items() if isinstance(error, kind)), default)


def explained(error: WorkhorseError) -> WorkhorseError:
    """A failed statement as what it means to an operator, where that is known."""
    if not isinstance(error, StatementError):
        return error
    if not error.sqlstate:
        # It never reached the server: a name that PostgreSQL cannot hold.
        return BadRequest(str(error))
    if error.sqlstate == _INSUFFICIENT_PRIVILEGE:
        return SchemaError(
            f"The URL's role lacks a right: {error}. To look, it needs USAGE on the schema and SELECT on its "
            "tables, not only on the views; to act, also INSERT, UPDATE and DELETE. Only the database's "
            "owner can run `migrate`."
        )
    return StatementError(f"PostgreSQL refused a statement: {error}.", error.sqlstate)
