"""``celery workhorse migrate``."""

import contextlib

import click

from celery_workhorse.cli.context import app_of, database_of
from celery_workhorse.db import schema
from celery_workhorse.db.identity import is_same_database
from celery_workhorse.db.url import is_workhorse_url


@click.command()
@click.option("--sql", "print_only", is_flag=True, help="Print the SQL, and connect to nothing.")
@click.option(
    "--after",
    type=click.IntRange(min=0),
    metavar="N",
    help="With --sql: the schema version that the database has now.",
)
@click.pass_context
def migrate(ctx: click.Context, print_only: bool, after: int | None) -> None:
    """Install or upgrade the schema."""
    if after is not None and not print_only:
        raise click.UsageError("--after goes with --sql. Without both, this applies whatever is missing.")
    databases = [database_of(ctx)]
    if print_only:
        click.echo(schema.script(databases[0].options.schema, after or 0), nl=False)
        return
    app = app_of(ctx)
    if is_workhorse_url(app.conf.result_backend) and not is_same_database(databases[0], app.backend.database):
        databases.append(app.backend.database)
    for database in databases:
        with contextlib.closing(database.connect(check_schema=False)) as connection:
            applied = schema.migrate(connection)
            version = schema.installed_version(connection)
        state = "is now" if applied else "was already"
        click.echo(f'The schema "{database.options.schema}" {state} at version {version}.')
