"""What can go wrong between this package and PostgreSQL."""

import sys

from celery_workhorse.contracts.errors import WorkhorseError

# A stored failure names the module of its error, and those of formats 1 and 2 have this name for it.
sys.modules["celery_workhorse.store.errors"] = sys.modules[__name__]


class ConfigurationError(WorkhorseError):
    """A URL or an option that cannot work."""


class ConnectionLost(WorkhorseError):
    """The server is unreachable, silent or read-only. The statement may or may not have taken effect."""


class ConnectionRefused(ConnectionLost):
    """The server has no such database or role, or refuses the login.

    Only a worker waits for that to change, and only at a database that it depends on.
    """

    is_at_own_database = False


class LockTimeout(ConnectionLost):
    """A statement has waited too long for another transaction. Nothing was written."""


class LeaseLostError(WorkhorseError):
    """This worker no longer has the task's claim, so another one runs the task or has run it."""


class StatementError(WorkhorseError):
    """PostgreSQL refused a statement."""

    def __init__(self, message: str, sqlstate: str = "") -> None:
        super().__init__(message)
        self.sqlstate = sqlstate

    @property
    def is_conflict(self) -> bool:
        """A deadlock or a serialization failure: nothing was written, and a second try can succeed."""
        return self.sqlstate in {"40001", "40P01"}

    @property
    def is_transient(self) -> bool:
        """A conflict, a statement timeout or a lock timeout. Nothing was written, and waiting can help."""
        return self.is_conflict or self.sqlstate in {"57014", "55P03"}


class SchemaError(WorkhorseError):
    """The database's schema is missing or behind, and may not be installed from here."""


class StaleSelection(WorkhorseError):
    """The producer chose a contract version from an outdated policy. Nothing was written."""
