"""The patches for contracts, redaction and encryption. Any import from ``task`` applies them."""

from typing import Any

from celery_workhorse.patches import async_tasks, conditions, patching, redaction
from celery_workhorse.patches.patching import Patch
from celery_workhorse.task import (
    awaiting,
    base,
    beat,
    call_secrets,
    call_shapes,
    checkpoints,
    chord_encryption,
    decorator,
    decryption,
    eager,
    eager_checks,
    embedded_signatures,
    execution,
    groups,
    instances,
    previous_names,
    sending,
    size_limits,
    strategies,
    tag_options,
    worker,
)
from celery_workhorse.upstream import canvas, results

_SECRETS = "system/contracts/test_secrets.py::test_no_observer_sees_the_secret_that_every_handler_gets"
_CANARY = "system/encryption/test_canary.py::test_{}_holds_the_secret_only_when_encryption_is_off"


def _before_any_task(task: Any, **_: Any) -> None:
    request = task.request
    if request.is_eager:
        eager.start(task, request)
    call_secrets.note_secrets(task, request)
    if request.chain or request.callbacks or request.errbacks or request.chord is not None:
        embedded_signatures.prepare_follow_ups(task, request)


def _build_tracer(original: Any, name: str, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    awaiting.prepare(task)
    if not kwargs.get("eager"):
        decryption.decrypt_before_start(task)
    size_limits.limit_result(task)
    return original(name, task, *args, **kwargs)


PATCHES = [
    Patch(
        targets=["celery.app.task:Task.__init_subclass__"],
        how=patching.after_subclassing,
        use=base.refuse_contract_without_base,
        when=conditions.class_with_contract,
        reason="Celery takes any task option, so ours would be ignored on another base class.",
        test="task/test_execution.py::test_a_contract_on_another_base_class_or_of_another_type_is_refused",
    ),
    Patch(
        targets=["celery.app.task:Task.bind"],
        how=patching.after_class_method,
        use=decorator.bind_annotated,
        when=conditions.class_with_contract,
        reason="task_annotations can give a task a contract, but not a base class.",
        test="task/test_decorator.py::test_an_annotation_gives_any_task_a_contract",
    ),
    *async_tasks.PATCHES,
    Patch(
        targets=["celery.app.task:Task.bind"],
        how=patching.after_class_method,
        use=tag_options.check_class,
        when=conditions.class_with_tags,
        reason="Refuses a tag that names no argument, or a sensitive one, where its task is defined.",
        test="task/test_tags.py::test_a_bad_option_is_refused_where_its_task_is_defined",
    ),
    Patch(
        targets=["celery.app.amqp:AMQP._create_task_sender"],
        how=patching.wrap_task_sender,
        use=sending.send,
        when=conditions.outgoing_message,
        reason="Checks each outgoing task and writes its contract headers. Every route passes here, and "
        "Celery swallows what a before_task_publish receiver raises.",
        test="task/test_enqueue.py::test_every_route_refuses_a_bad_payload_and_enqueues_nothing",
    ),
    Patch(
        targets=["celery.canvas:group.apply_async"],
        how=patching.wrap,
        use=groups.apply_group_async,
        when=conditions.canvas_to_run,
        reason="Enqueues all the members of a group or none.",
        test="task/test_enqueue.py::test_a_plain_group_is_written_in_one_transaction",
    ),
    Patch(
        targets=["celery.result:AsyncResult.__init__"],
        how=patching.after_init,
        use=results.point_at_first_call,
        when=conditions.result_of_repeated_call,
        reason="A repeat of a unique task returns the first call's result. Wrapping send_task would miss a "
        "program's first call, inside which this package is loaded.",
        test="system/flow/test_unique.py::test_a_repeat_gets_the_first_calls_result_by_every_route",
    ),
    Patch(
        targets=["celery.result:AsyncResult.duplicate"],
        how=patching.assign,
        use=results.NOT_A_REPEAT,
        when="Celery has no such attribute.",
        reason="Any result can be asked whether its call was a repeat, also in eager mode.",
        test="system/flow/test_unique.py::test_a_repeat_gets_the_first_calls_result_by_every_route",
    ),
    Patch(
        targets=["celery.result:ResultSet.join_native"],
        how=patching.wrap,
        use=results.join_with_repeats,
        when=conditions.results_with_repeats,
        reason="Repeats share their first call's id, and Celery would give the value to only one of them.",
        test="system/flow/test_unique_senders.py::test_the_repeats_in_a_group_have_the_first_calls_result",
    ),
    Patch(
        targets=["celery.canvas:_maybe_group"],
        how=patching.wrap,
        use=canvas.keep_generators_name,
        when="It only gives a generator of Celery's the name of the one that it reads.",
        reason="A chord sends the members of a generator function as they come, as a group does.",
        test="task/test_enqueue.py::test_a_chord_sends_the_members_of_a_generator_function_as_they_come",
    ),
    Patch(
        targets=["celery.app.task:Task.checkpoint"],
        how=patching.assign,
        use=checkpoints.checkpoint,
        when="Celery has no such attribute.",
        reason="A task on any base class can save a checkpoint.",
        test="system/long_tasks/test_checkpoints.py::test_a_deploy_interrupts_a_task_and_the_next_worker_goes_on",
    ),
    Patch(
        targets=["celery.app.task:Task.stopping"],
        how=patching.assign,
        use=checkpoints.StoppingAttribute(),
        when="Celery has no such attribute.",
        reason="A task on any base class can ask whether it is to stop.",
        test="system/long_tasks/test_stopping.py::test_a_task_sees_a_cancel_and_a_shutdown_without_remote_control",
    ),
    Patch(
        targets=["celery.canvas:group.apply"],
        how=patching.wrap,
        use=groups.apply_group,
        when=conditions.canvas_to_run,
        reason="Checks all the members of an eager group before the first one runs.",
        test="task/test_groups.py::test_an_eager_group_with_a_bad_member_runs_no_member",
    ),
    Patch(
        targets=["celery.canvas:_chord.run"],
        how=patching.wrap,
        use=groups.run_chord,
        when=conditions.chord_to_run,
        reason="Checks a chord before it is sent, and tells its body which keys of the results to hide.",
        test="system/contracts/test_secrets.py::test_redis_refuses_only_a_chord_whose_header_is_nested",
    ),
    Patch(
        targets=["celery.app.task:Task.apply_async"],
        how=patching.wrap,
        use=call_shapes.send_unchecked,
        when=conditions.step_with_shape,
        reason="A worker must send a step of another release's canvas, even if its function differs.",
        test="system/operators/test_other_releases.py::"
        "test_a_new_optional_argument_waits_on_every_route_for_a_worker_that_takes_it",
    ),
    Patch(
        targets=["celery.app.task:Task.replace"],
        how=patching.wrap,
        use=embedded_signatures.replace,
        when=conditions.task_request,
        reason="A replacement's result becomes the replaced task's, so it must hide the same keys.",
        test=_SECRETS,
    ),
    Patch(
        targets=["celery.app.task:Task.apply"],
        how=patching.wrap,
        use=eager_checks.apply_task,
        when=conditions.owner,
        reason="Checks an eager call as a send would, and redacts its result, which no result backend sees.",
        test="task/test_execution.py::test_eager_steps_get_real_results_and_nobody_else_does",
    ),
    Patch(
        targets=["celery.canvas:_chain.apply", "celery.canvas:_chord.apply"],
        how=patching.wrap,
        use=eager_checks.apply_canvas,
        when=conditions.canvas_to_run,
        reason="Checks the later steps before the first runs, and redacts results only once those have run.",
        test="task/test_execution.py::test_eager_steps_get_real_results_and_nobody_else_does",
    ),
    Patch(
        targets=["celery.canvas:_basemap.apply_async"],
        how=patching.wrap,
        use=eager_checks.apply_map_async,
        when=conditions.owner,
        reason="Checks the items of an eager map before Celery serializes them, as a real send does.",
        test="task/test_eager_parity.py::test_eager_mode_and_a_real_send_agree",
    ),
    Patch(
        targets=["celery.app.base:pydantic_wrapper"],
        how=patching.convert_returned_model,
        use=instances.dump_result,
        when=conditions.app,
        reason="Celery parses only bare models, and its dump of a result gives the next step asterisks.",
        test="contrib/test_typed_tasks.py::test_handlers_and_chain_steps_get_the_real_secrets_and_nobody_else_does",
    ),
    Patch(
        targets=["celery.worker.consumer.consumer:Consumer.update_strategies"],
        how=patching.wrap,
        use=worker.update_strategies,
        when=conditions.owner,
        reason="Checks a worker's contracts as it starts, and defers messages of a version that it lacks.",
        test="system/contracts/test_deploys.py::test_a_newer_version_waits_for_a_worker_that_has_it",
    ),
    Patch(
        targets=["celery.worker.strategy:create_request_cls"],
        how=patching.wrap,
        use=strategies.note_default_strategy,
        when=conditions.traced_task,
        reason="Shows whether a task's own strategy builds on the default one, which migrations need. "
        "Gives the requests of `async def` tasks their time limits, and a way to end them.",
        test="task/test_strategies.py::test_a_strategy_that_builds_on_the_default_is_accepted",
    ),
    Patch(
        targets=["celery.app.registry:TaskRegistry.__missing__"],
        how=patching.wrap,
        use=previous_names.task_or_missing,
        when=conditions.task_registry,
        reason="Lets a signature, an errback or a map find a task by one of its previous_names.",
        test="system/contracts/test_renaming.py::test_all_that_was_sent_under_the_old_name_runs_as_the_new_task",
    ),
    Patch(
        targets=["celery.canvas:Signature.__call__"],
        how=patching.wrap,
        use=execution.call_signature,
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
            "celery.app.task:Context.workhorse_call",
            "celery.app.task:Context.workhorse_control",
            "celery.app.task:Context.workhorse_mapping",
            "celery.app.task:Context.workhorse_measured",
            "celery.app.task:Context.workhorse_parameters",
            "celery.app.task:Context.workhorse_redacted",
            "celery.app.task:Context.workhorse_reprs",
            "celery.app.task:Context.workhorse_tags",
        ],
        how=patching.assign,
        use=None,
        when="Only this package uses these names.",
        reason="Celery counts any field of a request that Context lacks as a header, and a retry sends it.",
        test="upstream/test_contract_internals.py::test_reserved_fields_are_no_headers",
    ),
    Patch(
        targets=["celery.signals:task_prerun"],
        how=patching.connect,
        use=_before_any_task,
        when=conditions.task_request,
        reason="Notes a call's secrets before its task can change its arguments, and passes the sensitive "
        "keys of its result on to the tasks that will get that.",
        test=_SECRETS,
    ),
    *redaction.PATCHES,
    Patch(
        targets=["celery.beat:Scheduler.apply_async"],
        how=patching.wrap,
        use=beat.send_scheduled_task,
        when=conditions.owner,
        reason="A schedule that is stored outside the code may have been written for an older version.",
        test="system/contracts/test_beat.py::test_django_celery_beat_migrates_what_it_can_tell_and_refuses_the_rest",
    ),
    Patch(
        targets=["celery.app.base:Celery.add_periodic_task"],
        how=patching.wrap,
        use=beat.add_periodic_task,
        when=conditions.periodic_task,
        reason="Celery names a schedule by its repr, so two that differ only in a secret would become one.",
        test="task/test_enqueue.py::test_periodic_tasks_that_differ_only_in_a_secret_stay_apart",
    ),
    Patch(
        targets=["celery.app.utils:Settings.table"],
        how=patching.wrap,
        use=beat.settings_table,
        when=conditions.settings,
        reason="Hides the arguments of schedules in `inspect conf` and `celery report`.",
        test="task/test_enqueue.py::test_no_form_of_schedule_shows_a_secret_or_shadows_another",
    ),
    Patch(
        targets=["celery.beat:ScheduleEntry.__repr__"],
        how=patching.wrap_with_overrides,
        use=beat.entry_repr,
        when=conditions.schedule_entry,
        reason="Hides the arguments of schedules in beat's log.",
        test=_SECRETS,
    ),
    Patch(
        targets=["celery.signals:beat_init"],
        how=patching.connect,
        use=beat.sync_at_start,
        when=conditions.sender,
        reason="Stores the app's contracts as beat starts, and logs any conflict then.",
        test="task/test_beat.py::test_beat_stores_the_contracts_as_it_starts",
    ),
    Patch(
        targets=["celery.app.trace:build_tracer", "celery.worker.consumer.consumer:build_tracer"],
        how=patching.wrap,
        use=_build_tracer,
        when=conditions.traced_task,
        reason="Decrypts the arguments of a task that has no contract, and limits the size of its result, "
        "in the process that runs it. Makes an `async def` task await its function.",
        test=_CANARY.format("postgresql"),
    ),
    Patch(
        targets=["celery.canvas:chunks.group"],
        how=patching.wrap,
        use=decryption.split_chunks,
        when=conditions.signature_with_headers,
        reason="The items of an embedded `chunks` go into new messages, and cannot take their ciphertexts.",
        test=_CANARY.format("postgresql"),
    ),
    Patch(
        targets=["celery.backends.base:Backend.apply_chord"],
        how=patching.wrap_with_overrides,
        use=chord_encryption.apply_chord,
        when=conditions.owner,
        reason="Encrypts the copy of a chord's body that our result backend keeps.",
        test=_CANARY.format("postgresql"),
    ),
    Patch(
        targets=["celery.backends.base:Backend.on_chord_part_return"],
        how=patching.wrap_with_overrides,
        use=chord_encryption.on_chord_part_return,
        when=conditions.owner,
        reason="Encrypts the members' real results, which Redis keeps until their chord ends.",
        test=_CANARY.format("redis"),
    ),
]

patching.install(PATCHES)
