"""Celery's consumer, taught about leases, deferral and dead letters."""

import contextlib
import ctypes
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from billiard.sharedctypes import RawArray
from celery import signals
from celery.concurrency import prefork, solo
from celery.exceptions import InvalidTaskError, NotRegistered
from celery.utils.imports import symbol_by_name
from celery.worker import consumer, state
from kombu.exceptions import ContentDisallowed, DecodeError, OperationalError

from celery_workhorse.broker.fields import fault_in_headers, fault_in_options, sound_fields
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.broker.session import Session
from celery_workhorse.broker.transport import DRIVER
from celery_workhorse.broker.worker_profile import WorkerProfile
from celery_workhorse.compression import ExpandsTooFarError
from celery_workhorse.contracts.errors import MAX_BYTES, SizeLimitError, VersionName
from celery_workhorse.contracts.headers import VERSION, version_name
from celery_workhorse.db import needs, ordering, outages, purging, schema_scripts, settings, sql_files
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost
from celery_workhorse.db.needs import Need
from celery_workhorse.encryption.keyring import ANY_KEY, Keyring
from celery_workhorse.message import TaskMessage
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.task import flow_control, previous_names
from celery_workhorse.upstream import green_control, pool_jobs, pools
from celery_workhorse.worker import dead_letters, lifecycle, other_releases, time_limits
from celery_workhorse.worker.request import TrackedRequest
from celery_workhorse.worker.time_limits import TimeLimits

logger = logging.getLogger(__name__)

# Reading the children's reports takes moments; this only bounds it if one of them has died.
_READ_SECONDS = 1.0


def adapt(sender: Any, **_: Any) -> None:
    """For ``worker_init``. Builds on the app's own consumer class, if it has one."""
    if sender.app.connection_for_read().transport.driver_type == DRIVER:
        # Read before the pool forks: by a child's first task, pip may have replaced the SQL files.
        schema_scripts.migrations()
        sql_files.revision()
        sender.wait_for_soft_shutdown = functools.partial(
            _shut_down_softly, sender, sender.wait_for_soft_shutdown
        )
        base = symbol_by_name(sender.consumer_cls)
        sender.consumer_cls = type(
            base.__name__, (Consumer,) if issubclass(Consumer, base) else (Consumer, base), {}
        )


def _shut_down_softly(worker: Any, wait: Callable[[], None]) -> None:
    """Celery sleeps through a soft shutdown, and then cancels even the tasks that have ended meanwhile."""
    outages.set_stopping(True)
    pools.read_reports(worker.pool, _READ_SECONDS)
    wait()
    pools.read_reports(worker.pool, _READ_SECONDS)


def _join_worker(stopping: Any, clocks: Any) -> None:
    """In each child. A spawned one has inherited nothing."""
    lifecycle.on_process_start()
    outages.use_stopping_flag(stopping)
    time_limits.share_clocks(clocks)


