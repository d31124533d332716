"""The command or the flag for each next step that an operation suggests."""

from collections.abc import Callable, Sequence

from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.text import command

_WORDS: dict[str, Callable[[NextStep], str]] = {
    "baseline": lambda _: "Give the lock file of the running release with --baseline.",
    "cancel": lambda s: (
        f"{command('tasks', 'cancel', f'--task={s.task}', f'--queue={s.queue}')} cancels them."
    ),
    "detach": lambda _: "Add --detached to run the task without its chord.",
    "discard": lambda s: f"{command('dead', 'discard', s.id)} removes its dead letter.",
    "force": lambda _: "If you know that nothing will send it again, add --force.",
    "ignore": lambda _: "If it is another app's task, name it with --ignore.",
    "list_blocked": lambda s: (
        f"{command('tasks', 'list', '--state=blocked', f'--queue={s.queue}')} gives their ids."
    ),
    "list_contracts": lambda _: f"{command('contracts', 'list')} names them all.",
    "list_dead": lambda _: f"{command('dead', 'list')} shows them.",
    "list_queues": lambda _: f"{command('queues', 'list')} names them all.",
    "pin": lambda s: f"Run {command('contracts', 'pin', s.task, s.version)} first.",
    "redrive": lambda s: f"{command('dead', 'redrive', s.id)} runs it again.",
    "resume_chord": lambda _: "Add --resume-chord to resume it.",
    "resume_queue": lambda s: f"Run {command('queues', 'resume', s.queue)}.",
    "resume_tasks": lambda s: f"Run {command('tasks', 'resume', *_flags(s))}.",
    "rollback": lambda s: (
        f"Run {command('contracts', 'rollback', s.task, '--to', s.version or 'VERSION', with_app=True)}."
    ),
    "show_task": lambda s: f"{command('tasks', 'show', s.id)} tells what has become of the task.",
    "unpin": lambda s: f"{command('contracts', 'unpin', s.task)} lifts the pin.",
}


def _flags(step: NextStep) -> list[str]:
    return [f"--task={step.task}"] * bool(step.task) + [f"--tag={tag}" for tag in step.tags]


def worded(message: str, steps: Sequence[NextStep]) -> str:
    return " ".join([message, *(_WORDS[step.kind](step) for step in steps)])
