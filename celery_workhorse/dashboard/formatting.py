"""The filters and functions that the templates use to show values."""

import re
from collections.abc import Callable
from typing import Any

import flask

from celery_workhorse.admin import text

# A longer payload is cut, because it could freeze the browser.
_MAX_VALUE_CHARACTERS = 200_000


def finalize(value: Any) -> Any:
    """Runs before Jinja's escaping, on everything that a template prints."""
    if value is None:
        return ""
    return text.printable(value, lines=True) if type(value) is str else value


def task_url(task_id: str) -> str:
    """Browsers and proxies rewrite the slashes and dots of a path, so an unusual id goes in the query."""
    if re.fullmatch(r"\w[\w.:@-]*", task_id, re.ASCII):
        return flask.url_for("pages.task", task_id=task_id)
    return flask.url_for("pages.tasks", id=task_id)


def _json(value: Any) -> str:
    shown = text.as_json(value, ascii_only=False)
    if len(shown) <= _MAX_VALUE_CHARACTERS:
        return shown
    rest = len(shown) - _MAX_VALUE_CHARACTERS
    return f"{shown[:_MAX_VALUE_CHARACTERS]}\n… and {rest:,} more characters; `tasks show` prints all."


FILTERS: dict[str, Callable[..., str]] = {
    "counted": text.counted,
    "duration": text.duration,
    "json": _json,
    "moment": text.moment,
    "number": "{:,}".format,
    "relative": text.relative,
}
