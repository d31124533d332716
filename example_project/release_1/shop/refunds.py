from shop.celery import app


@app.task(name="refunds.issue")
def issue_refund(order_id: int, euros: int) -> str:
    return f"refunded {euros} EUR for order {order_id}"
