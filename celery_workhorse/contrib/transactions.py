"""``publish_on``: enqueueing in the application's own transaction."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from celery_workhorse.contrib.connections import connection_source
from celery_workhorse.store import caller_transaction
from celery_workhorse.store.errors import ConfigurationError
from celery_workhorse.upstream import patches


@contextlib.contextmanager
def publish_on(connection: object) -> Iterator[None]:
    """Write the tasks that are enqueued inside the block on ``connection``, so that they commit with it.

    It takes a psycopg connection, a Django connection, or a SQLAlchemy session or connection, and neither
    begins nor commits a transaction. With ``None``, tasks are enqueued at once, even inside another block.
    """
    patches.install(patches.TRANSACTIONS)
    block = _PublishOnBlock(None if connection is None else connection_source(connection))
    token = caller_transaction.chosen_source.set(block.connection)
    try:
        yield
    finally:
        block.open = False
        caller_transaction.chosen_source.reset(token)


class _PublishOnBlock:
    """One ``publish_on`` block. A thread, greenlet or asyncio task that copies the context also sees it."""

    def __init__(self, source: caller_transaction.ConnectionSource | None) -> None:
        self.open = True
        self._source = source
        self._outer = caller_transaction.chosen_source.get()
        self._owner = _current_thread_or_greenlet()

    def connection(self) -> caller_transaction.CallerConnection | None:
        if not self.open:
            outer = self._outer or caller_transaction.default_source
            return outer() if outer else None
        if self._source is None:
            return None
        if _current_thread_or_greenlet() != self._owner:
            # Using the connection would race with the commit, and enqueueing without it would go unnoticed.
            raise ConfigurationError(
                "This thread or greenlet has copied the context of another one's `publish_on` block. Open a "
                "block here: `publish_on(connection)` to join a transaction, `publish_on(None)` not to."
            )
        return self._source()


def _current_thread_or_greenlet() -> object:
    greenlet = sys.modules.get("greenlet")
    current = greenlet.getcurrent() if greenlet else None
    # A thread's main greenlet counts as the thread, since greenlet may be imported in the middle of a block.
    return threading.current_thread() if current is None or current.parent is None else current
