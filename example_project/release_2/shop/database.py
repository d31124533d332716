"""One engine for each process: the web service's requests share it, and so do a worker's async tasks."""

from collections.abc import AsyncIterator

from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from celery_workhorse import aio
from shop.celery import DATABASE_URL

engine = create_async_engine(DATABASE_URL.replace("://", "+asyncpg://", 1))
sessions = async_sessionmaker(engine)


@aio.lifespan
async def close_engine() -> AsyncIterator[None]:
    yield
    await engine.dispose()
