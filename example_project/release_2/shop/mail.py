"""Stands in for a mail provider. Like a real one, it sometimes answers with less than it promises."""

import secrets

import psycopg

from shop.celery import DATABASE_URL


def send(recipient: str, subject: str, access_token: str, voucher_code: str | None) -> dict[str, str | None]:
    with psycopg.connect(DATABASE_URL) as connection:
        [(number,)] = connection.execute(
            "INSERT INTO mail (recipient, subject, access_token, voucher_code) "
            "VALUES (%s, %s, %s, %s) RETURNING id",
            [recipient, subject, access_token, voucher_code],
        )
    return {
        "message_id": None if number == 1 else f"mail-{number}",
        "unsubscribe_token": f"secret-{secrets.token_hex(8)}",
    }
