"""An export that may run for hours. A deploy interrupts it, and the next worker goes on where it stopped."""

import time

import psycopg

from celery_workhorse import ContractTask, contract_task, publish_on
from shop.celery import DATABASE_URL, app

BATCH = 100


@contract_task(app, name="visits.export", bind=True)
def export_visits(self: ContractTask, name: str, after: int = 0) -> int:
    with psycopg.connect(DATABASE_URL, autocommit=True) as connection:
        [(total,)] = connection.execute("SELECT coalesce(max(id), 0) FROM visits")
        while after < total:
            # The batch and its checkpoint commit together, so each row is written once.
            with connection.transaction(), publish_on(connection):
                connection.execute(
                    "INSERT INTO exported SELECT %s, id FROM visits WHERE id > %s AND id <= %s",
                    [name, after, after + BATCH],
                )
                after = min(after + BATCH, total)
                self.checkpoint(after=after)
            self.update_state(state="PROGRESS", meta={"current": after, "total": total})
            # Leaves the database some room for the shop.
            time.sleep(0.05)
    return after
