"""``celery workhorse``. Every ``celery`` command imports this, so subcommands load only when used."""

import pkgutil
from typing import Any

import click

from celery_workhorse.cli import probe_option
from celery_workhorse.contracts.errors import WorkhorseError

probe_option.add()

_COMMANDS = {
    "audit": "status:audit",
    "contracts": "contracts:contracts",
    "dashboard": "dashboard:dashboard",
    "dead": "dead:dead",
    "devdb": "devdb:devdb",
    "doctor": "status:doctor",
    "erase": "erase:erase",
    "keys": "keys:keys",
    "migrate": "migrate:migrate",
    "queues": "queues:queues",
    "schedules": "schedules:schedules",
    "stats": "stats:stats",
    "status": "status:status",
    "tasks": "tasks:tasks",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"{__name__}.{_COMMANDS[cmd_name]}")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WorkhorseError as error:
            from celery_workhorse.cli.output import as_click_error

            raise as_click_error(error) from None


@click.group(cls=_LazyGroup)
@click.option(
    "--schema", metavar="NAME", help="The PostgreSQL schema, in place of the one in the app's settings."
)
@click.pass_context
def workhorse(ctx: click.Context, /, schema: str | None, **_preload_options: Any) -> None:
    """Manage task contracts and the PostgreSQL broker."""
    if schema is not None:
        from celery_workhorse.cli.context import use_schema

        use_schema(ctx, schema)
