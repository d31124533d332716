"""Running the package's statements on the application's asynchronous connection: psycopg 3 or asyncpg."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import psycopg

from celery_workhorse.contrib import drivers
from celery_workhorse.db.connection import Row

# How long the server gets to cancel a statement, before its connection is closed all the same.
CANCEL_SECONDS = 1.0


class AsyncCallerConnection(Protocol):
    """Like ``CallerConnection``, for use on the connection's event loop."""

    @property
    def connection(self) -> Any: ...

    @property
    def is_in_transaction(self) -> bool: ...

    @property
    def is_closed(self) -> bool: ...

    async def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]: ...

    async def roll_back(self) -> None: ...

    async def close(self) -> None:
        """Ends the transaction without a commit, even if the server does not answer."""


@dataclasses.dataclass(frozen=True)
class AsyncPsycopg:
    connection: psycopg.AsyncConnection[Any]
    # SQLAlchemy's AsyncConnection, if the connection belongs to one.
    owner: Any = None

    @property
    def is_in_transaction(self) -> bool:
        return drivers.is_in_transaction(self.connection)

    @property
    def is_closed(self) -> bool:
        return self.connection.closed

    async def roll_back(self) -> None:
        await self.connection.rollback()

    async def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        connection = self.connection
        async with psycopg.AsyncRawCursor(connection) as cursor:
            await cursor.execute(statement, params, binary=True)
            if connection.pgconn.pipeline_status:
                async with connection.pipeline() as pipeline:
                    await pipeline.sync()
            return drivers.rows_of(cursor.pgresult)

    async def close(self) -> None:
        # Not connection.close(), which a pool can turn into handing the connection back.
        self.connection.pgconn.finish()
        if self.owner is not None:
            await self.owner.invalidate()


@dataclasses.dataclass(frozen=True)
class Asyncpg:
    """Goes through SQLAlchemy's adapter, which sends BEGIN only with a transaction's first statement.

    The adapter also holds the engine's settings for PgBouncer, and lies below its events and its log.
    """

    connection: Any
    adapter: Any
    owner: Any

    @property
    def is_in_transaction(self) -> bool:
        return not self.adapter.autocommit or bool(self.connection.is_in_transaction())

    @property
    def is_closed(self) -> bool:
        return bool(self.connection.is_closed())

    async def roll_back(self) -> None:
        await self.owner.run_sync(lambda _: self.adapter.rollback())

    async def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        def fetch(_: object) -> list[Row]:
            with contextlib.closing(self.adapter.cursor()) as cursor:
                cursor.execute(statement.decode(), params)
                return [tuple(row) for row in cursor.fetchall()]

        try:
            rows: list[Row] = await self.owner.run_sync(fetch)
        except self.adapter.dbapi.Error as error:
            # The adapter's own classes are not public, so an application could not catch them.
            raise (error.__cause__ or error) from None
        return rows

    async def close(self) -> None:
        # This lets a request to cancel reach the server first. If it fails, asyncpg drops the socket.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.connection.close(), CANCEL_SECONDS)
        await self.owner.invalidate()
