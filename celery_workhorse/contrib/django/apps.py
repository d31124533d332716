"""The Django app that makes each enqueue inside ``atomic()`` join that transaction."""

from django.apps import AppConfig
from django.db import DEFAULT_DB_ALIAS, connections

from celery_workhorse.contrib.connections import check_django, django_connection
from celery_workhorse.db import caller_transaction
from celery_workhorse.patches import transactions as transaction_patches


class WorkhorseConfig(AppConfig):
    """This is a Django app because a Celery setting would go unread if the broker were not ours."""

    name = "celery_workhorse.contrib.django"
    label = "workhorse"
    # The alias of the broker's database. A subclass can name another.
    using = DEFAULT_DB_ALIAS

    def ready(self) -> None:
        check_django(connections[self.using])
        transaction_patches.install()
        caller_transaction.default_source = self._connection

    def _connection(self) -> caller_transaction.CallerConnection | None:
        connection = connections[self.using]
        return django_connection(connection) if connection.in_atomic_block else None
