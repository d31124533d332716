"""The tasks that are running in this thread."""

from typing import Any

from celery import _state


def running_task() -> Any:
    """``celery.current_task`` without its proxy, which is slow."""
    return _state.get_current_task()


def traced_task() -> Any:
    """The innermost running task that was not called directly, if any."""
    return _state.get_current_worker_task()


def running_tasks() -> list[Any]:
    """Outermost first. A task that is called directly or eagerly runs inside its caller."""
    return list(_state._task_stack.stack)


def producing_apps() -> list[Any]:
    """The apps of this process that have sent a task. Kombu's connection does not know its app."""
    return [
        app
        for app in list(_state._get_active_apps())
        if "send_task_message" in vars(vars(app).get("amqp", app))
    ]


def configured_apps() -> list[Any]:
    """The apps of this process that have loaded their settings."""
    return [app for app in list(_state._get_active_apps()) if app.configured]
