"""Sends a call whose task has ``unique`` or ``limits``, or which has a ``unique_key``."""

import uuid
from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from typing import Any

from celery_workhorse.contracts.binding import BindingError, Payload
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.contracts.flow_options import Debounce
from celery_workhorse.db import endings
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.publishing import LIMIT_KEYS
from celery_workhorse.db.unique_keys import UNIQUE, UniqueCall
from celery_workhorse.message import TaskMessage
from celery_workhorse.task import call_origin, flow_keys
from celery_workhorse.task.flow_control import FLOW_CONTROL, FlowControl, needs_our_broker, options_of
from celery_workhorse.task.previous_names import names_of
from celery_workhorse.task.registry import ContractRegistry, database_of
from celery_workhorse.upstream.results import repeated_call

UNIQUE_KEY = "unique_key"

_LONG_AGO = datetime(1970, 1, 1, tzinfo=timezone.utc)


def key_in_canvas(task: str) -> ConfigurationError:
    return ConfigurationError(
        f"{task} has a unique_key, and is a part of a chain, chord or callback, or of a frozen group. What "
        "waits for it would hang if it were left out as a repeat. Send it by itself, or without the key."
    )


def send(
    send_checked: Callable[..., Any],
    app: Any,
    publish: Any,
    producer: Any,
    name: str,
    message: Any,
    **options: Any,
) -> Any:
    """``send_checked`` is the rest of ``sending.send``. It calls the publisher once the message is final."""
    task = ContractRegistry.of(app).tasks.get(name)
    flow: FlowControl | None = getattr(task, FLOW_CONTROL, None)
    key = _checked_key(name, options.pop(UNIQUE_KEY, None))
    database = database_of(producer.connection)
    if database is None and (flow or key):
        raise needs_our_broker(name, options_of(flow) if flow else f"a {UNIQUE_KEY}")
    unsent = TaskMessage.unsent(message.headers, message.body)
    is_unique = bool(key or (flow and flow.unique)) and not call_origin.continues(database, unsent)
    if is_unique and call_origin.is_in_canvas(unsent):
        if key:
            raise key_in_canvas(name)
        is_unique = False
    publisher = Publisher(app, publish, flow, [name, *names_of(task)] if is_unique else [], key)
    own_id, is_debounced = unsent.fields["id"], is_unique and flow and isinstance(flow.unique, Debounce)

    def send_as(task_id: str, producer: Any) -> Any:
        # A debounced message is built again, because its headers and its ciphertexts hold the task's id.
        built = _with_id(message, task_id) if is_debounced else message
        return send_checked(app, publisher, producer, name, built, **options)

    def settle(producer: Any) -> str | None:
        """Once the message has been written. Returns the id of the task that serves it, if it is a repeat."""
        publisher.may_join_batch = False
        while is_debounced and (waiting := publisher.holder) is not None:
            publisher.replaces = True
            send_as(waiting, producer)
            publisher.replaces = False
            if publisher.holder is not None:
                break
            send_as(own_id, producer)
        if publisher.holder not in (None, own_id):
            # Celery's Redis backend has subscribed to a result that will never come.
            app.backend.remove_pending_result(app.AsyncResult(own_id))
        return publisher.holder

    group = call_origin.plain_group.get() if unsent.group_id else None
    publisher.may_join_batch = group is not None and group.has_own_batch
    sent = send_as(own_id, producer)
    if group is not None and publisher.call is not None and publisher.call.has_joined_batch:
        group.unsettled.append((own_id, settle))
    elif (holder := settle(producer)) is not None:
        repeated_call.set((own_id, holder))
        if group is not None:
            group.repeats[own_id] = holder
    return sent


