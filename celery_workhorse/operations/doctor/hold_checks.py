"""``doctor``'s checks for work that stays held back until somebody acts."""

from collections.abc import Iterator

from celery_workhorse.contracts.tags import to_column
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.doctor.findings import Finding
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.holding import held_keys, pauses
from celery_workhorse.operations.text import counted, moment


def held_back(admin: Admin) -> Iterator[Finding]:
    for pause in pauses.in_force(admin):
        yield Finding(
            "tasks_paused",
            f"No worker starts {pause.what}: paused {pause.when}.",
            "Resume them, once the reason for the pause is gone.",
            [NextStep("resume_tasks", task=pause.task, tags=to_column(pause.tags) or ())],
        )
    held = held_keys.held_keys(admin)
    for key in held.oldest:
        yield Finding(
            "held_key",
            f"The dead letter {key.task}[{key.id}] has held its Ordered key since {moment(key.died_at)}, "
            f"with {counted(key.later_calls, 'later call')} behind it.",
            "Redrive it once its cause is fixed, or discard it to go on without it.",
            [NextStep("redrive", key.id), NextStep("discard", key.id), NextStep("show_task", key.id)],
        )
    if others := held.total - len(held.oldest):
        yield Finding(
            "held_key",
            f"Dead letters hold {counted(others, 'more Ordered key')}.",
            "Redrive or discard those too.",
            [NextStep("list_dead")],
        )