class Consumer(consumer.Consumer):
    class Blueprint(consumer.Consumer.Blueprint):
        def info(self, parent: Any) -> Any:
            # `inspect stats` replies with the transport options, and get_password is not JSON.
            info = super().info(parent)
            if isinstance(broker := info.get("broker"), dict):
                options = broker["transport_options"].items()
                broker["transport_options"] = {name: value for name, value in options if not callable(value)}
            return info

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._sessions: list[Session] = []
        self._started_at = time.monotonic()
        super().__init__(*args, **kwargs)
        # They are read here, so that a bad one stops the worker before it has claimed anything.
        self._defer_seconds = settings.defer_seconds(self.app.conf)
        self.dead_letter_days = settings.dead_letter_days(self.app.conf)
        self.history = settings.history(self.app.conf)
        self.release = settings.release(self.app.conf)
        self.runs_on_loop = isinstance(self.pool, solo.TaskPool)
        self.forks = isinstance(self.pool, prefork.TaskPool)
        self.time_limits = TimeLimits(self.timer, forks=self.forks)
        stopping = RawArray(ctypes.c_byte, 1) if self.forks else bytearray(1)
        outages.use_stopping_flag(stopping)
        if self.forks:
            pool_jobs.before_each_child(
                self.pool, functools.partial(_join_worker, stopping, self.time_limits.numbers)
            )
        green_control.keep_listening(self)

    @property
    def _concurrency(self) -> int:
        # Celery 5.5's gevent pool counts only its busy greenlets, so a reconnect would shrink the prefetch.
        return int(self.pool.limit if self.pool.is_green else self.pool.num_processes)

    def _count_processes(self) -> int:
        autoscaler = getattr(self.controller, "autoscaler", None)
        return int(autoscaler.max_concurrency) if autoscaler else self._concurrency

    @property
    def max_prefetch_count(self) -> int:
        return int(self._concurrency * self.prefetch_multiplier)

    def connect(self) -> Any:
        connection = super().connect()
        session: Session = connection.connection
        tasks = {**previous_names.renamed_tasks(self.app), **self.app.tasks}
        key_ids = Keyring.of(self.app).ids
        session.profile = WorkerProfile(
            hostname=self.hostname,
            tasks={name: _versions_of(task) for name, task in tasks.items()},
            needs_met=frozenset(need for name, task in tasks.items() for need in _needs_met_by(name, task))
            | frozenset(map(needs.key, [*key_ids, ANY_KEY] if key_ids else ())),
            key_ids=key_ids,
            release=self.release,
            defer_seconds=self._defer_seconds,
            concurrency=self._concurrency,
            one_at_a_time=self.runs_on_loop,
            count_unfinished=lambda: len(state.reserved_requests),
            limits=flow_control.limits_of(self.app),
            started_at=self._started_at,
            count_processes=self._count_processes,
            on_poison_message=lambda message: dead_letters.fail_poison_message(
                self, message, message.row.losses
            ),
            on_revoked=lambda message: state.revoked.add(_id_of(message)),
            on_blocked=lambda message: dead_letters.end_blocked(self, message),
        )
        if not self._sessions:
            # Commands for an earlier worker of this name, such as a shutdown, are not for this one.
            mailbox = self.app.control.mailbox.get_queue(self.hostname).name
            purging.delete_other_messages(session.database, mailbox)
            other_releases.record_parameters(session.database, self.app)
            other_releases.record_previous_names(session.database, self.app)
            ordering.record(session.database, flow_control.ordered_tasks_of(self.app))
        self._sessions = [old for old in self._sessions if old.lease and not old.lease.over] + [session]
        self.time_limits.restart_timer()
        return connection

    def ensure_connected(self, conn: Any) -> Any:
        try:
            return super().ensure_connected(conn)
        except OperationalError:
            state.maybe_shutdown()
            raise

    def on_close(self) -> None:
        """Celery forgets its prefetched tasks here, at a lost connection and at shutdown."""
        running = [request.message for request in pools.unstoppable_requests(self.pool)]
        with pools.keeping_running_jobs(self.pool):
            super().on_close()
        for session in self._sessions[-1:]:
            session.stop_claiming(running)
        self.time_limits.restart_timer()

    def on_refused_login(self) -> None:
        """A task could not start, so any other that this worker claimed would not either."""
        for session in self._sessions[-1:]:
            session.start_over(ConnectionLost("PostgreSQL has refused to let a task's process log in."))

    def start(self) -> None:
        try:
            super().start()
        except Exception as error:
            # The worker exits. If one of its messages is the cause, that must not go on for ever.
            for session in self._sessions:
                if session.lease and not isinstance(error, (*self.connection_errors, OperationalError)):
                    session.lease.has_crashed = True
            raise

    def stop(self) -> None:
        # Celery sends no signal for a shutdown by remote control until the running tasks have ended.
        outages.set_stopping(True)
        super().stop()

    def shutdown(self) -> None:
        super().shutdown()
        for session in self._sessions:
            if session.lease:
                session.lease.end()

    def call_soon(self, p: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Celery moves acks to the loop's thread. Ours are safe on any, and the loop may be busy or gone.
        if isinstance(getattr(p, "__self__", None), Message):
            return p(*args, **kwargs)
        return super().call_soon(p, *args, **kwargs)

    call_soon_ack = call_soon

    def update_strategies(self) -> None:
        requests = {task: task.Request for task in self.app.tasks.values()}
        own = {task for task in requests if "Request" in vars(task)}
        for task, base in requests.items():
            _check_time_limits(task, self.pool.options)
            base = symbol_by_name(base)
            bases = (TrackedRequest,) if issubclass(TrackedRequest, base) else (TrackedRequest, base)
            task.Request = type(base.__name__, bases, {"consumer": self})
        try:
            super().update_strategies()
        finally:
            for task, base in requests.items():
                if task in own:
                    task.Request = base
                else:
                    del task.Request

    def on_unknown_task(self, body: Any, message: Message, exc: Exception) -> None:
        call = TaskMessage.received(message).fields
        if fault := fault_in_headers(call):
            self.on_invalid_task(body, message, InvalidTaskError(fault))
            return
        name, task_id = call.get("task"), call.get("id")
        need = needs.task(str(name), _version_of(message))
        if message.defer(need, self._defer_seconds, alike=True):
            level = logging.DEBUG if message.row.deferrals else logging.WARNING
            logger.log(level, "This worker has no task %s[%s]; deferred for one that has.", name, task_id)
            return
        if message.is_revoked or message.row.expired:
            dead_letters.end_revoked(self, message)
            return
        dead_letters.fail_and_dead_letter(self, message, Event.UNKNOWN_TASK, NotRegistered(name))
        signals.task_unknown.send(sender=self, message=message, exc=exc, name=name, id=task_id)

    def on_decode_error(self, message: Message, exc: Exception) -> None:
        if isinstance(exc, ExpandsTooFarError):
            too_large = SizeLimitError(message.row.task or message.queue, "payload", exc.size, MAX_BYTES)
            dead_letters.fail_and_dead_letter(self, message, Event.UNDECODABLE, too_large)
            return
        # The decoder's own words can quote the body.
        cause = exc.args[0] if exc.args and isinstance(exc.args[0], Exception) else exc
        error = DecodeError(
            f"The message is not valid {message.content_type!s:.200} ({type(cause).__name__})."
        )
        dead_letters.fail_and_dead_letter(self, message, Event.UNDECODABLE, error)

    def on_invalid_task(self, body: Any, message: Message, exc: Exception) -> None:
        error = exc if isinstance(exc, ContentDisallowed) else InvalidTaskError(str(exc).partition(":")[0])
        dead_letters.fail_and_dead_letter(self, message, Event.UNDECODABLE, error)
        signals.task_rejected.send(sender=self, message=message, exc=exc)

    def on_unknown_message(self, body: Any, message: Message) -> None:
        dead_letters.fail_and_dead_letter(
            self, message, Event.UNDECODABLE, InvalidTaskError("The message is not a task.")
        )
        signals.task_rejected.send(sender=self, message=message, exc=None)

    def create_task_handler(self, *args: Any, **kwargs: Any) -> Callable[[Message], None]:
        handle = super().create_task_handler(*args, **kwargs)

        def on_task_received(message: Message) -> None:
            try:
                if message.row.redelivered and self.app.conf.worker_deduplicate_successful_tasks:
                    self._undo_half_a_success(TaskMessage.received(message))
                met = self._sessions[-1].profile.needs_met
                if not other_releases.takes_over(self, message, met, self._defer_seconds):
                    handle(message)
            except (*self.connection_errors, OperationalError):
                raise
            except Exception as error:
                # Celery would end the worker over it.
                if message.acknowledged or pools.knows_request(message):
                    raise
                self.on_invalid_task(None, message, InvalidTaskError(f"Not a call ({type(error).__name__})"))

        return on_task_received

    def _undo_half_a_success(self, message: TaskMessage) -> None:
        """Celery would skip a task whose success is stored, though its follow-ups were never enqueued."""
        backend, task_id = self.app.backend, str(message.fields.get("id"))
        fields = message.request_fields()
        # A member may have stored its result and not told its chord, if that is not in our transaction.
        chord_waits = (
            is_our_backend(backend) and fields.get("group") and backend.chord_needs(fields["group"], task_id)
        )
        if chord_waits or fields.get("chain") or fields.get("callbacks"):
            with contextlib.suppress(NotImplementedError):
                self.app.backend.forget(task_id)


def _check_time_limits(task: Any, pool: Mapping[str, Any]) -> None:
    """They may come from the settings, and those from the environment, as text."""
    hard, soft = task.time_limit or pool.get("timeout"), task.soft_time_limit or pool.get("soft_timeout")
    if fault := fault_in_options({"time_limit": hard, "soft_time_limit": soft}):
        raise ConfigurationError(f"The task {task.name} cannot be run. {fault}.")


def _versions_of(task: Any) -> list[Any] | None:
    versions = getattr(getattr(task, "contract", None), "versions", None)
    return None if versions is None else [version.name for version in versions]


def _needs_met_by(name: str, task: Any) -> Iterator[Need]:
    """The worker meets a need if it would not hand the message back, whether it then runs or fails it."""
    versions = _versions_of(task)
    yield from (needs.task(name, version) for version in (None, *(versions or ())))
    if versions is None or task.contract.on_newer != "defer":
        yield needs.any_version(name)
    yield from other_releases.needs_met_by(name, task)


def _id_of(message: Message) -> Any:
    """As its request will have it, which need not be as text."""
    return sound_fields(message.headers).get("id") or message.row.task_id


def _version_of(message: Message) -> VersionName | None:
    return version_name((message.headers or {}).get(VERSION))
