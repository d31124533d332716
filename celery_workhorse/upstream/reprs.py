"""Celery's ``saferepr``, with a short cut for the usual arguments and results."""

from typing import Any

from celery.utils.saferepr import saferepr

from celery_workhorse.contracts.view import SCALARS


def quick_repr(value: Any, limit: int | None = None) -> str:
    """``saferepr`` is slow. For a few short and simple values, ``repr`` gives the same text."""
    if limit and type(value) in (tuple, dict) and len(value) < limit:
        for part in (*value, *value.values()) if type(value) is dict else value:
            if type(part) not in SCALARS or (type(part) is str and len(part) >= limit):
                break
        else:
            text = repr(value)
            # The two escape and cut in different ways.
            if len(text) < limit and "\\" not in text and '"' not in text:
                return text
    return str(saferepr(value, limit))
