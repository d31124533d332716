"""``celery workhorse contracts``."""

import sys
from pathlib import Path

import click

from celery_workhorse.cli import options, output
from celery_workhorse.cli.context import admin_of, app_of
from celery_workhorse.cli.next_steps import worded
from celery_workhorse.cli.scaffold import scaffold
from celery_workhorse.db.url import is_workhorse_url
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.gate import gate, lockfile
from celery_workhorse.operations.text import counted, duration, printable
from celery_workhorse.operations.verdict import Verdict
from celery_workhorse.operations.versions import contracts as api
from celery_workhorse.operations.versions import downgrade as downgrading
from celery_workhorse.operations.versions import pin_warnings, version_detail, version_usage

_CARRIERS = ("queued", "scheduled", "embedded", "dead", "schedules")

_ESTIMATED = "The backlog is large, so these counts are estimates from a sample. Add --exact to read it all."


@click.group()
def contracts() -> None:
    """Stored contracts, the deploy gate and rollbacks."""


contracts.add_command(scaffold)

_to_version = click.option(
    "--to", "version", required=True, metavar="VERSION", help="The version that old code knows."
)
_exact = click.option("--exact", is_flag=True, help="Read all of a large backlog, as is done for a script.")
_yes = click.option("--yes", is_flag=True, help="Do not ask before a pin that could make producers fail.")


def _warn_of_pin(admin: Admin, task: str, version: str, *, ask: bool) -> str | None:
    if warning := pin_warnings.warning(admin, task, version):
        output.print_line(f"Warning: {warning}", stderr=True)
        if ask and sys.stdin.isatty():
            click.confirm("Pin it all the same?", abort=True, err=True)
    return warning


@contracts.command("list")
@click.argument("task", required=False)
@_exact
@options.as_json
@click.pass_context
def list_(ctx: click.Context, task: str | None, exact: bool, as_json: bool) -> None:
    """List each stored version, the tasks that use it, and whether it is safe to retire."""
    found = version_usage.listing(admin_of(ctx), task, exact=exact or not output.wants_quick_answer(as_json))
    if as_json:
        output.print_json({"contracts": found})
        return
    output.print_table(
        ("task", "version", "policy", *_CARRIERS, "workers", "safe to retire"),
        (
            (
                *(contract.task, str(use.version)),
                [role for role in ("deployed", "pinned") if getattr(contract, role) == use.version],
                *(getattr(use, kind) for kind in _CARRIERS),
                use.workers if len(use.workers) < 4 else [use.workers[0], f"and {len(use.workers) - 1} more"],
                "yes" if use.safe_to_retire else f"no: {use.needed_because}",
            )
            for contract in found
            for use in contract.versions
        ),
        empty="No contract is stored. Start a worker, or run `celery -A APP workhorse contracts sync`.",
    )
    if found and not found[0].exact:
        output.print_line(_ESTIMATED, stderr=True)


