"""``celery workhorse migrate``."""

import contextlib

import click

from celery_workhorse.cli.context import app_of, database_of
from celery_workhorse.db import schema, schema_scripts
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
    """Install or upgrade the schema, and remove the functions that no release uses any more."""
    if after is not None and not print_only:
        raise click.UsageError("--after goes with --sql. Without both, this applies whatever is missing.")
    databases = [database_of(ctx)]
    if print_only:
        schema.check_version(after or 0)
        click.echo(schema_scripts.script(databases[0].options.schema, after or 0), nl=False)
        return
    app = app_of(ctx)
    if is_workhorse_url(app.conf.result_backend) and not is_same_database(databases[0], app.backend.database):
        databases.append(app.backend.database)
    for database in databases:
        with contextlib.closing(database.connect(check_schema=False)) as connection:
            has_changed = schema.migrate(connection)
            has_changed |= schema.build_indexes(connection)
            state = "is now" if has_changed else "was already"
            version = schema.installed(connection).version
            click.echo(f'The schema "{database.options.schema}" {state} at version {version}.')
            for sentence in schema.drop_unused_functions(connection):
                click.echo(sentence)
