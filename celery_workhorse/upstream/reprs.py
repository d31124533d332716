"""Celery's ``saferepr``, with a short cut for the usual arguments and results."""

from typing import Any

from celery.utils.saferepr import saferepr

from celery_workhorse.contracts.view import SCALARS


def quick_repr(value: Any, maxlen: int | None = None, maxlevels: int | None = 3) -> str:
    """``saferepr`` is slow. For a few short and simple values, ``repr`` gives the same text."""
    if maxlen and type(value) in (tuple, dict) and len(value) < maxlen:
        for part in (*value, *value.values()) if type(value) is dict else value:
            if type(part) not in SCALARS or (type(part) is str and len(part) >= maxlen):
                break
        else:
            text = repr(value)
            # The two escape and cut in different ways.
            if len(text) < maxlen and "\\" not in text and '"' not in text:
                return text
    return str(saferepr(value, maxlen, maxlevels))
