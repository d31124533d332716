from celery_workhorse import contract_task
from shop.celery import app
from shop.refund_contract import CONTRACT


@contract_task(app, name="refunds.issue", contract=CONTRACT)
def issue_refund(order_id: int, cents: int) -> str:
    return f"refunded {cents} cents for order {order_id}"
