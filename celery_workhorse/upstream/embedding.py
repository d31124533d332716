"""An app and a worker inside a test's own process. Celery offers no way to redirect one or step the other."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from celery import _state
from celery.concurrency.base import BasePool, apply_target
from celery.local import Proxy
from celery.worker import state
from kombu import pools
from kombu.common import QoS


def real_app(app: Any) -> Any:
    return app._get_current_object() if isinstance(app, Proxy) else app


@contextlib.contextmanager
def reconfigured(app: Any, settings: Mapping[str, Any]) -> Iterator[None]:
    """Make it the current app, with other settings and none of the connections that it has cached."""
    # Under a namespace, the prefixed key wins.
    keys = {key: value for name, value in settings.items() for key in app.conf._to_keys(name)[:2]}
    before = _state._tls.current_app
    _forget_connections(app)
    app.set_current()
    try:
        with mock.patch.dict(app.conf.changes, keys):
            try:
                yield
            finally:
                _close_pools(app)
    finally:
        _state._set_current_app(before)
        _forget_connections(app)


def _close_pools(app: Any) -> None:
    """Kombu keeps them by URL for the whole process, and they remember which queues they have declared."""
    for group in (pools.producers, pools.connections):
        connection = app.connection_for_write()
        group[connection].force_close_all()
        del group[connection]


def _forget_connections(app: Any) -> None:
    app._pool = app._backend_cache = None
    app._local = type(app._local)()
    if "amqp" in vars(app):
        app.amqp._producer_pool = None
    if "control" in vars(app):
        vars(app.control.mailbox).pop("producer_pool", None)


@contextlib.contextmanager
def inline_worker(app: Any, consumer_class: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """A worker's channel, and its handler, which has run a message by the time that it returns.

    No worker signal is sent: Django's receivers would close the test's own database connections.
    """
    pool = BasePool(1, app=app)
    pool.on_apply = apply_target
    due: list[Callable[[], object]] = []
    consumer = consumer_class(
        on_task_request=lambda request: request.execute_using_pool(pool),
        app=app,
        pool=pool,
        timer=types.SimpleNamespace(call_at=lambda _, call, args, **__: due.append(lambda: call(*args))),
        controller=types.SimpleNamespace(state=state, use_eventloop=False),
        disable_rate_limits=True,
        without_gossip=True,
    )
    consumer.qos = QoS(lambda **_: None, 0)

    def run(message: Any) -> None:
        handle(message)
        while due:
            due.pop()()
        # This set is the process's, and would outlive the test's database.
        state.revoked.discard(message.headers.get("id"))

    with consumer.connect() as consumer.connection:
        try:
            consumer.update_strategies()
            handle = consumer.create_task_handler()
            yield consumer.connection.default_channel, run
        finally:
            consumer.shutdown()
            # A tracer holds on to the result backend.
            for task in app.tasks.values():
                task.__trace__ = None
