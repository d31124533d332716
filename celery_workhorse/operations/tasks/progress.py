"""How far a task says that it has come, in Celery's usual form."""

from fractions import Fraction
from typing import NamedTuple, TypeGuard

from celery_workhorse.operations.redacted_outcomes import Outcome

_STATE = "PROGRESS"

# No count of work is larger, and a line stays a line.
_LARGEST = 2**64


class Progress(NamedTuple):
    current: int | float
    total: int | float
    # Rounded down, so that 100 means done.
    percent: int

    def __str__(self) -> str:
        return f"{_number(self.current)} of {_number(self.total)} ({self.percent}%)"


def progress_of(outcome: Outcome | None) -> Progress | None:
    """It reads the redacted value, so a hidden key stays hidden. Any other form is shown only as a result."""
    if outcome is None or outcome.state != _STATE or not isinstance(outcome.value, dict):
        return None
    current, total = outcome.value.get("current"), outcome.value.get("total")
    if not (_is_count(current) and _is_count(total) and total > 0):
        return None
    # By their digits, since 0.29 as a float is a little less than 29%.
    return Progress(current, total, min(100, 100 * Fraction(str(current)) // Fraction(str(total))))


def _is_count(value: object) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= _LARGEST


def _number(value: int | float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.10g}"
