"""``celery workhorse stats``."""

import click

from celery_workhorse.cli import options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.operations.stats import stats as api
from celery_workhorse.operations.text import moment

_PERCENTILES = ("p50", "p95", "p99")


@click.command()
@options.name_filters
@click.option(
    "--since",
    default=api.DEFAULT_SINCE,
    show_default=True,
    metavar="WHEN",
    help="The span's start: an age (90m, 2h, 7d), or a time with its zone.",
)
@options.text_filter("--until", "WHEN", "The span's end, if it is not now.")
@click.option(
    "--by",
    type=click.Choice(api.FIELDS),
    multiple=True,
    help="Group by this field only. May be repeated.",
)
@options.as_json
@click.pass_context
def stats(
    ctx: click.Context,
    task: str | None,
    queue: str | None,
    version: str | None,
    release: str | None,
    since: str,
    until: str | None,
    by: tuple[str, ...],
    as_json: bool,
) -> None:
    """Show counts, failure rate, run time and wait, by task, version, queue or release.

    The span is in whole minutes, or in whole hours if it is over two days ago. A call that is retried once
    has two attempts, and its version is the one that it was written in.
    """
    selected = api.Filter(*api.parse_span(since.strip(), until), task, version, queue, release)
    fields = api.grouping(by or api.DEFAULT_FIELDS)
    found = api.summary(admin_of(ctx), selected, fields)
    if as_json:
        output.print_json(found)
        return
    span = f"from {moment(found.since)} to {moment(found.until)}"
    rows = [([output.as_text(getattr(one, field)) for field in fields], one) for one in found.groups]
    if len(rows) > 1:
        rows.append((["(all)", *[""] * (len(fields) - 1)], found.total))
    if rows:
        output.print_line(f"Attempts that ended {span}:", stderr=True)
    output.print_table(
        (
            *(*fields, "attempts", "succeeded", "failed", "retried", "failure rate"),
            *(f"{time} {name}" for time in ("run", "wait") for name in _PERCENTILES),
        ),
        (
            (
                *(*names, one.attempts, one.succeeded, one.failed, one.retried),
                api.rate_in_words(one.failure_rate),
                *(
                    api.seconds_in_words(getattr(times, name))
                    for times in (one.run_seconds, one.wait_seconds)
                    for name in _PERCENTILES
                ),
            )
            for names, one in rows
        ),
        empty=f"No attempt that matches ended {span}.",
    )