class Publisher:
    """Stands in for Celery's function that publishes a message, and adds the call's keys."""

    def __init__(
        self, app: Any, publish: Any, flow: FlowControl | None, names: list[str], key: str | None
    ) -> None:
        self._app, self._publish, self._flow, self._key = app, publish, flow, key
        # Empty if the call is not unique.
        self._names = names
        self.replaces = False
        self.may_join_batch = False
        # That of the last publish.
        self.call: UniqueCall | None = None

    @property
    def holder(self) -> str | None:
        return self.call.holder if self.call else None

    def __call__(self, producer: Any, name: str, message: Any, **options: Any) -> Any:
        flow, unsent = self._flow, TaskMessage.unsent(message.headers, message.body)
        payload = None
        if flow and self._names and not self._key:
            payload = self._payload(flow, unsent)
        if flow and flow.limits and (keys := self._limit_keys(flow, unsent, payload)):
            options[LIMIT_KEYS] = keys
        if not self._names:
            return self._publish(producer, name, message, **options)
        call = self.call = options[UNIQUE] = self._unique_call(unsent, payload)
        call.sender, call.may_join_batch = call_origin.sender_id(), self.may_join_batch
        if event := message.sent_event:
            message = message._replace(sent_event=_EventUnlessRepeated(event, call))
        return self._publish(producer, name, message, **options)

    def _payload(self, flow: FlowControl, message: TaskMessage) -> Payload:
        call = flow_keys.call_in(flow.task, message, message.headers)
        try:
            return flow_keys.payload_of(self._app, flow, call, str(message.fields["id"]))
        except BindingError as error:
            raise flow_keys.NoKeyError(f"No key can be made of this call of {flow.task}: {error}.") from None

    def _limit_keys(self, flow: FlowControl, message: TaskMessage, payload: Payload | None) -> str | None:
        try:
            if payload is None and any(one.by for one in flow.limits):
                payload = self._payload(flow, message)
            return flow_keys.joined(flow_keys.limit_keys(self._app, flow, payload))
        except WorkhorseError:
            if endings.collector.get() is None:
                raise
            # Refusing a next step here would fail its parent. The worker that gets it sees to its limits.
            return None

    def _unique_call(self, message: TaskMessage, payload: Payload | None) -> UniqueCall:
        flow = self._flow
        option = flow.unique if flow else None
        if self._key:
            keys = flow_keys.explicit_keys(
                self._app, self._names, self._key, debounced=isinstance(option, Debounce)
            )
        else:
            assert flow is not None
            assert payload is not None
            keys = flow_keys.unique_keys(self._app, flow, self._names, payload)
        if isinstance(option, Debounce):
            return UniqueCall(keys, delay=option.seconds, max_wait=option.max_wait, replaces=self.replaces)
        eta, expires = message.time("eta"), message.time("expires")
        if eta and expires and expires <= eta:
            # It will never run, so it must not take later calls for repeats until it has expired.
            expires = _LONG_AGO
        return UniqueCall(keys, option.seconds if option else None, expires)


class _EventUnlessRepeated(dict[str, Any]):
    """Celery sends the event task-sent after the publish, if it is true. A repeat is no task of its own."""

    def __init__(self, event: Mapping[str, Any], call: UniqueCall) -> None:
        super().__init__(event)
        self._call = call

    def __bool__(self) -> bool:
        return self._call.holder is None and not self._call.replaces


def _checked_key(task: str, key: object) -> str | None:
    if key is None:
        return None
    if isinstance(key, bool) or not isinstance(key, str | int | uuid.UUID) or key == "":
        given = "empty" if key == "" else f"a {type(key).__name__}"
        raise ConfigurationError(
            f"The {UNIQUE_KEY} of {task} must be a text, a whole number or a UUID, and it is {given}."
        )
    return str(key)


def _with_id(message: Any, task_id: str) -> Any:
    """A copy, since a publish changes its message."""
    headers, properties, body, event = message
    if not headers:
        body = {**body, "id": task_id}
    else:
        is_root = headers["root_id"] == headers["id"]
        headers = {**headers, "id": task_id, "root_id": task_id if is_root else headers["root_id"]}
    return type(message)(headers, {**properties, "correlation_id": task_id}, body, event)
