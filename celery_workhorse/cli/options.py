"""The options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from celery_workhorse.admin import paging

F = TypeVar("F", bound=Callable[..., Any])


def combine(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

dry_run = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")

filters = combine(
    click.option("--task", metavar="NAME", help="Only this task."),
    click.option("--queue", metavar="NAME", help="Only this queue."),
    click.option("--version", metavar="VERSION", help="Only this contract version."),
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
    click.option("--after", metavar="CURSOR", help="Continue after the previous page."),
)
