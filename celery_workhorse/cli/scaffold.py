"""``celery workhorse contracts scaffold``."""

from pathlib import Path

import click

from celery_workhorse.cli import output
from celery_workhorse.cli.context import app_of
from celery_workhorse.operations.gate import scaffolding
from celery_workhorse.operations.text import counted


@click.command()
@click.argument("task", required=False)
@click.option(
    "--lock",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Take version 1 from this lock file, and version 2 from the code.",
)
@click.option("--all", "every", is_flag=True, help="Write a contract for each task that has none.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="With --all: the package to write.",
)
@click.pass_context
def scaffold(ctx: click.Context, task: str | None, lock: Path | None, every: bool, out: Path | None) -> None:
    """Print a contract for TASK, from its signature and type hints."""
    if task is not None and not (every or out):
        click.echo(scaffolding.for_task(app_of(ctx), task, lock))
    elif every and out and task is None and lock is None:
        for path, count in scaffolding.for_all(app_of(ctx), out).items():
            output.print_line(f"{path}: {counted(count, 'task')}")
        output.print_line(f"Set task_annotations to the TASK_ANNOTATIONS of {out / '__init__.py'}.")
    else:
        raise click.UsageError("Give either TASK, with or without --lock FILE, or --all --out FOLDER.")
