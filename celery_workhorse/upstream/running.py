"""``current_task`` is only the innermost: a task that is called directly or eagerly hides its caller."""

from typing import Any

from celery import _state


def running_tasks() -> list[Any]:
    return list(_state._task_stack.stack)
