"""Celery's ``saferepr``, with a short cut for the usual arguments and results."""

from typing import Any

from celery.utils.saferepr import saferepr

from celery_workhorse.contracts.json_values import SCALARS


def quick_repr(value: Any, maxlen: int | None = None, **options: Any) -> str:
    return simple_repr(value, maxlen) or str(saferepr(value, maxlen, **options))


def simple_repr(value: Any, maxlen: int | None) -> str | None:
    """``saferepr`` is slow. For a few short and simple values, ``repr`` gives the same text."""
    if not (maxlen and type(value) in (tuple, dict) and len(value) < maxlen):
        return None
    for part in (*value, *value.values()) if type(value) is dict else value:
        if type(part) not in SCALARS or (type(part) is str and len(part) >= maxlen):
            return None
    text = repr(value)
    # The two escape and cut in different ways.
    return text if len(text) < maxlen and "\\" not in text and '"' not in text else None
