"""``celery workhorse contracts scaffold``."""

import difflib

import click

from celery_workhorse.cli.context import app_of
from celery_workhorse.contracts import scaffold as scaffolding
from celery_workhorse.operations.errors import NotFound


@click.command()
@click.argument("task")
@click.pass_context
def scaffold(ctx: click.Context, task: str) -> None:
    """Print a first contract for TASK, from its signature and type hints."""
    app = app_of(ctx)
    app.loader.import_default_modules()
    if task not in app.tasks:
        names = [name for name in app.tasks if not name.startswith("celery.")]
        close = [name for name in names if name.endswith(f".{task}")] or difflib.get_close_matches(
            task, names
        )
        hint = f"Did you mean {close[0]}?" if close else "Name the app that has it with `celery -A APP`."
        raise NotFound(f"The app has no task {task}. {hint}")
    click.echo(scaffolding.scaffold(task, app.tasks[task].run))
