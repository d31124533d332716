"""An ``async def`` task. Hundreds of its calls can wait for the supplier in one worker."""

import asyncio

from sqlalchemy import text

from celery_workhorse import aio, contract_task
from shop.celery import app
from shop.database import sessions

ADD_STOCK = text("UPDATE stock SET units = units + :units RETURNING units")


async def order_from_supplier(units: int) -> int:
    """Stands in for a slow HTTP call."""
    await asyncio.sleep(0.2)
    return units


@contract_task(app, name="stock.restock", time_limit=60)
async def restock(units: int) -> int:
    delivered = await order_from_supplier(units)
    async with sessions.begin() as session:
        in_stock: int = await session.scalar(ADD_STOCK, {"units": delivered})
        # If this transaction commits, the units are never added again for this message.
        return await aio.finish_on(session, in_stock)
