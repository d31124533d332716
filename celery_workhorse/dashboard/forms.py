"""Reading what a form has sent."""

from typing import Any

from flask import request


def query_values(*names: str) -> dict[str, Any]:
    """The named query parameters, without the empty ones that a form also sends."""
    return {name: value for name in names if (value := request.args.get(name))}
