"""What the commands that act on many rows share: saying what they act on, asking, and showing progress."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence

import click

from celery_workhorse.cli import output
from celery_workhorse.operations import selections
from celery_workhorse.operations.text import counted, printable


def require_one_way(noun: str, ids: Sequence[str], everything: bool, filters: Mapping[str, object]) -> None:
    if bool(ids) + everything + bool(selections.named(filters)) != 1:
        raise click.UsageError(f"Say which {noun}s in one way: by their ids, by filters, or with --all.")


def described(total: int, noun: str, filters: Mapping[str, object]) -> str:
    named = ", ".join(f"{name} {value!r}" for name, value in selections.named(filters).items())
    return counted(total, noun) + (f" with {named}" if named else "")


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
