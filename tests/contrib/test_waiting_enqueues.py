import asyncio

from celery_workhorse import aio, publish_on
from tests.aio.helpers import connect, stalled, until
from tests.contrib.transaction_tasks import MODULE

# Kombu's pool has ten producers.
WAITING = 12

_WAIT_FOR_LOCK = """
CREATE FUNCTION wait_for_lock() RETURNS trigger LANGUAGE plpgsql
AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END';
CREATE TRIGGER wait BEFORE INSERT ON workhorse.message
FOR EACH ROW WHEN (NEW.task = 'add') EXECUTE FUNCTION wait_for_lock()
"""


def test_enqueues_that_wait_in_their_transactions_hold_up_no_other(site):
    app = site.app(MODULE)
    add, echo = app.tasks["add"], app.tasks["echo"]
    echo.delay()
    site.query(_WAIT_FOR_LOCK)

    async def request():
        async with connect("psycopg", site.url) as connection, publish_on(connection):
            await aio.enqueue(add.s(1, 2) | echo.s())
            await connection.commit()

    async def main():
        async with connect("psycopg", site.url) as holder:
            await holder.execute("SELECT pg_advisory_xact_lock(1)")
            requests = asyncio.gather(*(request() for _ in range(WAITING)))
            await until(lambda: stalled(site) == WAITING)
            echo.delay()
            async with publish_on(holder):
                await aio.enqueue(echo.s())
            await holder.commit()
        await requests

    asyncio.run(main())
    assert site.count("message") == WAITING + 3
