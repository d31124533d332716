"""What ``doctor`` reports."""

from typing import NamedTuple


class Finding(NamedTuple):
    check: str
    trouble: str
    cure: str
