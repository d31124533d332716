"""``python -m shop.checkout EMAIL UNITS LANGUAGE`` places an order and prints its receipt's task id."""

import os
import secrets
import sys

import psycopg

from celery_workhorse import ContractValidationError, publish_on
from shop.celery import DATABASE_URL
from shop.tasks import send_receipt


def place_order(email: str, units: int, language: str) -> str:
    voucher = {"percent": 10, "code": f"secret-{secrets.token_hex(8)}"}
    # The order and its task commit together, or neither does.
    with psycopg.connect(DATABASE_URL) as connection, publish_on(connection):
        [(order_id,)] = connection.execute(
            "INSERT INTO orders (email, units) VALUES (%s, %s) RETURNING id", [email, units]
        )
        task_id: str = send_receipt.delay(order_id, email, language, os.environ["MAIL_TOKEN"], voucher).id
        connection.execute("UPDATE stock SET units = units - %s", [units])
    return task_id


if __name__ == "__main__":
    try:
        print(place_order(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
    except (ContractValidationError, psycopg.errors.CheckViolation) as error:
        sys.exit(f"{type(error).__name__}: {error}")
