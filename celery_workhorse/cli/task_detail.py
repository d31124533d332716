"""Printing all that is known of one task, for ``tasks show`` and ``dead show``."""

from celery_workhorse.cli import output
from celery_workhorse.contracts.tags import to_column
from celery_workhorse.operations import text
from celery_workhorse.operations.tasks import canvas as canvases
from celery_workhorse.operations.tasks.task_detail import TaskDetail
from celery_workhorse.operations.tasks.tasks import Task


def state_of(task: Task) -> str:
    return f"{task.state}, cancelled" if task.cancelled else task.state


def print_detail(detail: TaskDetail, as_json: bool) -> None:
    if as_json:
        output.print_json(detail)
        return
    task, call, dead_letter, result, attempts, canvas, progress, actions = detail
    output.print_fields(
        [
            ("id", task.id),
            ("task", task.task),
            ("version", output.as_text(task.version)),
            ("state", state_of(task)),
            ("tags", to_column(task.tags)),
            ("progress", progress and str(progress)),
            ("reason", dead_letter.reason if dead_letter else None),
            (
                "chord",
                "failed; --resume-chord resumes it" if dead_letter and dead_letter.chord_is_kept else None,
            ),
            ("waiting", task.waiting),
            ("held by", holders_of(task)),
            ("holds key", task.holds_key and f"{task.holds_key}; another such call is a repeat of this one"),
            ("queue", task.queue),
            ("worker", task.worker),
            ("release", task.release),
            ("enqueued", task.enqueued_at),
            ("due", task.due_at),
            ("started", task.started_at),
            ("finished", task.finished_at),
            ("deferrals", task.deferrals or None),
            *((name, text.header(name, value)) for name, value in (call.headers if call else {}).items()),
        ]
    )
    if attempts:
        output.print_line()
        output.print_table(
            ("attempt", "worker", "started", "finished", "outcome", "error", "release"),
            (
                (a.attempt, a.worker, a.started_at, a.finished_at, a.outcome, a.error_type, a.release)
                for a in attempts
            ),
            empty="",
        )
    if actions:
        output.print_line()
        output.print_table(("at", "operator", "action"), actions, empty="")
    if canvas:
        _print_canvas(canvas, task.id)
    if call:
        if call.payload or call.hidden_keys or not call.args:
            print_value("Payload", call.payload, call.hidden_keys, call.unreadable)
        if call.args:
            output.print_block("Positional arguments", text.as_json(call.args, ascii_only=False))
        # The canvas has the others.
        if followers := [step for step in call.followers if step.kind == "errback" or not canvas]:
            output.print_line()
            rows = ((step.kind, step.task, output.as_text(step.version), step.id) for step in followers)
            output.print_table(("then", "task", "version", "id"), rows, empty="")
    if failure := dead_letter if dead_letter and dead_letter.error else result:
        for title, lines in (("Error", failure.error), ("Traceback", failure.traceback)):
            if lines:
                output.print_block(title, lines)
    if result and not result.error:
        print_value(f"Result ({result.state})", result.value, result.hidden_keys, result.unreadable)


def print_value(title: str, value: object, hidden_keys: list[str], unreadable: str | None) -> None:
    hidden = f", hiding: {', '.join(hidden_keys)}" if hidden_keys else ""
    output.print_block(
        title + hidden, f"Not shown. {unreadable}" if unreadable else text.as_json(value, ascii_only=False)
    )


def holders_of(task: Task) -> list[str]:
    return [f"{holder.id} on {holder.worker}" for holder in task.holders]


def _print_canvas(canvas: canvases.Canvas, task_id: str | None) -> None:
    output.print_line()
    output.print_line("Canvas")
    for branches, part in canvases.tree(canvas.arranged()):
        if isinstance(part, canvases.Part):
            output.print_line(f"  {branches}{part.kind}")
        else:
            own = "  <- this task" if part.id == task_id else ""
            output.print_line(f"  {branches}{part.task or '?'}[{part.id or 'no id yet'}]  {part.state}{own}")
    if not canvas.is_whole:
        output.print_line("  It has more steps than these.")
    if not canvas.searched_all:
        output.print_line("  Only a part of the queue was searched for steps. Add --search-all for the rest.")
