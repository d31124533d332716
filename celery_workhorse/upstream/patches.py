"""Every change that this package makes to Celery, Kombu or Flower for the whole process.

Nothing else may make one: tests/upstream/test_patches.py compares those libraries before and after the
import, and runs an app that has not opted in through every row. ``Patch`` explains the fields.
"""

import threading

from celery_workhorse.upstream import conditions, patching
from celery_workhorse.upstream.encryption_patches import ENCRYPTION
from celery_workhorse.upstream.patching import Patch

_SECRETS = "system/contracts/test_secrets.py::test_no_observer_sees_the_secret_that_every_handler_gets"
_CHECKS_ITS_BROKER = "The function itself returns at once unless the worker has our broker or result backend."
_ONLY_OUR_STATE = "It changes only this package's own threads and database connections."

# Applied when Contract or ContractTask is imported, and together with BROKER.
CONTRACTS = [
    Patch(
        targets=["celery.app.task:Task.__init_subclass__"],
        how=patching.after_subclassing,
        use=".task.base:refuse_contract_without_base",
        when=conditions.class_with_contract,
        reason="Celery takes any task option, so ours would be ignored on another base class.",
        test="task/test_execution.py::test_a_contract_on_another_base_class_or_of_another_type_is_refused",
    ),
    Patch(
        targets=["celery.app.amqp:AMQP._create_task_sender"],
        how=patching.wrap_task_sender,
        use=".task.sending:send",
        when=conditions.outgoing_message,
        reason="Checks each outgoing task and writes its contract headers. Every route passes here, and "
        "Celery swallows what a before_task_publish receiver raises.",
        test="task/test_enqueue.py::test_every_route_refuses_a_bad_payload_and_enqueues_nothing",
    ),
    Patch(
        targets=["celery.canvas:group.apply_async"],
        how=patching.wrap,
        use=".task.groups:apply_group_async",
        when=conditions.canvas_to_run,
        reason="Enqueues all the members of a group or none.",
        test="task/test_enqueue.py::test_a_plain_group_is_written_in_one_transaction",
    ),
    Patch(
        targets=["celery.result:AsyncResult.__init__"],
        how=patching.after_init,
        use=".upstream.results:point_at_first_call",
        when=conditions.result_of_repeated_call,
        reason="A repeat of a unique task returns the first call's result. Wrapping send_task would miss a "
        "program's first call, inside which this package is loaded.",
        test="system/flow/test_unique.py::test_a_repeat_gets_the_first_calls_result_by_every_route",
    ),
    Patch(
        targets=["celery.result:AsyncResult.duplicate"],
        how=patching.assign,
        use=".upstream.results:NOT_A_REPEAT",
        when="Celery has no such attribute.",
        reason="Any result can be asked whether its call was a repeat, also in eager mode.",
        test="system/flow/test_unique.py::test_a_repeat_gets_the_first_calls_result_by_every_route",
    ),
    Patch(
        targets=["celery.canvas:group.apply"],
        how=patching.wrap,
        use=".task.groups:apply_group",
        when=conditions.canvas_to_run,
        reason="Checks all the members of an eager group before the first one runs.",
        test="task/test_groups.py::test_an_eager_group_with_a_bad_member_runs_no_member",
    ),
    Patch(
        targets=["celery.canvas:_chord.run"],
        how=patching.wrap,
        use=".task.groups:run_chord",
        when=conditions.chord_to_run,
        reason="Checks a chord before it is sent, and tells its body which keys of the results to hide.",
        test="system/contracts/test_secrets.py::test_redis_refuses_only_a_chord_whose_header_is_nested",
    ),
    Patch(
        targets=["celery.app.task:Task.replace"],
        how=patching.wrap,
        use=".task.embedded_signatures:replace",
        when=conditions.task_request,
        reason="A replacement's result becomes the replaced task's, so it must hide the same keys.",
        test=_SECRETS,
    ),
    Patch(
        targets=["celery.app.task:Task.apply"],
        how=patching.wrap,
        use=".task.eager_checks:apply_task",
        when=conditions.owner,
        reason="Checks an eager call as a send would, and redacts its result, which no result backend sees.",
        test="task/test_execution.py::test_eager_steps_get_real_results_and_nobody_else_does",
    ),
    Patch(
        targets=["celery.canvas:_chain.apply", "celery.canvas:_chord.apply"],
        how=patching.wrap,
        use=".task.eager_checks:apply_canvas",
        when=conditions.canvas_to_run,
        reason="Checks the later steps before the first runs, and redacts results only once those have run.",
        test="task/test_execution.py::test_eager_steps_get_real_results_and_nobody_else_does",
    ),
    Patch(
        targets=["celery.canvas:_basemap.apply_async"],
        how=patching.wrap,
        use=".task.eager_checks:apply_map_async",
        when=conditions.owner,
        reason="Checks the items of an eager map before Celery serializes them, as a real send does.",
        test="task/test_eager_parity.py::test_eager_mode_and_a_real_send_agree",
    ),
    Patch(
        targets=["celery.app.base:pydantic_wrapper"],
        how=patching.convert_returned_model,
        use=".task.instances:dump_result",
        when=conditions.app,
        reason="Celery's own dump of a returned model would give the next step asterisks for its secrets.",
        test="contrib/test_typed_tasks.py::test_handlers_and_chain_steps_get_the_real_secrets_and_nobody_else_does",
    ),
    Patch(
        targets=["celery.app.task:Task.start_strategy"],
        how=patching.wrap,
        use=".task.worker:start_strategy",
        when=conditions.owner,
        reason="Checks a worker's contracts as it starts, and defers messages of a version that it lacks.",
        test="system/contracts/test_deploys.py::test_a_newer_version_waits_for_a_worker_that_has_it",
    ),
    Patch(
        targets=["celery.app.registry:TaskRegistry.__missing__"],
        how=patching.wrap,
        use=".task.previous_names:task_or_missing",
        when=conditions.task_registry,
        reason="Lets a signature, an errback or a map find a task by one of its previous_names.",
        test="system/contracts/test_renaming.py::test_all_that_was_sent_under_the_old_name_runs_as_the_new_task",
    ),
    Patch(
        targets=["celery.canvas:Signature.__call__"],
        how=patching.wrap,
        use=".task.execution:call_signature",
        when=conditions.signature_with_headers,
        reason="Migrates the arguments of an errback that Celery calls directly, without a message.",
        test="system/contracts/test_deploys.py::test_every_canvas_written_by_old_code_runs_on_code_two_versions_later",
    ),
    Patch(
        targets=[
            "celery.app.task:Context.contract_encrypted",
            "celery.app.task:Context.contract_key_ids",
            "celery.app.task:Context.contract_original",
            "celery.app.task:Context.workhorse_attempt",
            "celery.app.task:Context.workhorse_mapping",
            "celery.app.task:Context.workhorse_measured",
            "celery.app.task:Context.workhorse_redacted",
        ],
        how=patching.assign,
        use=None,
        when="Only this package uses these names.",
        reason="Celery counts any field of a request that Context lacks as a header, and a retry sends it.",
        test="upstream/test_contract_internals.py::test_reserved_fields_are_no_headers",
    ),
    Patch(
        targets=["celery.signals:worker_init"],
        how=patching.connect,
        use=".task.size_limits:limit_results",
        when=conditions.sender,
        reason="Applies workhorse_max_result_bytes to tasks that have no contract.",
        test="system/contracts/test_values.py::test_the_result_setting_covers_plain_tasks",
    ),
    Patch(
        targets=["celery.signals:task_prerun"],
        how=patching.connect,
        use=".task:before_any_task",
        when=conditions.task_request,
        reason="Passes a task's sensitive result keys on to the tasks that will get its result.",
        test=_SECRETS,
    ),
    Patch(
        targets=["celery.worker.request:Request.__init__"],
        how=patching.after_init,
        use=".task.redacted_output:redact_request",
        when=conditions.incoming_request,
        reason="Redacts the arguments in a worker's log lines and events, if the producer has not.",
        test="system/contracts/test_secrets.py::test_on_redis_only_a_producer_without_the_task_shows_the_secret",
    ),
    Patch(
        targets=["celery.worker.request:Request.info"],
        how=patching.wrap,
        use=".task.redacted_output:request_info",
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
        use=".task.redacted_output:signature_repr",
        when=conditions.signature_to_show,
        reason="Redacts the repr of a signature.",
        test="task/test_enqueue.py::test_no_form_of_schedule_shows_a_secret_or_shadows_another",
    ),
    Patch(
        targets=["celery.backends.base:Backend.store_result"],
        how=patching.wrap_with_overrides,
        use=".task.redacted_output:store_result",
        when=conditions.stored_result,
        reason="Redacts a result and its extended arguments before any result backend stores them.",
        test="system/contracts/test_secrets.py::test_a_lookup_gives_the_result_without_its_sensitive_keys",
    ),
    Patch(
        targets=["celery.app.trace:saferepr"],
        how=patching.wrap,
        use=".task.redacted_output:result_repr",
        when=conditions.running_task,
        reason="Redacts the result in a task's success log line and its task-succeeded event.",
        test=_SECRETS,
    ),
    Patch(
        targets=["celery.concurrency.base:logger", "celery.worker.consumer.consumer:logger"],
        how=patching.add_log_filter,
        use=".upstream.observers:remove_message_dump",
        when=conditions.logged_message,
        reason="The pool's debug line, and the errors about unknown or invalid messages, print whole bodies.",
        test="upstream/test_contract_internals.py::test_no_log_line_dumps_a_message",
    ),
    Patch(
        targets=["celery.beat:Scheduler.apply_async"],
        how=patching.wrap,
        use=".task.beat:send_scheduled_task",
        when=conditions.owner,
        reason="A schedule that is stored outside the code may have been written for an older version.",
        test="system/contracts/test_beat.py::test_django_celery_beat_migrates_what_it_can_tell_and_refuses_the_rest",
    ),
    Patch(
        targets=["celery.app.base:Celery.add_periodic_task"],
        how=patching.wrap,
        use=".task.beat:add_periodic_task",
        when=conditions.periodic_task,
        reason="Celery names a schedule by its repr, so two that differ only in a secret would become one.",
        test="task/test_enqueue.py::test_periodic_tasks_that_differ_only_in_a_secret_stay_apart",
    ),
    Patch(
        targets=["celery.app.utils:Settings.table"],
        how=patching.wrap,
        use=".task.beat:settings_table",
        when=conditions.settings,
        reason="Hides the arguments of schedules in `inspect conf` and `celery report`.",
        test="task/test_enqueue.py::test_no_form_of_schedule_shows_a_secret_or_shadows_another",
    ),
    Patch(
        targets=["celery.beat:ScheduleEntry.__repr__"],
        how=patching.wrap_with_overrides,
        use=".task.beat:entry_repr",
        when=conditions.schedule_entry,
        reason="Hides the arguments of schedules in beat's log.",
        test=_SECRETS,
    ),
    Patch(
        targets=["celery.signals:beat_init"],
        how=patching.connect,
        use=".task.beat:sync_at_start",
        when=conditions.sender,
        reason="Stores the app's contracts as beat starts, and logs any conflict then.",
        test="task/test_beat.py::test_beat_stores_the_contracts_as_it_starts",
    ),
    *ENCRYPTION,
]

