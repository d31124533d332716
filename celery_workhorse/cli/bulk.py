"""What the commands that act on many rows share: saying what they act on, asking, and showing progress."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

import click

from celery_workhorse.cli import output
from celery_workhorse.operations import selections
from celery_workhorse.operations.operator import Supervise
from celery_workhorse.operations.text import counted, printable

# The one dry run that has work to show.
CHECKING = "Checking"


class Supervision(Supervise):
    """Says what an ``Operator`` is about to act on, asks, and then shows progress."""

    def __init__(
        self,
        doing: str,
        noun: str,
        ids: Sequence[str],
        *,
        question: str | None = None,
        warning: Callable[[selections.Selection], str | None] | None = None,
    ) -> None:
        """``question`` has {} for what is selected. Nothing is asked about rows that the user has named."""
        self._doing, self._noun, self._is_named, self._question = doing, noun, bool(ids), question
        self.asks, self.what = bool(question), ""
        self._warning = warning

    @contextlib.contextmanager
    def __call__(self, selection: selections.Selection, *, dry_run: bool) -> Iterator[selections.Progress]:
        named = ", ".join(f"{name} {value!r}" for name, value in selection.rows.filters.items())
        self.what = counted(selection.total, self._noun) + (f" with {named}" if named else "")
        if self._warning and (warning := self._warning(selection)):
            output.print_line(warning, stderr=True)
        if dry_run and self._doing != CHECKING:
            yield int
            return
        if self._question and selection.total and not self._is_named:
            confirm(self._question.format(self.what))
        with running(self._doing, selection.total, None if self._is_named else self.what) as advance:
            yield advance


def require_one_way(noun: str, ids: Sequence[str], everything: bool, filters: Mapping[str, object]) -> None:
    if bool(ids) + everything + any(value is not None for value in filters.values()) != 1:
        raise click.UsageError(f"Say which {noun}s in one way: by their ids, by filters, or with --all.")


def confirm(action: str) -> None:
    if not sys.stdin.isatty():
        raise click.UsageError(printable(f"This would {action}. Add --yes."))
    click.confirm(printable(f"{action[0].upper()}{action[1:]}?"), abort=True, err=True)


@contextlib.contextmanager
def running(label: str, total: int, what: str | None) -> Iterator[selections.Progress]:
    """``what`` is None where the user has named each row."""
    if what and total:
        output.print_line(f"{label} {what}.", stderr=True)
    done = 0
    try:
        with output.progress(label, total) as advance:

            def count(number: int) -> None:
                nonlocal done
                done += number
                advance(number)

            yield count
    except KeyboardInterrupt:
        raise click.ClickException(
            f"Interrupted after {done:,} of {total:,}. Each batch was done whole or not at all, so run the "
            "command again for the rest."
        ) from None
