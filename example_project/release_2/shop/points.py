"""Loyalty points. Adding them twice would be wrong, so the task finishes in its own transaction."""

import psycopg

from celery_workhorse import finish_on
from shop.celery import DATABASE_URL, app


@app.task(name="points.add", reject_on_worker_lost=True)
def add_points(email: str, points: int) -> int:
    with psycopg.connect(DATABASE_URL) as connection:
        [(balance,)] = connection.execute(
            "INSERT INTO points VALUES (%s, %s) "
            "ON CONFLICT (email) DO UPDATE SET balance = points.balance + excluded.balance RETURNING balance",
            [email, points],
        )
        # If this transaction commits, the function never runs again for this message.
        return finish_on(connection, int(balance))
