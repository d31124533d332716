"""The one function that every task message passes, whether or not the process has the task.

``before_task_publish`` sees as much, but Celery swallows what its receivers raise.
"""

import functools
from collections.abc import Callable
from typing import Any

from celery.app.amqp import AMQP
from celery.utils.saferepr import saferepr

from celery_workhorse.upstream.reprs import simple_repr
from celery_workhorse.upstream.wrapping import wrap


def intercept(sender: Callable[..., Any]) -> None:
    """``sender`` gets the app, Celery's own sender, and that one's arguments."""

    def create(original: Any, amqp: Any) -> Any:
        return functools.partial(sender, amqp.app, original(amqp))

    wrap(AMQP, "_create_task_sender", create)


def renew_sender(app: Any) -> None:
    """An app keeps the sender of its first message, which may be older than the hook."""
    cached = vars(app.amqp) if "amqp" in vars(app) else {}
    if not isinstance(cached.get("send_task_message"), functools.partial):
        cached.pop("send_task_message", None)


def represent(app: Any, args: Any, kwargs: Any) -> tuple[str, str]:
    """``argsrepr`` and ``kwargsrepr``, as Celery writes them."""
    amqp = app.amqp
    return (
        _repr(app, tuple(args), amqp.argsrepr_maxsize) if args else "()",
        _repr(app, kwargs, amqp.kwargsrepr_maxsize) if kwargs else "{}",
    )


def _repr(app: Any, value: Any, maxlen: int) -> str:
    # The setting came with Celery 5.7, and is slow to read.
    return simple_repr(value, maxlen) or str(saferepr(value, maxlen, app.conf.get("task_repr_maxlevels", 3)))