_PRODUCERS = Patch(
    targets=["celery.app.base:Celery.producer_or_acquire"],
    how=patching.wrap,
    use=".upstream.producers:borrow_producer",
    when=conditions.workhorse_broker,
    reason="Ten enqueues that wait in their transactions would empty Kombu's pool, and stop all others. "
    "That pool also binds its producer to a connection again for each publish.",
    test="contrib/test_waiting_enqueues.py::test_enqueues_that_wait_in_their_transactions_hold_up_no_other",
)

# Applied when Celery or Kombu first meets a workhorse:// URL.
BROKER = [
    _PRODUCERS,
    Patch(
        targets=["kombu.transport:TRANSPORT_ALIASES"],
        how=patching.by_entry_point,
        use=None,
        when="It only adds the scheme workhorse://.",
        reason="Kombu has no entry point for transports.",
        test="upstream/test_broker_internals.py::test_the_url_alone_is_enough_and_costs_other_apps_nothing",
    ),
    Patch(
        targets=["kombu.connection:urlparse"],
        how=patching.by_entry_point,
        use=None,
        when="Any other URL than workhorse:// is passed on unchanged.",
        reason="Python's URL parser refuses a password that has [ or ], and quotes it in its error.",
        test="db/test_url.py::test_a_password_with_brackets_is_taken_and_never_shown",
    ),
    Patch(
        targets=[
            "celery.worker.consumer:Mingle.compatible_transports",
            "celery.worker.consumer:Gossip.compatible_transports",
        ],
        how=patching.add_to_set,
        use=".upstream.opt_in:DRIVER",
        when="It only adds the name of our transport.",
        reason="Mingle and gossip turn themselves off on a transport that is not on their lists.",
        test="system/broker/test_features.py::test_mingle_and_gossip_find_a_neighbour",
    ),
    Patch(
        targets=["celery.app.utils:sanitize_url", "celery.app.utils:maybe_sanitize_url"],
        how=patching.wrap,
        use=".upstream.broker_hooks:mask_url",
        when=conditions.workhorse_url,
        reason="`celery report` and `inspect conf` would show ?password=, and fail on several hosts.",
        test="upstream/test_broker_internals.py::test_no_banner_report_or_inspection_shows_the_password",
        optional=True,
    ),
    Patch(
        targets=["celery.worker.consumer:Connection.info"],
        how=patching.wrap,
        use=".upstream.broker_hooks:mask_broker_stats",
        when=conditions.consumer,
        reason="`inspect stats` shows the broker's host name, which for our transport is the whole URL.",
        test="upstream/test_broker_internals.py::test_no_banner_report_or_inspection_shows_the_password",
    ),
    Patch(
        targets=["flower.views:Broker", "flower.views.broker:Broker", "flower.api.tasks:Broker"],
        how=patching.wrap,
        use=".upstream.flower_broker:queue_counter",
        when=conditions.workhorse_url,
        reason="Flower can count the messages in a queue only on RabbitMQ and Redis.",
        test="system/faults/test_deployments.py::test_flower_sees_workers_and_tasks_and_controls_them",
        optional=True,
    ),
    Patch(
        targets=["celery.app.amqp:AMQP._create_task_sender"],
        how=patching.wrap,
        use=".upstream.shortcuts:use_quick_reprs",
        when=conditions.owner,
        reason="Celery's saferepr is slow, and repr gives the same text for short and simple arguments.",
        test="upstream/test_shortcuts.py::test_quick_reprs_save_the_calls_that_the_table_states",
        saves="at least 50 Python function calls for each publish of two simple arguments and a keyword",
    ),
    Patch(
        targets=["kombu.messaging:Producer.maybe_declare"],
        how=patching.wrap,
        use=".upstream.shortcuts:declare_once",
        when=conditions.workhorse_producer,
        reason="At each publish, Kombu copies the queue twice before it sees that it has been declared.",
        test="upstream/test_shortcuts.py::test_declaring_once_saves_the_calls_that_the_table_states",
        saves="at least 40 Python function calls for each publish",
    ),
    Patch(
        targets=["celery.concurrency.asynpool:AsynPool.register_with_event_loop"],
        how=patching.wrap,
        use=".upstream.pool_shortcuts:use_quick_pipes",
        when=conditions.workhorse_pool,
        reason="Celery spends a turn of its loop and a change of its poller on each message of a child.",
        test="upstream/test_shortcuts.py::test_quick_pipes_save_the_calls_that_the_table_states",
        saves="at least 30 Python function calls for each task on a prefork pool of two",
    ),
    Patch(
        targets=["celery.signals:worker_init"],
        how=patching.connect,
        use=".worker.consumer:adapt",
        when=_CHECKS_ITS_BROKER,
        reason="Gives a worker on our broker the consumer that knows leases, deferral and dead letters.",
        test="system/broker/test_dead_letters.py::test_a_task_that_fails_for_good_is_kept",
    ),
    *(
        Patch(
            targets=[f"celery.backends.base:Backend.{name}"],
            how=patching.wrap,
            use=f".worker.reports:{name}",
            when=conditions.task_ending,
            reason="Makes what Celery reports of an outcome a part of the task's one ending, and passes a "
            "failure on to all that waits for it.",
            test="system/endings/test_stale_workers.py::test_a_worker_that_lost_its_lease_changes_nothing",
        )
        for name in ("mark_as_done", "mark_as_failure", "mark_as_retry", "mark_as_revoked")
    ),
    Patch(
        targets=["celery.backends.base:Backend.store_result"],
        how=patching.wrap_with_overrides,
        use=".worker.reports:store_progress",
        when=conditions.claimed_task,
        reason="A worker that has lost its claim must not change a task's state in another backend.",
        test="system/endings/test_stale_workers.py::test_a_worker_that_lost_its_lease_changes_nothing",
    ),
    Patch(
        targets=["celery.backends.base:Backend.chord_error_from_stack"],
        how=patching.wrap,
        use=".results.propagation:fail_chord_body",
        when=conditions.task_ending,
        reason="Celery fails a chord's body, but not the tasks inside it, nor a chord around it.",
        test="system/endings/test_canvases.py::test_a_failed_chord_fails_the_chord_around_it",
    ),
    Patch(
        targets=["celery.backends.base:Backend.on_chord_part_return"],
        how=patching.wrap_with_overrides,
        use=".worker.reports:on_chord_part_return",
        when=conditions.task_ending,
        reason="A chord that another backend counts must send its body at once, and not with our ending.",
        test="system/endings/test_canvases.py::test_every_generated_canvas_ends_on_another_backend",
    ),
    Patch(
        targets=["celery.canvas:group.apply_async"],
        how=patching.wrap,
        use=".upstream.chains:continue_after_group",
        when=conditions.owner,
        reason="After a chord whose body is a group, Celery runs the rest of the chain once for each member.",
        test="system/endings/test_canvases.py::test_each_task_of_a_chain_of_three_groups_runs_once",
    ),
    Patch(
        targets=["celery.app.task:Task.retry", "celery.app.task:Task.replace"],
        how=patching.wrap,
        use=".worker.reports:send_with_ending",
        when=conditions.claimed_task,
        reason="A retry or a replacement is enqueued with the ending of its attempt, and so exactly once.",
        test="system/endings/test_stale_workers.py::test_a_worker_that_lost_its_lease_changes_nothing",
    ),
    Patch(
        targets=["celery.signals:worker_ready"],
        how=patching.connect,
        use=".plugin:start_housekeeping",
        when=_CHECKS_ITS_BROKER,
        reason="Prunes expired results and dead letters without beat.",
        test="system/broker/test_housekeeping.py::test_a_worker_prunes_from_its_start_until_its_shutdown",
    ),
    Patch(
        targets=["celery.signals:worker_shutdown"],
        how=patching.connect,
        use=".plugin:stop_housekeeping",
        when=_ONLY_OUR_STATE,
        reason="Stops the thread that prunes.",
        test="system/broker/test_housekeeping.py::test_a_worker_prunes_from_its_start_until_its_shutdown",
    ),
    Patch(
        # Not worker_init: with another broker, the plugin is loaded only after that signal.
        targets=["celery.signals:worker_process_init", "celery.signals:worker_ready"],
        how=patching.connect,
        use=".plugin:wait_out_outages",
        when=_ONLY_OUR_STATE,
        reason="A worker waits for the database through an outage, where a producer gets an error.",
        test="system/faults/test_outages.py::test_an_outage_of_many_leases_turns_no_finished_task_into_a_failure",
    ),
    Patch(
        targets=[
            "celery.signals:worker_ready",
            "celery.signals:worker_shutting_down",
            "celery.signals:worker_shutdown",
        ],
        how=patching.connect,
        use=".plugin:note_whether_stopping",
        when=_ONLY_OUR_STATE,
        reason="A worker that is shutting down gives up waiting for the database.",
        test="system/faults/test_outages.py::test_a_warm_shutdown_during_an_outage_ends_and_the_task_comes_again",
    ),
]

