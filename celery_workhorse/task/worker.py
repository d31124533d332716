"""A worker's main process: the checks at its start, and handing back what is meant for newer code."""

import functools
import logging
import random
from typing import Any

from celery.backends.base import Backend
from celery.exceptions import NotRegistered

from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.errors import ContractValidationError
from celery_workhorse.contracts.headers import KEY_IDS, ORIGINAL, ContractHeaders
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.db import needs, settings
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.encryption.keyring import ANY_KEY, Keyring
from celery_workhorse.message import TaskMessage, UndecodableError, as_plain_type
from celery_workhorse.protocols import is_deferrable
from celery_workhorse.task import previous_names, tag_options
from celery_workhorse.task.decryption import with_decrypted_body
from celery_workhorse.task.flow_receiving import within_limits
from celery_workhorse.task.redacted_output import fields_of_message
from celery_workhorse.task.registry import ContractRegistry, database_of
from celery_workhorse.task.strategies import require_default_strategy, uses_default_strategy

logger = logging.getLogger(__name__)

_LONGEST_DEFERRAL_SECONDS = 15

# On other brokers, how often a message has been handed back.
_DEFERRALS = "contract_deferrals"
_KEPT_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode")


def update_strategies(original: Any, consumer: Any) -> None:
    """Wraps ``Consumer.update_strategies``: the worker has connected, and an error here still stops it."""
    original(consumer)
    tag_options.check_app(consumer.app)
    for name, task in consumer.app.tasks.items():
        require_default_strategy(task)
        handle = within_limits(task, consumer, consumer.strategies[name])
        handle = _taking_encrypted(task, consumer, handle)
        handle = consumer.strategies[name] = _with_version_check(task, consumer.app, consumer, handle)
        previous_names.add_strategies(consumer, task, handle)


def _with_version_check(task: Any, app: Any, consumer: Any, handle: Any) -> Any:
    registry = ContractRegistry.of(app)
    _ = registry.limits, registry.names  # A bad setting stops the worker now, not at its first task.
    if registry.declared(task.name) is not None:
        contract = registry.selection(database_of(consumer.connection), task.name).contract
        if contract is not None and contract.sensitive.result:
            _require_result_redaction(task)
    elif task.name not in signatures.MAPS:
        return handle

    def handle_or_defer(message: Any, *args: Any, **kwargs: Any) -> Any:
        awaited = _awaited_version(registry, task.name, message)
        if awaited is None:
            return handle(message, *args, **kwargs)
        # A map's version is that of the task in it, so other maps may have other needs.
        need, alike = needs.task(awaited.task, awaited.version), task.name not in signatures.MAPS
        if not defer(consumer, message, need, alike=alike):
            return handle(message, *args, **kwargs)
        logger.info(
            "This worker has no %s[%s]; deferred for one that has.",
            str(need).removeprefix(needs.PREFIX),
            message.headers.get("id"),
        )
        return None

    return handle_or_defer


def _taking_encrypted(task: Any, consumer: Any, handle: Any) -> Any:
    keyring = Keyring.of(task.app)
    # Such a task passes through no before_start, where the others are decrypted.
    has_own_strategy = not uses_default_strategy(task)

    def handle_encrypted(message: Any, *args: Any, **kwargs: Any) -> Any:
        if KEY_IDS not in message.headers:
            return handle(message, *args, **kwargs)
        missing = keyring.first_missing(message.headers[KEY_IDS])
        if missing and defer(consumer, message, needs.key(missing)):
            logger.info(
                "This worker has no encryption key%s, which %s[%s] needs; deferred for one that has.",
                "" if missing == ANY_KEY else f" {missing}",
                task.name,
                message.headers.get("id"),
            )
            return None
        take = functools.partial(as_plain_type, message, handle, message, *args, **kwargs)
        return with_decrypted_body(task.app, message, take) if has_own_strategy else take()

    return handle_encrypted


