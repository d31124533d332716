"""The patches for the broker and the result backend. The first use of a ``workhorse://`` URL applies them."""

import time

from celery_workhorse.patches import broker_hooks, chains, conditions, flower_broker, patching, producers
from celery_workhorse.patches.patching import Patch
from celery_workhorse.results import revokes
from celery_workhorse.upstream import opt_in
from celery_workhorse.worker import consumer, lifecycle, reports

_CHECKS_ITS_BROKER = "The function itself returns at once unless the worker has our broker or result backend."
_ONLY_OUR_STATE = "It changes only this package's own threads and database connections."


def _sleep(seconds: float) -> None:
    """Looks the function up at each call, because gevent and eventlet replace it."""
    time.sleep(seconds)


PATCHES = [
    producers.PATCH,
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
        targets=["celery.bin.worker:worker", "celery.bin.beat:beat"],
        how=patching.by_entry_point,
        use=None,
        when="It only adds the option --probe, which does nothing unless it is given.",
        reason="Celery's own way to add an option, user_options, takes a line in each app.",
        test="system/probes/test_probes.py::test_an_app_with_only_the_url_is_ready_from_consuming_until_sigterm",
    ),
    Patch(
        targets=[
            "celery.worker.consumer:Mingle.compatible_transports",
            "celery.worker.consumer:Gossip.compatible_transports",
        ],
        how=patching.add_to_set,
        use=opt_in.DRIVER,
        when="It only adds the name of our transport.",
        reason="Mingle and gossip turn themselves off on a transport that is not on their lists.",
        test="system/broker/test_features.py::test_mingle_and_gossip_find_a_neighbour",
    ),
    Patch(
        targets=["celery.app.utils:sanitize_url", "celery.app.utils:maybe_sanitize_url"],
        how=patching.wrap,
        use=broker_hooks.mask_url,
        when=conditions.workhorse_url,
        reason="`celery report` and `inspect conf` would show ?password=, and fail on several hosts.",
        test="upstream/test_broker_internals.py::test_no_banner_report_or_inspection_shows_the_password",
        optional=True,
    ),
    Patch(
        targets=["celery.worker.consumer:Connection.info"],
        how=patching.wrap,
        use=broker_hooks.mask_broker_stats,
        when=conditions.consumer,
        reason="`inspect stats` shows the broker's host name, which for our transport is the whole URL.",
        test="upstream/test_broker_internals.py::test_no_banner_report_or_inspection_shows_the_password",
    ),
    Patch(
        targets=["flower.views:Broker", "flower.views.broker:Broker", "flower.api.tasks:Broker"],
        how=patching.wrap,
        use=flower_broker.queue_counter,
        when=conditions.workhorse_url,
        reason="Flower can count the messages in a queue only on RabbitMQ and Redis.",
        test="system/faults/test_deployments.py::test_flower_sees_workers_and_tasks_and_controls_them",
        optional=True,
    ),
    Patch(
        targets=["celery.signals:worker_init"],
        how=patching.connect,
        use=consumer.adapt,
        when=_CHECKS_ITS_BROKER,
        reason="Gives a worker on our broker the consumer that knows leases, deferral and dead letters.",
        test="system/broker/test_dead_letters.py::test_a_task_that_fails_for_good_is_kept",
    ),
    Patch(
        targets=["celery.canvas:group.apply_async"],
        how=patching.wrap,
        use=chains.continue_after_group,
        when=conditions.owner,
        reason="After a chord whose body is a group, Celery runs the rest of the chain once for each member.",
        test="system/endings/test_canvases.py::test_each_task_of_a_chain_of_three_groups_runs_once",
    ),
    Patch(
        targets=["celery.app.task:Task.retry", "celery.app.task:Task.replace"],
        how=patching.wrap,
        use=reports.send_with_ending,
        when=conditions.claimed_task,
        reason="A retry or a replacement is enqueued with the ending of its attempt, and so exactly once.",
        test="system/endings/test_stale_workers.py::test_a_worker_that_lost_its_lease_changes_nothing",
    ),
    Patch(
        targets=["celery.app.task:Task.retry"],
        how=patching.wrap,
        use=reports.retry_from_checkpoint,
        when=conditions.claimed_task,
        reason="A retry starts from the task's last checkpoint, and not from the call that its attempt got.",
        test="system/long_tasks/test_checkpoints.py::test_a_retry_and_a_redrive_start_from_the_last_checkpoint",
    ),
    Patch(
        targets=["celery.worker.control:_revoke"],
        how=patching.wrap,
        use=revokes.revoke,
        when=conditions.workhorse_backend,
        reason="Each worker would read and write the result of each revoked id, and take no task meanwhile.",
        test="system/broker/test_growth.py::test_a_revoke_of_many_ids_takes_a_few_transactions",
    ),
    Patch(
        targets=["celery.signals:worker_ready"],
        how=patching.connect,
        use=lifecycle.on_ready,
        when=_CHECKS_ITS_BROKER,
        reason="Prunes expired results and dead letters without beat.",
        test="system/broker/test_housekeeping.py::test_a_worker_prunes_from_its_start_until_its_shutdown",
    ),
    Patch(
        targets=["celery.signals:worker_process_init"],
        how=patching.connect,
        use=lifecycle.on_process_start,
        when=_ONLY_OUR_STATE,
        reason="A worker's child waits for the database through an outage, where a producer gets an error.",
        test="system/faults/test_outages.py::test_an_outage_of_many_leases_turns_no_finished_task_into_a_failure",
    ),
    Patch(
        targets=["celery.signals:worker_shutting_down", "celery.signals:worker_shutdown"],
        how=patching.connect,
        use=lifecycle.on_shutdown,
        when=_ONLY_OUR_STATE,
        reason="A worker that is shutting down gives up waiting for the database, and stops pruning.",
        test="system/faults/test_outages.py::test_a_warm_shutdown_during_an_outage_ends_and_the_task_comes_again",
    ),
    Patch(
        targets=["kombu.utils.functional:sleep"],
        how=patching.assign,
        use=_sleep,
        when="It calls time.sleep, as Kombu does.",
        reason="Celery 5.5 imports Kombu before it patches `time`, so a reconnect would stop every greenlet.",
        test="system/faults/test_outages.py::test_a_green_workers_remote_control_outlives_a_refused_reconnect",
    ),
]

patching.install(PATCHES)
