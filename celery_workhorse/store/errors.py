"""What can go wrong between this package and PostgreSQL."""

from celery_workhorse.contracts.errors import WorkhorseError


class ConfigurationError(WorkhorseError):
    """A URL or an option that cannot work."""


class ConnectionLost(WorkhorseError):
    """The server is unreachable, silent or read-only. The statement may or may not have taken effect."""


class StatementError(WorkhorseError):
    """PostgreSQL refused a statement."""

    def __init__(self, message: str, sqlstate: str = "") -> None:
        super().__init__(message)
        self.sqlstate = sqlstate

    @property
    def is_conflict(self) -> bool:
        """A deadlock or a serialization failure: nothing was written, and a second try can succeed."""
        return self.sqlstate in {"40001", "40P01"}


class SchemaError(WorkhorseError):
    """The database's schema is missing or behind, and may not be installed from here."""


class StaleSelection(WorkhorseError):
    """The producer chose a contract version from an outdated policy. Nothing was written."""
