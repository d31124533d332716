"""Finding the tasks that a block has enqueued after its commit, which nothing may ever commit."""

import sys
import time
from typing import Any

from celery_workhorse.contrib.connections import is_driver_connection, sqlalchemy_object
from celery_workhorse.db import uncommitted
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.uncommitted import Enqueues, Owner, has_begun


class CommitWatch:
    """Follows the transactions of one ``publish_on`` block.

    SQLAlchemy reports its commits. A driver does not, so there a commit is seen only if its transaction
    was open at the block's start or has an enqueue.
    """

    def __init__(self, given: Any) -> None:
        self.given = given
        self._owner, self._began_at = Owner.current(), time.perf_counter()
        self._saw_commit = False
        self._began_inside = is_driver_connection(given) and has_begun(given)
        self._connection: Any = None
        self._transactions: dict[str, Enqueues] = {}
        self._sqlalchemy = sqlalchemy_object(given)
        self._is_session = hasattr(self._sqlalchemy, "flush")
        self._event = (self._sqlalchemy, "after_commit" if self._is_session else "commit", self._on_commit)
        if self._sqlalchemy is not None:
            sys.modules["sqlalchemy.event"].listen(*self._event)

    def _on_commit(self, committer: Any) -> None:
        # A session also reports the release of a savepoint.
        self._saw_commit |= not (self._is_session and committer.in_nested_transaction())

    def before_enqueue(self, connection: Any) -> None:
        self._note_last_transaction()
        self._connection = connection
        if self._began_inside and not self._transactions and not has_begun(connection):
            self._saw_commit = True

    def _note_last_transaction(self) -> None:
        last = None if self._connection is None else uncommitted.last_on(self._connection)
        if last and last.owner == self._owner and last.last_at >= self._began_at:
            self._transactions[last.transaction_id] = last

    def close(self) -> bool:
        """Returns whether ``check`` has anything to ask the server."""
        if self._sqlalchemy is not None:
            sys.modules["sqlalchemy.event"].remove(*self._event)
        self._note_last_transaction()
        if len(self._transactions) < (1 if self._saw_commit else 2) or not has_begun(self._connection):
            return False
        session = self._sqlalchemy
        return not (self._is_session and (session.new or session.dirty or session.deleted))

    def check(self) -> None:
        *earlier, last = self._transactions.values()
        earlier_ids = [one.transaction_id for one in earlier]
        saw_commit = self._saw_commit or uncommitted.has_any_committed(last.database, earlier_ids)
        if saw_commit and uncommitted.is_open_with_nothing_else(last):
            raise ConfigurationError(
                f"The task {min(last.task_ids)} was enqueued after a commit in this `publish_on` block, in a "
                "transaction that holds nothing but tasks and is still open. Closing the connection would "
                "lose it. Enqueue before the commit, or commit again before the block ends."
            )
