"""``celery workhorse contracts``."""

import json
from typing import Any

import click

from celery_workhorse.cli.context import app_of, database_of
from celery_workhorse.cli.scaffold import scaffold
from celery_workhorse.contracts.documents import Policy
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.label import NAME_RULE, version_name
from celery_workhorse.store import audit
from celery_workhorse.store import contracts as stored
from celery_workhorse.task.catalog import Catalog


def _version(ctx: click.Context, param: click.Parameter, text: str) -> VersionName:
    name = version_name(text)
    if name is None:
        raise click.BadParameter(f"{NAME_RULE}.")
    return name


@click.group()
def contracts() -> None:
    """Stored contracts, and which version new calls are written in."""


contracts.add_command(scaffold)


@contracts.command("list")
@click.argument("task", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each version's document.")
@click.pass_context
def list_contracts(ctx: click.Context, task: str | None, as_json: bool) -> None:
    """Show the stored versions of every task, or of TASK."""
    policies = [policy for policy in stored.read_all(database_of(ctx)) if task in (None, policy.task)]
    if task is not None and not policies:
        raise click.ClickException(f"No contract is stored for {task}.")
    if as_json:
        click.echo(json.dumps([_as_json(policy) for policy in policies], indent=2))
    elif policies:
        _print_table(policies)
    else:
        click.echo("No contract is stored. Start a worker, or run `celery -A APP workhorse contracts sync`.")


@contracts.command()
@click.pass_context
def sync(ctx: click.Context) -> None:
    """Store the app's contracts, and deploy each one's current version, even if it is an older one."""
    app = app_of(ctx)
    app.loader.import_default_modules()
    policies = Catalog.of(app).sync(audit.local_actor())
    if not policies:
        raise click.ClickException("No task has a contract. Put `-A APP` before the word `workhorse`.")
    _print_table(policies)


@contracts.command()
@click.argument("task")
@click.argument("version", callback=_version)
@click.pass_context
def pin(ctx: click.Context, task: str, version: VersionName) -> None:
    """Make every producer write new calls of TASK in VERSION, whatever is deployed."""
    stored.pin(database_of(ctx), task, version, audit.local_actor())
    click.echo(f"{task} is pinned to version {version}.")


@contracts.command()
@click.argument("task")
@click.pass_context
def unpin(ctx: click.Context, task: str) -> None:
    """Let each producer of TASK write its own code's current version again."""
    policy = stored.pin(database_of(ctx), task, None, audit.local_actor())
    click.echo(f"{task} is not pinned. Its deployed version is {policy.deployed}.")


@contracts.command()
@click.argument("task")
@click.argument("version", callback=_version)
@click.pass_context
def forget(ctx: click.Context, task: str, version: VersionName) -> None:
    """Delete a stored VERSION that no queued task or dead letter carries, so that it can be redefined."""
    stored.forget(database_of(ctx), task, version, audit.local_actor())
    click.echo(f"Version {version} of {task} is forgotten.")


def _as_json(policy: Policy) -> dict[str, Any]:
    return {
        "task": policy.task,
        "deployed": policy.deployed,
        "pinned": policy.pinned,
        "sensitive": policy.sensitive.to_json(),
        "versions": [{"version": name, "document": document} for name, document in policy.documents.items()],
    }


def _print_table(policies: list[Policy]) -> None:
    rows = [("TASK", "VERSIONS", "DEPLOYED", "PINNED")] + [
        (
            p.task,
            ", ".join(map(str, p.documents)),
            str(p.deployed),
            "-" if p.pinned is None else str(p.pinned),
        )
        for p in policies
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