# Applied by the first publish_on, and when Django loads celery_workhorse.contrib.django.
TRANSACTIONS = [
    Patch(
        targets=["kombu.messaging:Producer.publish"],
        how=patching.wrap,
        use=".upstream.transactions:refuse_other_brokers",
        when=conditions.caller_transaction_possible,
        reason="A task for another broker cannot join the transaction, and must not leave it unnoticed.",
        test="contrib/test_transactions.py::test_redis_is_refused_rather_than_published_to",
    ),
    Patch(
        targets=["celery.app.task:Task.retry", "celery.app.task:Task.replace"],
        how=patching.wrap,
        use=".upstream.transactions:outside_the_transaction",
        when=conditions.caller_transaction_possible,
        reason="Both publish and then raise, which rolls the transaction back and would lose the task.",
        test="contrib/test_transactions.py::test_a_task_that_rolls_back_around_its_own_follow_up_still_ends",
    ),
    _PRODUCERS,
]

# Applied when a gevent or eventlet worker starts on our broker.
GREEN_WORKER = [
    Patch(
        targets=["kombu.utils.functional:sleep"],
        how=patching.assign,
        use="time:sleep",
        when="Only a worker on our broker applies it, and its pool has already replaced time.sleep.",
        reason="Celery 5.5 imports Kombu before it patches `time`, so a reconnect would stop every greenlet.",
        test="system/faults/test_outages.py::test_a_green_workers_remote_control_outlives_a_refused_reconnect",
    ),
]

ALL = list({id(patch): patch for patch in (*CONTRACTS, *BROKER, *TRANSACTIONS, *GREEN_WORKER)}.values())

_applied: set[int] = set()
_lock = threading.RLock()


def install(patches: list[Patch]) -> None:
    """Apply one of the lists above, unless that has been done."""
    with _lock:
        for patch in patches:
            if id(patch) not in _applied:
                _applied.add(id(patch))
                patch.apply()
