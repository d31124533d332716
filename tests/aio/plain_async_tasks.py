"""An app that never imports this package, and so has opted in by its URL alone."""

import asyncio

import pydantic

MODULE = __name__


class Point(pydantic.BaseModel):
    x: int


def register(app):
    @app.task(name="shift", bind=True, pydantic=True, autoretry_for=[KeyError], default_retry_delay=0)
    async def shift(self, point: Point) -> Point:
        await asyncio.sleep(0)
        if not self.request.retries:
            raise KeyError
        return Point(x=point.x + 1)
