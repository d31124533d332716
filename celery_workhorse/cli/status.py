"""``celery workhorse status``, ``audit`` and ``doctor``."""

import click

from celery_workhorse.cli import holding, options, output
from celery_workhorse.cli.context import admin_of
from celery_workhorse.cli.next_steps import worded
from celery_workhorse.cli.queues import print_limited, print_queues
from celery_workhorse.operations import paging
from celery_workhorse.operations.audit import audit_log
from celery_workhorse.operations.doctor import doctor as checks
from celery_workhorse.operations.queues import queues
from celery_workhorse.operations.text import duration


@click.command()
@options.as_json
@click.pass_context
def status(ctx: click.Context, as_json: bool) -> None:
    """Show the queues, the live and lost workers, and operators' recent actions."""
    found = queues.status(admin_of(ctx))
    if as_json:
        output.print_json(found)
        return
    print_queues(found.queues)
    holding.print_pauses(found.pauses)
    holding.print_held_keys(found.held_keys)
    if found.blocked:
        output.print_line()
        output.print_table(
            ("queue", "blocked on", "messages", "wait", "state"),
            (
                (
                    *(one.queue, one.blocked_on, one.messages, duration(one.wait_seconds)),
                    "stuck: no live worker has it" if one.stuck else "a live worker has it",
                )
                for one in found.blocked
            ),
            empty="",
        )
    print_limited(found.limited)
    output.print_line()
    output.print_table(
        ("worker", "pid", "queues", "claimed", "connected", "last seen", "release"),
        (
            (w.hostname, str(w.pid), w.queues, w.claimed, w.started_at, w.last_seen_at, w.release)
            for w in found.workers
        ),
        empty="No worker is live.",
    )
    _print_lost(found.lost_workers)
    if found.recent_actions:
        output.print_line()
        output.print_table(("at", "actor", "action", "subject"), found.recent_actions, empty="")


def _print_lost(lost: queues.LostWorkers) -> None:
    if not lost.total:
        return
    rows = []
    for worker in lost.latest:
        running = [f"{one.task}[{one.id}]" for one in worker.held if one.started]
        rows.append(
            (worker.hostname, str(worker.pid), worker.queues, worker.claimed, worker.last_seen_at, running)
        )
    output.print_line()
    output.print_table(("lost worker", "pid", "queues", "held", "last seen", "was running"), rows, empty="")
    if lost.total > len(rows):
        output.print_line(f"The latest {len(rows)} of {lost.total:,} lost workers.")


@click.command()
@options.pagination
@options.as_json
@click.pass_context
def audit(ctx: click.Context, limit: int, after: str | None, before: str | None, as_json: bool) -> None:
    """List what operators have done in the last year, newest first."""
    page = audit_log.page(admin_of(ctx), paging.Position(after, before, limit))
    if as_json:
        output.print_json(page)
        return
    output.print_table(
        ("at", "actor", "action", "subject"),
        ((one.at, one.actor, one.action, one.subject) for one in page.actions),
        empty="No action has been taken.",
    )
    output.print_place(len(page.actions), paging.Place(*page[1:]))


@click.command()
@options.as_json
@click.pass_context
def doctor(ctx: click.Context, as_json: bool) -> None:
    """Look for problems, and say how to fix each. Exits 1 if there is one."""
    findings = [one._replace(cure=worded(one.cure, one.next_steps)) for one in checks.examine(admin_of(ctx))]
    if as_json:
        output.print_json({"findings": findings})
    elif findings:
        for finding in findings:
            output.print_line(f"{finding.check}: {finding.trouble}")
            output.print_line(f"  Cure: {finding.cure}")
    else:
        output.print_line("No trouble found.")
    ctx.exit(output.PROBLEM if findings else 0)