@contracts.command()
@click.argument("task")
@click.argument("version")
@_exact
@options.as_json
@click.pass_context
def show(ctx: click.Context, task: str, version: str, exact: bool, as_json: bool) -> None:
    """Show what VERSION changed, its steps, what is stuck on it, and what keeps it from being retired."""
    exact = exact or not output.wants_quick_answer(as_json)
    detail = version_detail.show(admin_of(ctx), task, version, exact=exact)
    if as_json:
        output.print_json(detail)
        return
    output.print_fields(
        [
            *[("task", task), ("version", str(detail.version))],
            ("policy", [role for role in ("deployed", "pinned") if getattr(detail, role)]),
            *((kind, getattr(detail.usage, kind)) for kind in _CARRIERS),
            ("workers", detail.usage.workers or "none"),
            ("safe to retire", "no" if detail.needed_because else "yes"),
        ]
    )
    blocked = [
        f"{counted(one.messages, 'message')} in {one.queue}, for up to {duration(one.wait_seconds)}"
        + ("; stuck: no live worker of that queue has it" if one.stuck else "")
        for one in detail.blocked
    ]
    for title, lines in (
        (f"Changes since version {detail.previous}", detail.changes),
        ("Migration and downgrade", detail.steps_in_words()),
        ("Blocked on it", blocked),
        ("Still needed because", detail.needed_because),
    ):
        if lines:
            output.print_block(title, "\n".join(map(printable, lines)))
    if not detail.exact:
        output.print_line(_ESTIMATED, stderr=True)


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
@_yes
@click.pass_context
def pin(ctx: click.Context, task: str, version: str, yes: bool) -> None:
    """Make every producer write new calls of TASK in VERSION, whatever is deployed."""
    admin = admin_of(ctx)
    _warn_of_pin(admin, task, version, ask=not yes)
    policy = api.pin(admin, task, version)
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
@click.option(
    "--force", is_flag=True, help="Even if a live worker or a recent call suggests that it is in use."
)
@click.pass_context
def forget(ctx: click.Context, task: str, version: str, force: bool) -> None:
    """Delete a stored VERSION that is safe to retire, so that it can be redefined.

    --force does not delete a version that is pinned, that a stored message or dead letter needs, or that a
    pickled message may carry. A running process that still has the version stores it again at its next call.
    """
    api.forget(admin_of(ctx), task, version, force=force)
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
    "--baseline",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The running release's lock file, by which to judge the stored calls that cannot be tried.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="PATTERN",
    help="Skip the tasks of other apps in the database, as in 'billing.*'. May be repeated.",
)
@options.as_json
@click.pass_context
def check(
    ctx: click.Context,
    lock: Path | None,
    update: bool,
    baseline: Path | None,
    ignore: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check before a deploy. Exits 1 if this code would break a contract, a stored task or a schedule.

    Some stored calls cannot be tried, and the report lists them. These pass if they are proved safe: a call
    behind a decorator or base class that changes the arguments, and a step whose migration reads an earlier
    task's result or whose canvas supplies several arguments.

    These never pass: a call behind a decorator without functools.wraps, and one that is encrypted with a key
    that the app lacks, so run the check with the new workers' keys.

    These always pass: the one value that a chain step will get, a dead letter that fails with the fault that
    it died of, and the messages of another broker, which cannot be read without taking them.

    With --lock it also reports `signature` and `queue`, and `unlocked` for a version that the file lacks.
    --update accepts every change, so review the file's diff.
    """
    if update and not lock:
        raise click.UsageError("--update goes with --lock FILE.")
    app = app_of(ctx)
    if baseline and (lock or not is_workhorse_url(app.conf.broker_write_url)):
        raise click.UsageError(
            "--baseline is for the calls in a workhorse:// broker, and does not go with --lock."
        )
    if lock is not None:
        verdict = (lockfile.update if update else lockfile.check)(app, lock, ignore)
        passed = f"The contracts and the tasks' parameters match {lock}."
    elif is_workhorse_url(app.conf.broker_write_url):
        verdict = gate.check(admin_of(ctx), ignore, output.progress, baseline)
        passed = f"Safe to deploy. Tried {counted(verdict.tried, 'call')}."
    else:
        verdict = gate.check_without_database(app, ignore)
        passed = f"No problem in the contracts or the schedules. Tried {counted(verdict.tried, 'call')}."
    problems = [one._replace(reason=worded(one.reason, one.next_steps)) for one in verdict.problems]
    verdict = verdict._replace(problems=problems)
    if as_json:
        output.print_json(verdict)
    elif update:
        for problem in verdict.problems:
            change = "recorded" if problem.kind == "unlocked" else problem.kind
            subject = (
                problem.task if problem.version is None else f"version {problem.version} of {problem.task}"
            )
            # Writing the file does not cure these.
            output.print_line(f"{change}: {problem.reason if change in ('fails', 'refuted') else subject}")
        output.print_line(f"{lock} is up to date.")
    else:
        _print_verdict(verdict, passed)
    ctx.exit(output.PROBLEM if verdict.problems and not update else 0)


def _print_schedules(count: int, dry_run: bool) -> None:
    if count:
        output.print_line(
            f"{'Would downgrade' if dry_run else 'Downgraded'} {counted(count, 'stored schedule')}."
        )


def _print_verdict(verdict: Verdict, passed: str) -> None:
    for problem in verdict.problems:
        output.print_line(f"{problem.kind}: {problem.reason}")
        if problem.ids:
            output.print_line(f"  As in: {' '.join(problem.ids)}")
    if not verdict.problems:
        output.print_line(passed)
    elif all(problem.kind == "unproved" for problem in verdict.problems):
        output.print_line(f"Not proved. Tried {counted(verdict.tried, 'call')}.")
    for fit in verdict.unchanged:
        if fit.verdict == "proved":
            output.print_line(
                f"proved: Every payload of version {fit.from_version} of {fit.task} "
                f"fits version {fit.to_version}."
            )
    if verdict.not_tried:
        output.print_line("Could not try:")
        for line in verdict.not_tried:
            output.print_line(f"  {line}")


@contracts.command()
@click.argument("task")
@_to_version
@_yes
@options.dry_run
@options.as_json
@click.pass_context
def rollback(ctx: click.Context, task: str, version: str, yes: bool, dry_run: bool, as_json: bool) -> None:
    """Pin TASK to an older version, and downgrade all its stored calls. Exits 1 if any is left.

    If a version has no downgrade and its calls do not all fit the older one, the pin would make producers
    fail. The command then warns first, and asks at a terminal. A producer that lacks the task's code cannot
    downgrade, so its calls must fit the pinned version as they are.
    """
    admin = admin_of(ctx)
    # Without the app's tasks this is refused, and that comes before any question.
    api.declared_by(admin.app)
    warning = _warn_of_pin(admin, task, version, ask=not (yes or dry_run))
    report = downgrading.rollback(admin, task, version, dry_run=dry_run, meter=output.progress)
    pinned = version_usage.policy_of(admin, task).pinned
    if as_json:
        output.print_json({**report._asdict(), "pinned": pinned, "warning": warning, "dry_run": dry_run})
    else:
        output.print_line(
            f"Would pin {task} to version {version}." if dry_run else f"{task} is pinned to version {pinned}."
        )
        output.print_line(
            f"{'Would downgrade' if dry_run else 'Downgraded'} {counted(report.downgraded, 'message')} and "
            f"{counted(report.downgraded_dead_letters, 'dead letter')} to version {version}."
        )
        _print_schedules(report.downgraded_schedules, dry_run)
        output.print_skipped(report.left, report.reasons, dry_run)
    ctx.exit(output.PROBLEM if report.left else 0)


@contracts.command()
@click.argument("task")
@_to_version
@options.dry_run
@options.as_json
@click.pass_context
def downgrade(ctx: click.Context, task: str, version: str, dry_run: bool, as_json: bool) -> None:
    """Rewrite a pinned TASK's queued messages in an older version. `rollback` does this and more."""
    report = downgrading.downgrade(admin_of(ctx), task, version, dry_run=dry_run, meter=output.progress)
    if as_json:
        output.print_json({**report._asdict(), "dry_run": dry_run})
    else:
        done = "Would downgrade" if dry_run else "Downgraded"
        output.print_line(f"{done} {counted(report.downgraded, 'message')} to version {version}.")
        _print_schedules(report.downgraded_schedules, dry_run)
        output.print_skipped(report.left, report.reasons, dry_run)
        if report.dead:
            output.print_line(
                f"Not changed: {counted(report.dead, 'dead letter')} of a newer version. "
                "`contracts rollback` downgrades those too."
            )
    ctx.exit(output.PROBLEM if report.left else 0)
