"""The options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from celery_workhorse.operations import paging
from celery_workhorse.operations.filters import parse_tags
from celery_workhorse.operations.text import parse_since

F = TypeVar("F", bound=Callable[..., Any])


def combine(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

dry_run = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")

search_all = click.option(
    "--search-all", is_flag=True, help="Search all of a long queue for the steps of its canvas."
)


search_whole_table = click.option(
    "--search-all", is_flag=True, help="Search a large table to its end, as is done for a script."
)


def text_filter(name: str, metavar: str, help: str) -> Callable[[F], F]:
    """An option whose value may have been pasted with spaces round it."""
    return click.option(
        name, metavar=metavar, help=help, callback=lambda _, __, given: given and given.strip()
    )


def time_filter(name: str, help: str) -> Callable[[F], F]:
    return click.option(
        name,
        metavar="WHEN",
        help=help,
        callback=lambda _, __, given: None if given is None else parse_since(given.strip()),
    )


def tag(help: str, *, required: bool = False) -> Callable[[F], F]:
    return click.option(
        "--tag",
        "tags",
        metavar="NAME=VALUE",
        multiple=True,
        required=required,
        help=help,
        callback=lambda _, __, given: parse_tags(given) or None,
    )


# Those that the totals can answer too.
name_filters = combine(
    text_filter("--task", "NAME", "Only this task."),
    text_filter("--queue", "NAME", "Only this queue."),
    text_filter("--version", "VERSION", "Only this contract version."),
    text_filter("--release", "NAME", "Only what ran under this release of the app."),
)

filters = combine(
    name_filters,
    tag("Only tasks with this tag. Give it again for more."),
    time_filter("--since", "Only newer ones, as in 2h or 2026-03-01T14:00Z."),
    time_filter("--until", "Only older ones."),
)

pagination = combine(
    click.option(
        "--limit",
        type=click.IntRange(1, 100_000),
        default=paging.DEFAULT_LIMIT,
        show_default=True,
        metavar="N",
        help="The number of rows on a page.",
    ),
    click.option("--after", metavar="CURSOR", help="The page after this cursor."),
    click.option("--before", metavar="CURSOR", help="The page before this cursor."),
)
