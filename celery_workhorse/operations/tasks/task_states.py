"""The states that an operator sees, and how an attempt's outcome or a result's state maps to them."""

from celery import states

from celery_workhorse.operations.tasks.sql import LIVE_STATES

# The outcomes of a last attempt that leave a task in each state. Any other outcome is a state of its own.
OUTCOMES = {
    "succeeded": ("succeeded",),
    "failed": ("failed", "rejected", "undecodable", "worker_lost"),
    "revoked": ("revoked", "expired"),
}

RESULT_STATES = {"succeeded": states.SUCCESS, "failed": states.FAILURE, "revoked": states.REVOKED}

ANY = "any"

# Those that a list can be filtered by.
STATES = (*LIVE_STATES, *OUTCOMES, ANY)

# A later step of a canvas, which has no message yet.
PENDING = "pending"

# Nothing says that it has ended, but it has no message either.
UNKNOWN = "unknown"


def after(outcome: str) -> str:
    return next((state for state, outcomes in OUTCOMES.items() if outcome in outcomes), outcome)


def of_result(result_state: str) -> str:
    return next((state for state, stored in RESULT_STATES.items() if stored == result_state), UNKNOWN)
