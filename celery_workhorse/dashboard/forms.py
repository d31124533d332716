"""Reading what a form has sent."""

from typing import Any

from flask import request

from celery_workhorse.operations import paging
from celery_workhorse.operations.errors import BadRequest


def query_values(*names: str) -> dict[str, Any]:
    """The named query parameters, without the spaces round a pasted value, and without the empty ones."""
    return {name: value for name in names if (value := request.args.get(name, "").strip())}


def position() -> paging.Position:
    return paging.Position(request.args.get("after"), request.args.get("before"), quick=True)


def place() -> dict[str, Any]:
    """Which page of a list the request came from."""
    return query_values("after", "before")


def number(name: str, text: str) -> int:
    if text.isascii() and text.isdigit() and len(text) <= 18:
        return int(text)
    raise BadRequest(f"The request's {name} is not a number. Reload the page and try again.")


def selected_rows() -> list[int] | None:
    """The ticked rows. An empty selection is not the same as none, which stands for all that match."""
    if "selected" not in request.args:
        return None
    return [number("row", text) for text in request.args.getlist("row")]
