"""Printing and exit codes for the commands. These functions escape control characters in users' text."""

import contextlib
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import click

from celery_workhorse.cli.next_steps import worded
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost, SchemaError
from celery_workhorse.operations import text
from celery_workhorse.operations.errors import (
    BadRequest,
    NotFound,
    SkippedMessage,
    code_of,
    explained,
    next_steps_of,
)
from celery_workhorse.operations.paging import Place, Position

# The exit codes. Click itself ends with 2 for wrong usage.
PROBLEM = 1
USAGE = 2
UNAVAILABLE = 3
NOT_FOUND = 4

# A longer cell sticks out of its column, so that it does not push every other row off the screen.
_WIDEST_COLUMN = 120

_EXIT_CODES = {
    BadRequest: USAGE,
    ConfigurationError: USAGE,
    ConnectionLost: UNAVAILABLE,
    SchemaError: UNAVAILABLE,
    NotFound: NOT_FOUND,
}


def as_click_error(error: WorkhorseError) -> click.ClickException:
    error = explained(error)
    message = worded(str(error), next_steps_of(error))
    # Later lines are indented, so that a name with a line break in it cannot pass for another message.
    lines = (text.printable(line.strip("\t")) for line in message.split("\n"))
    problem = click.ClickException("\n  ".join(lines))
    problem.exit_code = code_of(error, _EXIT_CODES, PROBLEM)  # type: ignore[misc]
    return problem


def wants_quick_answer(as_json: bool) -> bool:
    """A person at a terminal can be told that an answer is partial. A script must get the whole one."""
    return not as_json and sys.stdout.isatty()


def print_line(line: str = "", *, stderr: bool = False) -> None:
    """Notes for the reader go to stderr, so that a pipe gets only the command's result."""
    click.echo(text.printable(line), err=stderr)


def print_block(title: str, lines: str) -> None:
    print_line()
    print_line(title)
    for line in lines.rstrip("\n").split("\n"):
        print_line(f"  {line}")


def print_json(value: Any) -> None:
    click.echo(text.as_json(value))


def as_text(value: object) -> str | None:
    """Keeps a table from formatting a number that is not a count, such as a version, as a count."""
    return None if value is None else str(value)


def cell(value: object) -> str:
    if value is None or value == []:
        return "-"
    if isinstance(value, datetime):
        return text.moment(value)
    if isinstance(value, list):
        return ", ".join(map(cell, value))
    return f"{value:,}" if type(value) is int else text.printable(str(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str) -> None:
    given = list(rows)
    if not given:
        print_line(empty, stderr=True)
        return
    lines = [[heading.upper() for heading in headings], *([cell(value) for value in row] for row in given)]
    columns = (map(_width, column) for column in zip(*lines, strict=True))
    widths = [max(width for width in column if width <= _WIDEST_COLUMN) for column in columns]
    counts = [all(type(value) is int for value in column) for column in zip(*given, strict=True)]
    for line in lines:
        cells = []
        for content, width, is_count in zip(line, widths, counts, strict=True):
            padding = " " * (width - _width(content))
            cells.append(padding + content if is_count else content + padding)
        click.echo("  ".join(cells).rstrip())


def _width(content: str) -> int:
    if content.isascii():
        return len(content)
    spacing = (c for c in content if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)


def print_fields(pairs: Iterable[tuple[str, object]]) -> None:
    shown = [(label, value) for label, value in pairs if value is not None and value != []]
    width = max(len(label) for label, _ in shown)
    for label, value in shown:
        click.echo(f"{label.ljust(width)}  {cell(value)}")


def print_skipped(total: int, reasons: Sequence[SkippedMessage], dry_run: bool) -> None:
    if total:
        some = f"; the first {len(reasons)}" if total > len(reasons) else ""
        print_line(f"{'Would leave' if dry_run else 'Left'} {total:,}{some}:")
        for one in reasons:
            print_line(f"  {one.id}: {worded(one.reason, one.next_steps)}")


def print_page(
    headings: Sequence[str], rows: Sequence[Sequence[object]], position: Position, place: Place, noun: str
) -> None:
    is_partial = len(rows) < position.limit and bool(place.previous if position.before else place.next)
    print_table(headings, rows, empty=f"No {noun} matches{' so far' * is_partial}.")
    if is_partial:
        print_line("The table is large, and only a part was searched. Add --search-all for all.", stderr=True)
    print_place(len(rows), place)


def print_place(shown: int, place: Place) -> None:
    if shown or place.next or place.previous:
        print_line(f"{shown:,} of {'' if place.total_is_exact else 'about '}{place.total:,}.", stderr=True)
    if place.previous:
        print_line(f"Add --before {place.previous} for the previous page.", stderr=True)
    if place.next:
        print_line(f"Add --after {place.next} for the next page.", stderr=True)


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """Show a progress bar on stderr, if that is a terminal."""
    if not (total and sys.stderr.isatty()):
        yield int
        return
    bar: Any
    with click.progressbar(length=total, label=label, show_pos=True, file=sys.stderr) as bar:
        yield bar.update
