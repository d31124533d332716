"""The sensitive values that a task was given, and how to take them out of text that it has written."""

import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, ClassVar

from celery_workhorse.contracts.redaction.texts import Texts, strings_in
from celery_workhorse.task.call_secrets import secrets_of
from celery_workhorse.task.requests import redacted_call, sensitive_of

FILTERED = "[Filtered]"

# A shorter secret would match unrelated text all over, so it is replaced only where it stands alone.
_MIN_PART_LENGTH = 6


class SensitiveCall:
    """A request with sensitive keys. It counts as live for as long as anything refers to it."""

    _live: ClassVar[weakref.WeakValueDictionary[int, "SensitiveCall"]] = weakref.WeakValueDictionary()

    def __init__(self, task: Any) -> None:
        self.task = task
        self.request = task.request
        self._secrets: set[str] | None = None

    @classmethod
    def of(cls, task: Any) -> "SensitiveCall | None":
        """For the task's current request."""
        secrets = secrets_of(task.app, task.request)
        if not (secrets.has_match or secrets.hides_arguments or sensitive_of(task.app, task.request)):
            return None
        return cls._live.setdefault(id(task.request), cls(task))

    @classmethod
    def live(cls) -> list["SensitiveCall"]:
        """Of every thread."""
        return [call for reference in cls._live.valuerefs() if (call := reference())]

    @property
    def has_marked_keys(self) -> bool:
        """Whether a contract has marked any, and not only a name or the app's own reprs."""
        return bool(sensitive_of(self.task.app, self.request))

    @property
    def secrets(self) -> set[str]:
        if self._secrets is not None:
            return self._secrets
        request = self.request
        attempt = request.workhorse_attempt
        # The call as it was sent counts too, because a migration may have changed a value.
        real = [request.args, request.kwargs, attempt and [attempt.call.args, attempt.call.kwargs]]
        hidden = set(strings_in(real)) - set(strings_in(redacted_call(self.task.app, request)))
        secrets = set((Texts.of(hidden) | secrets_of(self.task.app, request).texts).spellings)
        if attempt:
            # Until then, decryption and migration can still change them.
            self._secrets = secrets
        return secrets


def without(secrets: Iterable[str], value: Any, *, keep: Collection[str] = ()) -> Any:
    """A copy of JSON-like data with each secret replaced. The values of the keys in ``keep`` stay."""
    # One search for each secret, since most values hold none.
    whole = "\0".join(_strings_and_keys(value))
    found = sorted({secret for secret in secrets if secret in whole}, key=len, reverse=True)
    return _replace(found, value, keep) if found else value


def _strings_and_keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _strings_and_keys([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings_and_keys(item)
    elif isinstance(value, str | int | float):
        yield str(value)


def _replace(secrets: list[str], value: Any, keep: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {
            _replace_parts(secrets, key) if isinstance(key, str) else key: (
                item if key in keep and not isinstance(item, dict | list) else _replace(secrets, item, keep)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_replace(secrets, item, keep) for item in value]
    if isinstance(value, str | int | float) and not isinstance(value, bool) and str(value) in secrets:
        return FILTERED
    return _replace_parts(secrets, value) if isinstance(value, str) else value


def _replace_parts(secrets: list[str], text: str) -> str:
    for secret in secrets:
        if len(secret) >= _MIN_PART_LENGTH:
            text = text.replace(secret, FILTERED)
    return text
