from celery_workhorse import Contract, Version, contract_task
from shop import mail
from shop.celery import app

RECEIPT_V1 = {
    "type": "object",
    "properties": {
        "order_id": {"type": "integer"},
        "email": {"type": "string", "pattern": "^[^@]+@[^@]+$"},
        "access_token": {"type": "string"},
    },
    "required": ["order_id", "email", "access_token"],
}
SENT = {
    "type": "object",
    "properties": {"message_id": {"type": "string"}, "unsubscribe_token": {"type": "string"}},
    "required": ["message_id"],
}

contract = Contract(
    Version(
        1,
        payload=RECEIPT_V1,
        result=SENT,
        sensitive_payload_keys=["access_token"],
        sensitive_result_keys=["unsubscribe_token"],
    ),
)


@contract_task(app, name="receipts.send", contract=contract, default_retry_delay=1)
def send_receipt(order_id: int, email: str, access_token: str) -> dict[str, str | None]:
    return mail.send(email, f"Your order {order_id}", access_token)
