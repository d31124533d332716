"""The filters and functions that the templates use to show values."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from typing import Any

import flask

from celery_workhorse.dashboard.blueprints import pages
from celery_workhorse.operations import text

# A longer text is cut, because it could freeze the browser.
_MAX_CHARACTERS = 200_000

# A text is folded if it has more than this.
_UNFOLDED_LINES = 24
_UNFOLDED_CHARACTERS = 1500

# A page refreshes after this many seconds, or this many times as long as it took to load if that is more.
REFRESH_SECONDS = 5
REFRESH_FACTOR = 40


@pages.app_template_global()
def freshness() -> dict[str, Any]:
    return {"as_of": datetime.now(timezone.utc), "seconds": REFRESH_SECONDS, "factor": REFRESH_FACTOR}


def finalize(value: Any) -> Any:
    """Runs before Jinja's escaping, on everything that a template prints."""
    if value is None:
        return ""
    return text.printable(value, lines=True) if type(value) is str else value


def task_url(task_id: str, near: str | None = None) -> str:
    """Browsers and proxies rewrite the slashes and dots of a path, so an unusual id goes in the query."""
    if re.fullmatch(r"\w[\w.:@-]*", task_id, re.ASCII):
        return flask.url_for("pages.task", task_id=task_id, near=near)
    return flask.url_for("pages.tasks", id=task_id, near=near)


def _json(value: Any) -> str:
    return text.as_json(value, ascii_only=False)


def _start_of(whole: str) -> str:
    return "\n".join(whole[:_UNFOLDED_CHARACTERS].split("\n")[:_UNFOLDED_LINES])


def _split_at(sentence: str, ids: Iterable[str | None]) -> list[str]:
    """Every second piece is one of the ids. An id may be a plain word, so it must stand alone."""
    choices = "|".join(map(re.escape, sorted(filter(None, ids), key=len, reverse=True)))
    return re.split(rf"(?<![\w-])({choices})(?![\w-])", sentence) if choices else [sentence]


def _cut(whole: str, limit: int = _MAX_CHARACTERS) -> str:
    """Keeps both ends, because a traceback's last lines say most."""
    if len(whole) <= limit:
        return whole
    mark = f"… {len(whole) - limit:,} characters are cut here; `tasks show` prints them …"
    return f"{whole[: limit // 2]}\n{mark}\n{whole[-(limit // 2) :]}"


FILTERS: dict[str, Callable[..., Any]] = {
    "counted": text.counted,
    "cut": _cut,
    "duration": text.duration,
    "header": lambda value, name: text.header(name, value),
    "json": _json,
    "moment": text.moment,
    "number": "{:,}".format,
    "one_line": text.printable,
    "relative": text.relative,
    "split_at": _split_at,
    "start_of": _start_of,
}
