"""The patches for ``async def`` tasks. They are a part of the table in ``contracts``."""

from celery_workhorse.patches import conditions, patching
from celery_workhorse.patches.patching import Patch
from celery_workhorse.task import async_functions, awaiting
from celery_workhorse.upstream import thread_state

_OWN_REQUEST = "aio/test_tasks.py::test_each_call_sees_only_its_own_request_also_in_what_it_starts"
_ONLY_IN_COROUTINES = "Outside `async def` tasks and `aio`, it gives the thread's own value, as Celery does."

PATCHES = [
    Patch(
        targets=["celery.app.task:Task.bind"],
        how=patching.after_class_method,
        use=async_functions.check,
        when=conditions.class_of_app,
        reason="Celery would record an async generator function as succeeded, though nothing has run it.",
        test="task/test_async_functions.py::test_an_async_generator_is_refused_where_it_is_defined",
    ),
    Patch(
        targets=["celery.signals:worker_init"],
        how=patching.connect,
        use=awaiting.on_worker_init,
        when=conditions.sender,
        reason="Makes `async def` tasks await their functions before Sentry wraps those, and has the "
        "worker close their event loop.",
        test="aio/test_observers.py::test_each_call_has_its_own_trace_and_sentry_sees_its_error",
    ),
    Patch(
        targets=["celery.backends.base:Backend._call_task_errbacks"],
        how=patching.wrap,
        use=awaiting.call_errbacks,
        when=conditions.owner,
        reason="Awaits an `async def` errback, which Celery calls directly.",
        test="aio/test_tasks.py::test_canvases_maps_and_errbacks_await_their_tasks",
    ),
    Patch(
        targets=["celery.utils.threads:_LocalStack._local"],
        how=patching.assign,
        use=thread_state.STACK_STORAGE,
        when=_ONLY_IN_COROUTINES,
        reason="Coroutines share a thread, and each must see its own request and current_task.",
        test=_OWN_REQUEST,
    ),
    Patch(
        targets=["celery._state:_TLS.current_app"],
        how=patching.assign,
        use=thread_state.CURRENT_APP,
        when=_ONLY_IN_COROUTINES,
        reason="A coroutine must see the current app of the thread that has called its task.",
        test=_OWN_REQUEST,
    ),
]
