"""Producers for our broker. They have no socket of their own, so their number needs no limit."""

import contextlib
from typing import Any

from kombu import Producer

from celery_workhorse.patches import conditions, patching
from celery_workhorse.patches.patching import Patch

_IDLE = "_workhorse_idle_producers"


def borrow_producer(_original: Any, app: Any, producer: Any = None) -> Any:
    """Wraps ``Celery.producer_or_acquire``.

    An enqueue keeps its producer while it waits for another transaction or for the event loop. If ten did,
    Kombu's pool would be empty, and an enqueue by that transaction or on that loop would wait for ever.
    """
    return _Borrowed(app.producer_pool) if producer is None else contextlib.nullcontext(producer)


class _Borrowed:
    def __init__(self, pool: Any) -> None:
        # Kept on Kombu's pool, which Celery replaces after a fork or a change of broker.
        self._idle: list[Any] = vars(pool).setdefault(_IDLE, [])
        self._pool = pool

    def __enter__(self) -> Any:
        try:
            self._producer = self._idle.pop()
        except IndexError:
            self._producer = Producer(self._pool.connections.connection.clone())
        return self._producer

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an error, Kombu may have left it with a connection that is half closed.
        if error_type is None:
            self._idle.append(self._producer)


# A row of two tables: the broker's and that of transactions.
PATCH = Patch(
    targets=["celery.app.base:Celery.producer_or_acquire"],
    how=patching.wrap,
    use=borrow_producer,
    when=conditions.workhorse_broker,
    reason="Ten enqueues that wait in their transactions would empty Kombu's pool, and stop all others. "
    "That pool also binds its producer to a connection again for each publish.",
    test="contrib/test_waiting_enqueues.py::test_enqueues_that_wait_in_their_transactions_hold_up_no_other",
)
