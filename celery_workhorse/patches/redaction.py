"""The patches that keep secrets out of logs and events. They are a part of the table in ``contracts``."""

from celery_workhorse.patches import conditions, message_dumps, patching
from celery_workhorse.patches.patching import Patch
from celery_workhorse.task import call_secrets, redacted_output

_SECRETS = "system/contracts/test_secrets.py::test_no_observer_sees_the_secret_that_every_handler_gets"
_DUMPS = "upstream/test_contract_internals.py::test_no_log_line_dumps_a_message"
_PLAIN = "system/secrets/test_canary.py::test_no_observer_sees_a_secret_that_has_a_usual_name"

PATCHES = [
    Patch(
        targets=["celery.worker.request:Request.__init__"],
        how=patching.after_init,
        use=redacted_output.redact_request,
        when=conditions.incoming_request,
        reason="Redacts the arguments in a worker's log lines and events, if the producer has not.",
        test="system/contracts/test_secrets.py::test_on_redis_only_a_producer_without_the_task_shows_the_secret",
    ),
    Patch(
        targets=["celery.worker.request:Request.info"],
        how=patching.wrap,
        use=redacted_output.request_info,
        when=conditions.incoming_request,
        reason="Redacts the arguments that `celery inspect` shows.",
        test=_SECRETS,
    ),
    Patch(
        targets=[
            "celery.canvas:Signature.reprcall",
            "celery.canvas:xmap.__repr__",
            "celery.canvas:xstarmap.__repr__",
        ],
        how=patching.wrap,
        use=redacted_output.signature_repr,
        when=conditions.signature_to_show,
        reason="Redacts the repr of a signature.",
        test="task/test_enqueue.py::test_no_form_of_schedule_shows_a_secret_or_shadows_another",
    ),
    Patch(
        targets=["celery.backends.base:Backend.store_result"],
        how=patching.wrap_with_overrides,
        use=redacted_output.store_result,
        when=conditions.stored_result,
        reason="Redacts a result and its extended arguments before any result backend stores them.",
        test="system/contracts/test_secrets.py::test_a_lookup_gives_the_result_without_its_sensitive_keys",
    ),
    Patch(
        targets=["celery.app.trace:saferepr"],
        how=patching.wrap,
        use=redacted_output.result_repr,
        when=conditions.running_task,
        reason="Redacts the result in a task's success log line and its task-succeeded event.",
        test=_SECRETS,
    ),
    Patch(
        targets=["celery.app.trace:logger", "celery.backends.base:logger"],
        how=patching.add_log_filter,
        use=call_secrets.cut_log_record,
        when=conditions.running_task,
        reason="Cuts a call's secrets out of the error in its log lines, and in those about its errbacks.",
        test=_PLAIN,
    ),
    Patch(
        targets=["celery.worker.request:Request.send_event"],
        how=patching.wrap,
        use=call_secrets.send_event,
        when=conditions.incoming_request,
        reason="Cuts a call's secrets out of the error in its task-failed and task-retried events.",
        test=_PLAIN,
    ),
    Patch(
        targets=["celery.concurrency.base:logger", "celery.worker.consumer.consumer:logger"],
        how=patching.add_log_filter,
        use=message_dumps.remove,
        when=message_dumps.is_to_hide,
        reason="The pool's debug line, and the errors about unknown or invalid messages, print whole bodies.",
        test=_DUMPS,
    ),
    Patch(
        targets=[
            "celery.concurrency.base:BasePool.apply_async",
            "celery.worker.consumer.consumer:Consumer.on_decode_error",
            "celery.worker.consumer.consumer:Consumer.on_invalid_task",
            "celery.worker.consumer.consumer:Consumer.on_unknown_message",
            "celery.worker.consumer.consumer:Consumer.on_unknown_task",
        ],
        how=patching.wrap,
        use=message_dumps.hide_during,
        when=conditions.logged_message,
        reason="Tells the filter above which app and message a record is about.",
        test=_DUMPS,
    ),
]
