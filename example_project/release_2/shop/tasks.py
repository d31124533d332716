from typing import Any

from celery_workhorse import Contract, ContractTask, Version
from shop import mail
from shop.celery import app

SUBJECTS = {"en": "Your order {}", "de": "Ihre Bestellung {}"}

# Never edit a version that has been deployed: queued tasks rely on it.
RECEIPT_V1: dict[str, Any] = {
    "type": "object",
    "properties": {
        "order_id": {"type": "integer"},
        "email": {"type": "string", "pattern": "^[^@]+@[^@]+$"},
        "access_token": {"type": "string"},
    },
    "required": ["order_id", "email", "access_token"],
}
RECEIPT_V2 = {
    "type": "object",
    "properties": {**RECEIPT_V1["properties"], "language": {"enum": list(SUBJECTS)}},
    "required": [*RECEIPT_V1["required"], "language"],
}
SENT = {
    "type": "object",
    "properties": {"message_id": {"type": "string"}, "unsubscribe_token": {"type": "string"}},
    "required": ["message_id"],
}


def assume_english(payload: dict[str, Any]) -> dict[str, Any]:
    return {**payload, "language": "en"}


contract = Contract(
    Version(
        1,
        payload=RECEIPT_V1,
        result=SENT,
        sensitive_payload_keys=["access_token"],
        sensitive_result_keys=["unsubscribe_token"],
    ),
    Version(2, payload=RECEIPT_V2, result=SENT, migrate=assume_english),
)


# `language` sits where version 1 had `access_token`. Queued calls still bind by their own names.
@app.task(name="receipts.send", base=ContractTask, contract=contract, default_retry_delay=1)
def send_receipt(order_id: int, email: str, language: str, access_token: str) -> dict[str, str | None]:
    return mail.send(email, SUBJECTS[language].format(order_id), access_token)
