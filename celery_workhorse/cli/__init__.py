"""``celery workhorse``. Every ``celery`` command imports this, so subcommands load only when used."""

import pkgutil
from typing import Any

import click

from celery_workhorse.contracts.errors import WorkhorseError

_COMMANDS = {
    "contracts": "contracts:contracts",
    "devdb": "devdb:devdb",
    "migrate": "migrate:migrate",
}


class _Commands(click.Group):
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
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands)
def workhorse() -> None:
    """Look after task contracts and the PostgreSQL broker."""
