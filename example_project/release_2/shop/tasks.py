from pathlib import Path
from typing import Any

from celery_workhorse import Contract, Version, contract_task
from shop import mail
from shop.celery import app

SUBJECTS = {"en": "Your order {}", "de": "Ihre Bestellung {}"}

# Never edit a version that has been deployed: queued tasks rely on it.
RECEIPT_V1 = {
    "type": "object",
    "properties": {
        "order_id": {"type": "integer"},
        "email": {"type": "string", "pattern": "^[^@]+@[^@]+$"},
        "access_token": {"type": "string"},
    },
    "required": ["order_id", "email", "access_token"],
}
# A draft-07 file. It refers to common.json, which marks a voucher's code as sensitive.
RECEIPT_V2 = Path(__file__).parent / "schemas" / "receipt-v2.json"
SENT = {
    "type": "object",
    "properties": {"message_id": {"type": "string"}, "unsubscribe_token": {"type": "string"}},
    "required": ["message_id"],
}


def add_language_and_voucher(payload: dict[str, Any]) -> dict[str, Any]:
    return {**payload, "language": "en", "voucher": None}


contract = Contract(
    Version(
        1,
        payload=RECEIPT_V1,
        result=SENT,
        sensitive_payload_keys=["access_token"],
        sensitive_result_keys=["unsubscribe_token"],
    ),
    Version(2, payload=RECEIPT_V2, result=SENT, migrate=add_language_and_voucher),
)


# `language` sits where version 1 had `access_token`. Queued calls still bind by their own names.
@contract_task(app, name="receipts.send", contract=contract, default_retry_delay=1)
def send_receipt(
    order_id: int, email: str, language: str, access_token: str, voucher: dict[str, Any] | None
) -> dict[str, str | None]:
    subject = SUBJECTS[language].format(order_id)
    return mail.send(email, subject, access_token, voucher["code"] if voucher else None)