def _require_result_redaction(task: Any) -> None:
    backend = task.backend
    # This package's own classes pass it on to Celery's.
    owners = [one for one in type(backend).__mro__ if not one.__module__.startswith("celery_workhorse.")]
    if next((one for one in owners if "mark_as_done" in vars(one)), None) is not Backend:
        raise ConfigurationError(
            f"{task.name} has sensitive result keys, and {type(backend).__name__} has its own mark_as_done, "
            "which may store them. Override store_result instead, or use another result backend."
        )
    conf = task.app.conf
    if conf.worker_deduplicate_successful_tasks and (task.acks_late or conf.task_acks_late):
        raise ConfigurationError(
            f"{task.name} has sensitive result keys, and worker_deduplicate_successful_tasks would "
            "continue its chain from the stored result, which lacks them. Turn that setting off."
        )


def _awaited_version(registry: ContractRegistry, name: str, message: Any) -> ContractHeaders | None:
    """The message's contract headers, if its task or version is one that another worker may have."""
    received = TaskMessage.received(message)
    try:
        if name in signatures.MAPS:
            contract_headers = signatures.headers_of(signatures.map_target(received.parts[1]))
        else:
            contract_headers = ContractHeaders.read(name, fields_of_message(message))
        try:
            # By index, which also finds a task by an earlier name.
            contract = registry.declared(registry.tasks[contract_headers.task].name)
        except NotRegistered:
            # Only for a map. On other brokers an unknown name fails, as it does in Celery.
            return contract_headers if is_deferrable(message) else None
        if contract is None or contract_headers.version is None or contract_headers.version in contract.specs:
            return None
        original = received.parts[2].get(ORIGINAL)
    except (ContractValidationError, UndecodableError, AttributeError, LookupError, TypeError):
        # Malformed. It fails in its turn, where its caller is told.
        return None
    return contract_headers if contract.must_wait(Call(contract_headers, (), {}, original)) else None


def defer(consumer: Any, message: Any, need: needs.Need, *, alike: bool = False) -> bool:
    """Hand a message back for a worker that meets the need. Returns False if it is to be ended here."""
    if is_deferrable(message):
        return message.defer(need, settings.defer_seconds(consumer.app.conf), alike=alike)
    deferrals = message.headers.get(_DEFERRALS)
    deferrals = deferrals if type(deferrals) is int and deferrals > 0 else 0
    # Whole seconds would keep step with this worker's own polling, and it would get the message every time.
    seconds = min(2 ** min(deferrals, 10), _LONGEST_DEFERRAL_SECONDS - 1) + random.random()
    # Held as Celery holds a task with an ETA: unacknowledged, and outside the prefetch count.
    consumer.qos.increment_eventually()
    consumer.timer.call_after(seconds, _send_back, (consumer, consumer.connection, message, deferrals + 1))
    return True


def _send_back(consumer: Any, connection: Any, message: Any, deferrals: int) -> None:
    """As a new message, because a broker may count each requeue towards a limit of deliveries."""
    if consumer.connection is not connection:
        return  # The broker took it back when that connection ended.
    consumer.qos.decrement_eventually()
    # Kombu has already decompressed the body.
    headers = {name: value for name, value in message.headers.items() if name != "compression"}
    properties = {
        name: value for name in _KEPT_PROPERTIES if (value := message.properties.get(name)) is not None
    }
    try:
        with consumer.app.producer_or_acquire() as producer:
            producer.publish(
                message.body,
                exchange=message.delivery_info.get("exchange") or "",
                routing_key=message.delivery_info.get("routing_key"),
                content_type=message.content_type,
                content_encoding=message.content_encoding,
                headers={**headers, **_contract_fields(message), _DEFERRALS: deferrals},
                **properties,
            )
    except Exception as error:
        logger.warning(
            "Could not defer task %s (%s); requeueing it.", headers.get("id"), type(error).__name__
        )
        consumer.call_soon(message.reject_log_error, logger, consumer.connection_errors, True)
    else:
        consumer.call_soon(message.ack_log_error, logger, consumer.connection_errors)


def _contract_fields(message: Any) -> dict[str, Any]:
    return {name: value for name, value in fields_of_message(message).items() if name.startswith("contract_")}
