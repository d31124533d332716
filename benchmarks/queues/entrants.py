"""Who races, with which settings, and what each does differently."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Entrant:
    name: str
    package: str
    module: str
    # The rows of tasks whose success the database does not show yet.
    unfinished: str
    # One for each of NOTES.
    notes: tuple
    # Celery's settings, for this package.
    settings: dict = field(default_factory=dict)
    # Further arguments of the module's work(), for the others.
    arguments: tuple = ()
    # A slow queue gets this share of the tasks.
    share: float = 1


NOTES = ("Tasks run as", "After a worker's crash", "Keeps", "An idle worker", "Claims at most")

DEFAULTS = Entrant(
    "workhorse, Celery's defaults",
    "celery-workhorse",
    "on_workhorse",
    "workhorse.message",
    ("functions in processes", "at most once", "result and history", "listens", "4 times the concurrency"),
)
LATE_ACK = Entrant(
    "workhorse, late ack",
    "celery-workhorse",
    "on_workhorse",
    "workhorse.message",
    ("functions in processes", "at least once", "history", "listens", "4 times the concurrency"),
    settings={"task_acks_late": True, "task_ignore_result": True},
)

_PGQUEUER = ("coroutines", "at least once", "a log of states", "listens")

OTHERS = (
    Entrant(
        "Procrastinate",
        "procrastinate",
        "on_procrastinate",
        "procrastinate_jobs WHERE status <> 'succeeded'",
        (
            "coroutines",
            "stalled until your code retries it",
            "job and events",
            "listens",
            "the concurrency, one by one",
        ),
        share=1 / 3,
    ),
    Entrant(
        "pgqueuer",
        "pgqueuer",
        "on_pgqueuer",
        "pgqueuer",
        (*_PGQUEUER, "the concurrency, in batches of half"),
        arguments=(1,),
        share=1 / 3,
    ),
    Entrant(
        "pgqueuer, with prefetch",
        "pgqueuer",
        "on_pgqueuer",
        "pgqueuer",
        (*_PGQUEUER, "4 times the concurrency, in batches of half, behind our semaphore"),
        arguments=(4,),
    ),
    # It claims only when it polls, so its default would start two tasks a second.
    Entrant(
        "DBOS",
        "dbos",
        "on_dbos",
        "dbos.workflow_status WHERE status <> 'SUCCESS'",
        (
            "workflows in threads",
            "at least once, when the worker restarts",
            "arguments and result",
            "polls, here every 1 ms (default: 1 s)",
            "the concurrency, in one batch",
        ),
        arguments=(1,),
        share=1 / 10,
    ),
    Entrant(
        "Awa",
        "awa-pg",
        "on_awa",
        "awa.jobs WHERE state <> 'completed'",
        (
            "coroutines, called from Rust",
            "at least once",
            "the job, until its partition is reused",
            "listens",
            "the concurrency, in one batch",
        ),
        share=1 / 10,
    ),
)
