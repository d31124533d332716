"""Where an operator is looking, and who is acting."""

import dataclasses
import functools
from typing import Any

from celery import Celery

from celery_workhorse.contracts.headers import ContractHeaders
from celery_workhorse.contracts.redaction.calls import HeaderResolver, stored_resolver
from celery_workhorse.db import audit, contracts
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.identity import is_same_database
from celery_workhorse.db.url import SCHEME, is_workhorse_url
from celery_workhorse.operations.statements import ExistingDatabase
from celery_workhorse.task.registry import ContractRegistry


@dataclasses.dataclass(frozen=True)
class Admin:
    app: Any
    database: Database
    # The same object as ``database``, unless the app keeps its results in another one.
    results: Database
    actor: str

    @classmethod
    def of(cls, app: Any) -> "Admin":
        """The app may be one that has nothing but a URL."""
        if not is_workhorse_url(app.conf.broker_write_url):
            raise ConfigurationError(
                f"The broker is not a {SCHEME} URL. Put `-A APP` or `-b URL` before the word `workhorse`."
            )
        database = results = ExistingDatabase.like(app.connection_for_write().transport.database)
        if is_workhorse_url(app.conf.result_backend) and not is_same_database(database, app.backend.database):
            results = ExistingDatabase.like(app.backend.database)
        return cls(app, database, results, audit.local_actor())

    @classmethod
    def at(cls, url: str) -> "Admin":
        """That database alone, although Celery prefers CELERY_BROKER_URL and CELERY_RESULT_BACKEND."""
        app = Celery(set_as_current=False)
        app.conf.broker_write_url = url
        database = ExistingDatabase.like(Database.at(url))
        return cls(app, database, database, audit.local_actor())

    def acting_as(self, actor: str) -> "Admin":
        return dataclasses.replace(self, actor=actor)

    def header_resolver(self) -> HeaderResolver:
        """For one read only: a key may be marked sensitive at any time."""
        policies = functools.cache(functools.partial(contracts.read, self.database))
        stored = stored_resolver(policies, contracts.previous_names(self.database))
        registry = ContractRegistry.of(self.app)

        def resolve(headers: ContractHeaders) -> ContractHeaders:
            # The code may have a contract that no worker has stored yet.
            declared = registry.declared(headers.task)
            headers = registry.with_names(registry.if_renamed(stored(headers)))
            return headers.with_sensitive(declared.sensitive) if declared else headers

        return resolve
