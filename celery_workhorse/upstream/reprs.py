"""A quick replacement for Celery's ``saferepr``, for the usual arguments and results."""

from typing import Any

from celery_workhorse.contracts.json_values import SCALARS
from celery_workhorse.upstream import versions


def simple_repr(value: Any, maxlen: int | None) -> str | None:
    """The text that ``saferepr`` would give, or None unless the value is a few short and simple items."""
    if not (maxlen and versions.are_known() and type(value) in (tuple, dict) and len(value) < maxlen):
        return None
    for part in (*value, *value.values()) if type(value) is dict else value:
        if type(part) not in SCALARS or (type(part) is str and len(part) >= maxlen):
            return None
    text = repr(value)
    # repr and saferepr escape and truncate in different ways.
    return text if len(text) < maxlen and "\\" not in text and '"' not in text else None
