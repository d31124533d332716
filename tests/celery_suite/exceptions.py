"""The tests of Celery's suite that cannot pass here, each with its reason."""

_SUBSCRIPTIONS = "It looks for the result's Pub/Sub channel in Redis."
_LOG_RECORDS = "It fails on Redis too: it expects INFO records, and the suite's worker logs only errors."

EXCEPTIONS = {
    "test_canvas.py::test_chord::test_chord_on_error": "It ends by reading the chord's keys in Redis.",
    "test_inspect.py::test_Inspect::test_scheduled": "It expects an ETA task to be held in the worker.",
    **{
        f"test_tasks.py::test_task_redis_result_backend::test_asyncresult_{call}_cancels_subscription": (
            _SUBSCRIPTIONS
        )
        for call in ("forget", "get")
    },
    "test_tasks.py::test_trace_log_arguments::test_task_failed": _LOG_RECORDS,
    "test_tasks.py::test_trace_log_arguments::test_task_success": _LOG_RECORDS,
}
