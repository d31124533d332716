"""The class that Kombu loads for ``workhorse://``."""

import functools
import os
from typing import Any

import psycopg
from kombu.exceptions import OperationalError
from kombu.transport import base

from celery_workhorse.broker import destinations
from celery_workhorse.broker.channel import EXCHANGE_TYPES, Channel
from celery_workhorse.broker.session import Session
from celery_workhorse.db import outages, url
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost
from celery_workhorse.db.options import Options

DRIVER = "workhorse"


class Transport(base.Transport):
    # Not "sql": Celery turns events off for that.
    driver_type = DRIVER
    driver_name = "psycopg"
    can_parse_url = True
    implements = base.Transport.implements.extend(
        asynchronous=True, batch_publish=True, exchange_type=EXCHANGE_TYPES
    )
    connection_errors = recoverable_connection_errors = (ConnectionLost, *base.Transport.connection_errors)
    recoverable_channel_errors = ()

    @functools.cached_property
    def database(self) -> Database:
        client = self.client
        if client.alt:
            raise ConfigurationError(
                f"For failover, list the hosts in one URL: {url.SCHEME}user@host1,host2/database. "
                "Write a semicolon in a password as %3B."
            )
        database = Database.at(client.hostname, Options.parse(client.transport_options))
        if client.ssl and "sslmode" not in database.parameters and "PGSSLMODE" not in os.environ:
            raise ConfigurationError(
                "broker_use_ssl has no effect on PostgreSQL. Add sslmode=verify-full to the broker's URL."
            )
        return database

    def driver_version(self) -> str:
        return psycopg.__version__

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        if include_password:
            return uri
        # Kombu cut it at a semicolon, maybe in the middle of a password.
        return url.SCHEME + mask if self.client.alt else url.mask(uri, mask)

    def establish_connection(self) -> Session:
        try:
            destinations.retry_until_reachable(self.database, self.database.check)
        except ConnectionLost as error:
            if outages.is_stopping():
                # Not a connection error to Kombu, which retries a heartbeat or a reply without end.
                raise OperationalError(str(error)) from None
            raise
        return Session(self.client, self.database)

    def verify_connection(self, connection: Session) -> bool:
        # A session whose server is gone must go on raising. Kombu would replace it with one that
        # consumes nothing.
        return connection.is_live

    def close_connection(self, connection: Session) -> None:
        connection.close()

    def _collect(self, connection: Session | None) -> None:
        """Kombu calls this after a failure, and in a forked child."""
        if connection is not None:
            connection.drop()

    def create_channel(self, connection: Session) -> Channel:
        return Channel(connection)

    def close_channel(self, channel: Channel) -> None:
        channel.close()

    def drain_events(self, connection: Session, timeout: float | None = None, **_: Any) -> None:
        connection.drain_events(timeout)

    def register_with_event_loop(self, connection: Session, loop: Any) -> None:
        connection.attach(loop)

    def unregister_from_event_loop(self, connection: Session, loop: Any) -> None:
        connection.detach()
