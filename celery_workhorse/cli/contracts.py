"""``celery workhorse contracts``."""

from pathlib import Path

import click

from celery_workhorse.admin import contracts as api
from celery_workhorse.admin import downgrade as downgrading
from celery_workhorse.admin import gate, lockfile, version_usage
from celery_workhorse.admin.text import counted
from celery_workhorse.cli import options, output
from celery_workhorse.cli.context import admin_of, app_of
from celery_workhorse.cli.scaffold import scaffold


@click.group()
def contracts() -> None:
    """Stored contracts, the deploy gate and rollbacks."""


contracts.add_command(scaffold)


@contracts.command("list")
@click.argument("task", required=False)
@options.as_json
@click.pass_context
def list_(ctx: click.Context, task: str | None, as_json: bool) -> None:
    """List each stored version, the tasks that use it, and whether it is safe to retire."""
    found = version_usage.listing(admin_of(ctx), task)
    if as_json:
        output.print_json({"contracts": found})
        return
    output.print_table(
        ("task", "version", "policy", "queued", "scheduled", "embedded", "dead", "workers", "safe to retire"),
        (
            (
                *(contract.task, str(use.version)),
                [role for role in ("deployed", "pinned") if getattr(contract, role) == use.version],
                *(use.queued, use.scheduled, use.embedded, use.dead),
                use.workers if len(use.workers) < 4 else [use.workers[0], f"and {len(use.workers) - 1} more"],
                "yes" if use.safe_to_retire else f"no: {use.needed_because}",
            )
            for contract in found
            for use in contract.versions
        ),
        empty="No contract is stored. Start a worker, or run `celery -A APP workhorse contracts sync`.",
    )


@contracts.command()
@click.pass_context
def sync(ctx: click.Context) -> None:
    """Store the app's contracts, and deploy each one's current version, even an older one."""
    output.print_table(
        ("task", "versions", "deployed", "pinned"),
        (
            (p.task, [str(name) for name in p.documents], str(p.deployed), output.as_text(p.pinned))
            for p in api.sync(admin_of(ctx))
        ),
        empty="",
    )


@contracts.command()
@click.argument("task")
@click.argument("version")
@click.pass_context
def pin(ctx: click.Context, task: str, version: str) -> None:
    """Make every producer write new calls of TASK in VERSION, whatever is deployed."""
    policy = api.pin(admin_of(ctx), task, version)
    output.print_line(f"{task} is pinned to version {policy.pinned}.")


@contracts.command()
@click.argument("task")
@click.pass_context
def unpin(ctx: click.Context, task: str) -> None:
    """Let each producer of TASK write its own code's current version again."""
    policy = api.unpin(admin_of(ctx), task)
    output.print_line(f"{task} is not pinned. Its deployed version is {policy.deployed}.")


@contracts.command()
@click.argument("task")
@click.argument("version")
@click.pass_context
def forget(ctx: click.Context, task: str, version: str) -> None:
    """Delete a stored VERSION that no queued task or dead letter uses, so that it can be redefined."""
    api.forget(admin_of(ctx), task, version)
    output.print_line(f"Version {version} of {task} is forgotten.")


@contracts.command()
@click.option(
    "--lock",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Compare with this file, and use no database.",
)
@click.option("--update", is_flag=True, help="With --lock: write the file from the code.")
@click.option(
    "--ignore",
    multiple=True,
    metavar="PATTERN",
    help="Skip the tasks of other apps in the database, as in 'billing.*'. May be repeated.",
)
@options.as_json
@click.pass_context
def check(
    ctx: click.Context, lock: Path | None, update: bool, ignore: tuple[str, ...], as_json: bool
) -> None:
    """Check before a deploy. Exits 1 if this code would break a contract or a waiting task."""
    if (update and not lock) or (ignore and lock):
        raise click.UsageError("--update goes with --lock FILE, and --ignore does not.")
    if lock is None:
        verdict = gate.check(admin_of(ctx), ignore, output.progress)
    else:
        verdict = (lockfile.update if update else lockfile.check)(app_of(ctx), lock)
    if as_json:
        output.print_json(verdict)
    elif update:
        for problem in verdict.problems:
            change = "recorded" if problem.kind == "unlocked" else problem.kind
            output.print_line(f"{change}: version {problem.version} of {problem.task}")
        output.print_line(f"{lock} is up to date.")
    elif verdict.problems:
        for problem in verdict.problems:
            output.print_line(f"{problem.kind}: {problem.reason}")
            if problem.ids:
                output.print_line(f"  As in: {' '.join(problem.ids)}")
    elif lock:
        output.print_line(f"The contracts match {lock}.")
    else:
        output.print_line(f"Safe to deploy. Tried {counted(verdict.tried, 'queued call')}.")
    ctx.exit(output.PROBLEM if verdict.problems and not update else 0)


@contracts.command()
@click.argument("task")
@click.option("--to", "version", required=True, metavar="VERSION", help="The version that old code knows.")
@options.dry_run
@options.as_json
@click.pass_context
def downgrade(ctx: click.Context, task: str, version: str, dry_run: bool, as_json: bool) -> None:
    """Rewrite TASK's queued messages in an older version, for a rollback. Exits 1 if any is left."""
    report = downgrading.downgrade(admin_of(ctx), task, version, dry_run=dry_run, meter=output.progress)
    if as_json:
        output.print_json({**report._asdict(), "dry_run": dry_run})
    else:
        done = "Would downgrade" if dry_run else "Downgraded"
        output.print_line(f"{done} {counted(report.downgraded, 'message')} to version {version}.")
        output.print_skipped(report.left, report.reasons, dry_run)
        if report.dead:
            output.print_line(
                f"Not changed: {counted(report.dead, 'dead letter')} of a newer version. "
                "To run one on old code, redrive it and run this again."
            )
    ctx.exit(output.PROBLEM if report.left else 0)
