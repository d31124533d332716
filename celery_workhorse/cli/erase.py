"""``celery workhorse erase``."""

import click

from celery_workhorse.cli import bulk, options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.operations.erasure.erasure import Erasure
from celery_workhorse.operations.operator import Operator
from celery_workhorse.operations.text import counted

_NOUNS = {"waiting": "waiting task", "running": "running task"}


@click.command()
@options.tag("Erase the tasks that have this tag.", required=True)
@click.option("--yes", is_flag=True, help="Do not ask.")
@options.dry_run
@options.as_json
@click.pass_context
def erase(ctx: click.Context, tags: dict[str, str], yes: bool, dry_run: bool, as_json: bool) -> None:
    """Delete all that is stored of the tasks with a tag. Exits 1 while one still runs."""
    operator = Operator(admin_of(ctx))
    found = operator.erase(tags=tags, dry_run=True)
    if not dry_run:
        if any(found) and not yes:
            bulk.confirm(f"erase {_described(found)} for good")
        with bulk.running("Erasing", sum(found) - found.running, None) as advance:
            found = operator.erase(tags=tags, progress=advance)
    if as_json:
        output.print_json({**found._asdict(), "dry_run": dry_run})
    elif dry_run:
        output.print_line(f"Would erase {_described(found)}.")
    else:
        output.print_line(f"Erased {_described(found._replace(running=0))}.")
        if found.running:
            output.print_line(
                f"Still running: {counted(found.running, 'task')}, cancelled. "
                "Run the command again until none is left."
            )
    ctx.exit(output.PROBLEM if found.running and not dry_run else 0)


def _described(found: Erasure) -> str:
    parts = [
        counted(number, _NOUNS.get(field, field.removesuffix("s").replace("_", " ")))
        for field, number in found._asdict().items()
        if number
    ]
    return ", ".join(parts) or "nothing"
