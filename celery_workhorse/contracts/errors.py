"""The errors that users catch.

A result backend rebuilds an error as ``cls(*error.args)``, so ``args`` holds every field, in order.
No field ever holds a part of a payload or a result.
"""

import traceback
from collections.abc import Sequence
from typing import Literal

Kind = Literal["payload", "result"]
VersionName = int | str

# The largest message, and so the highest that any limit can be set.
MAX_BYTES = 64 * 1024 * 1024


class WorkhorseError(Exception):
    """Base of every error that this package raises."""


class ContractDefinitionError(WorkhorseError):
    """A contract that cannot work as it is written."""


class _DescribedError(WorkhorseError):
    def __repr__(self) -> str:
        # Celery logs an error's repr, and that is where the cure has to be read.
        return f"{type(self).__name__}({str(self)!r})"


class ContractConflictError(_DescribedError):
    """The code's version differs from the one that is stored under its name."""

    def __init__(self, task: str, version: VersionName, changes: Sequence[str] = ()) -> None:
        super().__init__(task, version, list(changes))
        self.task = task
        self.version = version
        self.changes = tuple(changes)

    def __str__(self) -> str:
        return (
            f"Version {self.version} of {self.task} differs from the stored one"
            f"{' in: ' + ', '.join(self.changes) if self.changes else ''}. Queued tasks rely on it, so put "
            "it back and add a new version. If it is no longer in use, run "
            f"`celery workhorse contracts forget {self.task} {self.version}`."
        )


class ContractValidationError(_DescribedError):
    """A payload or a result that its version does not allow. ``schema_path`` is a JSON Pointer."""

    def __init__(
        self, task: str, version: VersionName | None, kind: Kind, schema_path: str, reason: str = ""
    ) -> None:
        super().__init__(task, version, kind, schema_path, reason)
        self.task = task
        self.version = version
        self.kind = kind
        self.schema_path = schema_path
        self.reason = reason

    def __str__(self) -> str:
        version = "" if self.version is None else f" for version {self.version}"
        place = f" (schema path {self.schema_path})" if self.schema_path else ""
        reason = f": {self.reason}" if self.reason else ""
        return f"The {self.kind} of {self.task} is not valid{version}{reason}{place}."


class SizeLimitError(_DescribedError):
    """A payload or a result that is larger than its limit."""

    def __init__(self, task: str, kind: Kind, actual_bytes: int, max_bytes: int) -> None:
        super().__init__(task, kind, actual_bytes, max_bytes)
        self.task = task
        self.kind = kind
        self.actual_bytes = actual_bytes
        self.max_bytes = max_bytes

    def __str__(self) -> str:
        higher = (
            f", or raise the version's max_{self.kind}_bytes or the setting workhorse_max_{self.kind}_bytes."
            if self.max_bytes < MAX_BYTES
            else ": no limit can be higher."
        )
        return (
            f"The {self.kind} of {self.task} has at least {self.actual_bytes:,} bytes, and the limit is "
            f"{self.max_bytes:,}. Pass a reference to the data{higher}"
        )


class ContractUnavailableError(_DescribedError):
    """A version that this code does not have."""

    def __init__(self, task: str, version: VersionName, reason: str = "") -> None:
        super().__init__(task, version, reason)
        self.task = task
        self.version = version
        self.reason = reason

    def __str__(self) -> str:
        return f"Version {self.version} of {self.task} is not available. {self.reason}".strip()


class MigrationError(_DescribedError):
    """A step between two versions raised, or returned something that its target does not allow."""

    def __init__(
        self, task: str, from_version: VersionName, to_version: VersionName, reason: str = ""
    ) -> None:
        super().__init__(task, from_version, to_version, reason)
        self.task = task
        self.from_version = from_version
        self.to_version = to_version
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"The step of {self.task} from version {self.from_version} to version {self.to_version} failed. "
            f"{self.reason}"
        ).strip()


class DecryptionError(_DescribedError):
    """An encrypted value that cannot be read. ``missing_key`` is its key's id, if that is all it lacks."""

    def __init__(self, task: str, reason: str, missing_key: str | None = None) -> None:
        super().__init__(task, reason, missing_key)
        self.task = task
        self.reason = reason
        self.missing_key = missing_key

    def __str__(self) -> str:
        return f"A sensitive value of {self.task} cannot be decrypted. {self.reason}"


class RedactedTaskError(_DescribedError):
    """Stands for an error whose text could hold a sensitive value. ``stack`` lists its files and lines."""

    # A slot, because pickle, copy and the result backends take only ``args`` and ``__dict__``.
    __slots__ = ("_original",)
    _original: BaseException | None

    # Whether the original is among the task's ``throws``.
    expected = False

    def __init__(self, error_type: str, stack: Sequence[str] = ()) -> None:
        super().__init__(error_type, list(stack))
        self.error_type = error_type
        self.stack = tuple(stack)
        self._original = None

    def original(self) -> BaseException | None:
        """The error that this one replaced, for the task's ``on_failure`` and ``on_retry``.

        None in a copy, and so in any other process. The original's text can hold sensitive values.
        """
        return self._original

    def __str__(self) -> str:
        frames = "".join(f"\n  {frame}" for frame in self.stack)
        return (
            f"{self.error_type} was raised; its text is withheld because the task has sensitive keys.{frames}"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.error_type!r})"


def redact_error(error: BaseException) -> RedactedTaskError:
    # The innermost frames: a runaway recursion has a thousand.
    entries = traceback.extract_tb(error.__traceback__, limit=-50)
    stack = [f'File "{entry.filename}", line {entry.lineno}, in {entry.name}' for entry in entries]
    return with_original(RedactedTaskError(type(error).__name__, stack), error)


def with_original(redacted: RedactedTaskError, original: BaseException | None) -> RedactedTaskError:
    redacted._original = original
    return redacted
