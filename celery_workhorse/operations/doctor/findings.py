"""What ``doctor`` reports."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.operations.errors import NextStep


class Finding(NamedTuple):
    check: str
    trouble: str
    cure: str
    next_steps: Sequence[NextStep] = ()
