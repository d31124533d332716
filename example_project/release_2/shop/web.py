"""``uvicorn shop.web:api`` serves the checkout over HTTP."""

import os
import secrets
from typing import Any
from uuid import UUID

from celery.exceptions import TimeoutError as ResultTimeout
from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from sqlalchemy import text

from celery_workhorse import ContractValidationError, aio, publish_on
from shop.database import sessions
from shop.restocking import restock
from shop.tasks import send_receipt

ADD_ORDER = text("INSERT INTO orders (email, units) VALUES (:email, :units) RETURNING id")
TAKE_STOCK = text("UPDATE stock SET units = units - :units WHERE units >= :units RETURNING units")

api = FastAPI()


class Order(BaseModel):
    email: str
    units: int = Field(gt=0, le=1000)
    language: str


@api.exception_handler(ContractValidationError)
async def refuse_payload(request: Request, error: ContractValidationError) -> JSONResponse:
    # The error names the rule that was broken, and never holds a value.
    return JSONResponse({"detail": str(error), "schema_path": error.schema_path}, status_code=422)


@api.post("/orders", status_code=201)
async def place_order(order: Order) -> dict[str, Any]:
    voucher = {"percent": 10, "code": f"secret-{secrets.token_hex(8)}"}
    # The order and its task commit together, or neither does.
    async with sessions.begin() as session, publish_on(session):
        order_id = await session.scalar(ADD_ORDER, {"email": order.email, "units": order.units})
        receipt = await aio.enqueue(
            send_receipt.s(order_id, order.email, order.language, os.environ["MAIL_TOKEN"], voucher)
        )
        if await session.scalar(TAKE_STOCK, {"units": order.units}) is None:
            raise HTTPException(409, "There are not that many in stock.")
    return {"order_id": order_id, "receipt_id": receipt.id}


@api.post("/restock")
async def order_more(units: int = Query(gt=0, le=1000)) -> dict[str, int]:
    result = await aio.enqueue(restock.s(units))
    return {"in_stock": await aio.get(result, timeout=90)}


@api.get("/receipts/{receipt_id}")
async def await_receipt(receipt_id: UUID, wait: float = Query(10, ge=0, le=60)) -> Any:
    """Answers as soon as the receipt has been sent. Until then, the request holds no thread."""
    try:
        sent = await aio.get(send_receipt.AsyncResult(str(receipt_id)), timeout=wait, propagate=False)
    except ResultTimeout:
        return JSONResponse({"detail": "It has not been sent yet."}, status_code=202)
    if isinstance(sent, Exception):
        raise HTTPException(502, "The receipt could not be sent.")
    return sent
