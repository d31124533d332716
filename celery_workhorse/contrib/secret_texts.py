"""The sensitive values that a task was given, and how to take them out of text that it has written."""

import json
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar
from urllib.parse import quote, quote_plus

from celery_workhorse.contracts.json_values import NotJSON, TooLarge, json_view
from celery_workhorse.task.requests import redacted_call, sensitive_of

FILTERED = "[Filtered]"

# A shorter secret would match unrelated text all over, so it is replaced only where it stands alone.
_MIN_PART_LENGTH = 6

# A smaller number is more likely a line number or a count than the secret.
_MIN_NUMBER_LENGTH = 6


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
        if not sensitive_of(task.app, task.request):
            return None
        return cls._live.setdefault(id(task.request), cls(task))

    @classmethod
    def live(cls) -> list["SensitiveCall"]:
        """Of every thread."""
        return [call for reference in cls._live.valuerefs() if (call := reference())]

    @property
    def secrets(self) -> set[str]:
        if self._secrets is not None:
            return self._secrets
        request = self.request
        attempt = request.workhorse_attempt
        # The call as it was sent counts too, because a migration may have changed a value.
        real = [request.args, request.kwargs, attempt and [attempt.call.args, attempt.call.kwargs]]
        hidden = set(_texts_in(real)) - set(_texts_in(redacted_call(self.task.app, request)))
        secrets = {spelling for text in hidden if text for spelling in _spellings(text)}
        if attempt:
            # Until then, decryption and migration can still change them.
            self._secrets = secrets
        return secrets


def _texts_in(value: Any) -> Iterator[str]:
    """Each value in it, as it would be printed."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if id(item) in seen or item is None or isinstance(item, bool):
            continue
        seen[id(item)] = item
        if isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
        elif isinstance(item, bytes):
            yield from (item.decode(errors="replace"), repr(item)[2:-1])
        elif isinstance(item, str):
            yield item
        elif isinstance(item, int | float):
            yield from [str(item)] * (len(str(item)) >= _MIN_NUMBER_LENGTH)
        else:
            yield str(item)
            try:
                pending.append(json_view(item)[0])
            except (NotJSON, TooLarge):
                pending.append(getattr(item, "__dict__", None))


def _spellings(text: str) -> set[str]:
    """As it looks in a repr, in JSON and in a URL, and each line by itself."""
    raw = text.encode(errors="replace")
    lines = (line for line in text.splitlines() if len(line) >= _MIN_PART_LENGTH)
    escaped = (repr(text), json.dumps(text), json.dumps(text, ensure_ascii=False))
    return {text, *(one[1:-1] for one in escaped), quote(raw), quote(raw, ""), quote_plus(raw), *lines}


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
