"""Gives a call its tags: those that its caller states, those of its arguments, and those that it inherits."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from celery.app.task import Context

from celery_workhorse.broker.fields import signatures_in
from celery_workhorse.contracts import sensitive, signatures, tags
from celery_workhorse.contracts.binding import BindingError, Payload, bind
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.contracts.pointers import Steps
from celery_workhorse.contracts.redaction.secrets import Secrets
from celery_workhorse.contracts.resolved_contract import Call
from celery_workhorse.contracts.sensitive_names import names_matching
from celery_workhorse.contracts.tags import TAGS, Tags
from celery_workhorse.db import endings
from celery_workhorse.db import tags as stored_tags
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.outages import retry_through_outage
from celery_workhorse.message import TaskMessage, UndecodableError
from celery_workhorse.task import call_origin, flow_keys
from celery_workhorse.task.decryption import decrypted
from celery_workhorse.task.flow_control import needs_our_broker
from celery_workhorse.task.registry import ContractRegistry, database_of
from celery_workhorse.task.requests import call_of, fields_of
from celery_workhorse.task.tag_options import TaggedArguments, tagged_arguments
from celery_workhorse.upstream.running import running_task

logger = logging.getLogger(__name__)

# The option of a call.
GIVEN = "tags"


def may_have_tags(registry: ContractRegistry, name: str, options: Mapping[str, Any]) -> bool:
    return bool(
        GIVEN in options
        or TAGS in options
        or tagged_arguments(registry, name)
        or stored_tags.passed_on()
        or name in signatures.MAPS
    )


def publish_with_tags(
    registry: ContractRegistry, publish: Any, producer: Any, name: str, message: Any, **options: Any
) -> Any:
    """Stands in for Celery's function that publishes a message, which is final by now."""
    unsent, database = TaskMessage.unsent(message.headers, message.body), database_of(producer.connection)
    given, of_chord = options.pop(GIVEN, None), tags.sound(options.pop(TAGS, None))
    continues = call_origin.continues(database, unsent)
    if given is not None and not continues:
        # Refusing a next step would fail its parent. It was checked with the canvas.
        check_given(registry, name, given)
    inherited = (stored_tags.passed_on() or {}) if continues else {}
    found = tags.sound(given)
    if not (inherited and _is_same_call_again(name, unsent)):
        found = _joined(found, _of_message(registry, name, unsent))
    if found := _joined(found, of_chord, inherited):
        if database is None:
            raise needs_our_broker(name, "tags")
        options["headers"] = {**(options.get("headers") or {}), TAGS: storable(database, name, found)}
    return publish(producer, name, message, **options)


def check_given(registry: ContractRegistry, name: str, given: Any) -> None:
    if not (problem := tags.problem_with(given)):
        contract = registry.declared(name)
        marked = contract.sensitive.payload if contract else frozenset()
        for tag in given:
            if registry.names.match(tag) or sensitive.covers(marked, (tag,)):
                problem = f"{tag!r} is sensitive, and a tag is stored and shown in plain text"
    if problem:
        raise ConfigurationError(f"A call of {name} was not sent, because of its tags: {problem}.")


def check_embedded(registry: ContractRegistry, database: Database | None, message: TaskMessage) -> None:
    for signature in signatures_in(message.parts[2]):
        options = signature.get("options")
        if isinstance(options, dict) and options.get(GIVEN) is not None:
            if call_origin.continues(database, message):
                return
            check_given(registry, str(signature.get("task")), options[GIVEN])


def _is_same_call_again(name: str, message: TaskMessage) -> bool:
    """A tag that the caller has stated must not give way to an argument of its name in a retry."""
    task = running_task()
    if task is None or task.name != name or task.request.id != message.fields["id"]:
        return False
    try:
        call, (args, kwargs, _) = call_of(name, task.request), message.parts
        return bool(list(args) == list(call.args) and kwargs == call.kwargs)
    except Exception:  # It runs the arguments' own code.
        return False


def _joined(*each: Tags) -> dict[str, str]:
    """Of two with one name, the earlier counts."""
    joined: dict[str, str] = {}
    for some in each:
        for name, value in some.items():
            joined.setdefault(name, value)
    return joined


def storable(database: Database, task: str, found: Tags) -> dict[str, str]:
    kept: dict[str, str] = {}
    for name, value in found.items():
        text = name + value
        if len(kept) == tags.MOST_TAGS:
            _warn_once(task, name, f"a call may have {tags.MOST_TAGS}")
        elif text.isascii() or text.encode(database.encoding, "ignore").decode(database.encoding) == text:
            kept[name] = value
        else:
            _warn_once(task, name, "the database's encoding cannot hold it")
    return kept


def _of_message(registry: ContractRegistry, name: str, message: TaskMessage) -> Tags:
    try:
        return of_call(registry, flow_keys.call_in(name, message, message.headers), str(message.fields["id"]))
    except WorkhorseError:
        return {}


def of_call(registry: ContractRegistry, call: Call, task_id: str) -> Tags:
    """The tags of its arguments, as today's function would get them. Raises what its start would raise."""
    name = call.contract_headers.task
    target = signatures.map_target(call.kwargs) if name in signatures.MAPS else None
    if (tagged := tagged_arguments(registry, target["task"] if target else name)) is None:
        return {}
    call = decrypted(registry.app, call, task_id)
    if target is None:
        return _of_arguments(registry, tagged, call)
    headers = signatures.headers_of(target).with_sensitive(call.contract_headers.sensitive)
    items = signatures.mapped_calls(name, call.kwargs)
    return tags.shared(
        _of_arguments(registry, tagged, Call(headers, args, {})) if isinstance(args, list | tuple) else {}
        for args in items
    )


def _of_arguments(registry: ContractRegistry, tagged: TaggedArguments, call: Call) -> Tags:
    headers = registry.resolve(call.contract_headers)
    task, hidden = headers.task, headers.sensitive
    args, kwargs, parameters = call.args, call.kwargs, headers.parameters or tagged.parameters
    if (contract := registry.declared(task)) and headers.version != contract.last:
        (args, kwargs, _), parameters = contract.accept(call), tagged.parameters
    try:
        payload = bind(parameters, args if parameters else (), kwargs)
    except BindingError:
        return {}
    secrets = Secrets.of_call(headers, call.args, call.kwargs, registry.resolve).texts
    names, found = names_matching(hidden.names), {}
    for name, steps in tagged.places.items():
        if (value := _value_at(steps, payload, tagged.defaults)) is None:
            continue
        if (text := tags.text_of(value)) is None:
            if not (isinstance(value, str) and not value):
                _warn_once(task, name, f"it is a {type(value).__name__}, and {tags.VALUE_RULE}")
        elif (
            (
                hidden
                and (sensitive.covers(hidden.payload, steps) or sensitive.covers(hidden.inherited, steps[1:]))
            )
            or any(map(names.match, steps))
            or (secrets and secrets.found_in(text))
        ):
            _warn_once(task, name, "its value is sensitive")
        else:
            found[name] = text
    return found


def complete(
    task: Any, ending: endings.CurrentEnding, fields: Mapping[str, Any], content: tuple[Any, Any, Any]
) -> None:
    """Before a task is marked as started, or ended without a start, so that a pause and an erasure find it.

    Its producer may have lacked its code, or had a release without these tags. ``content`` is for
    ``TaskMessage.traced``.
    """
    registry = ContractRegistry.of(task.app)
    tagged = tagged_arguments(registry, task.name)
    if tagged is None or tagged.places.keys() <= ending.tags.keys():
        return
    try:
        call = flow_keys.call_in(task.name, TaskMessage.traced(*content), fields_of(Context(fields)))
        own = _of_arguments(registry, tagged, decrypted(task.app, call, str(ending.task_id)))
    except (WorkhorseError, UndecodableError):
        return
    if (joined := storable(ending.database, task.name, _joined(ending.tags, own))) != ending.tags:
        ending.tags = joined
        retry_through_outage(
            lambda: stored_tags.set_on_claim(ending.database, ending.claim, joined),
            ending.database.outage_seconds,
        )


def with_tags_of_members(
    registry: ContractRegistry, body: Any, members: Any, args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """For a chord that another result backend joins. Ours keeps each member's tags with its result."""
    shared = tags.shared(_foreseen(registry, member, args) for member in members)
    inherited = (stored_tags.passed_on() or {}) if endings.is_following_up() else {}
    if not (shared := _joined(tags.sound(options.get(GIVEN)), shared, inherited)):
        return body
    return signatures.rewrite_first(
        body, lambda task: {**task, "options": {**(task.get("options") or {}), TAGS: shared}}
    )


def _foreseen(registry: ContractRegistry, signature: Any, args: Sequence[Any]) -> Tags:
    """Those that its last task will have, except for any that come from a result."""
    kind, parts = signature.get("subtask_type"), signature.get("kwargs") or {}
    given = tags.sound((signature.get("options") or {}).get(GIVEN))
    if kind == "chain":
        steps = [_foreseen(registry, step, [None] if n else args) for n, step in enumerate(parts["tasks"])]
        return _joined(*reversed(steps), given)
    if kind in signatures.CONTAINERS:
        members = signatures.first_tasks(signature)
        return _joined(given, tags.shared(_foreseen(registry, member, args) for member in members))
    try:
        call = signatures.call_of(signature)
        if not signature.get("immutable"):
            call = call._replace(args=[*args, *call.args])
        return _joined(given, of_call(registry, call, ""))
    except WorkhorseError:
        return given


def _value_at(steps: Steps, payload: Payload, defaults: Payload) -> Any:
    value = payload[steps[0]] if steps[0] in payload else defaults.get(steps[0])
    try:
        for step in steps[1:]:
            value = flow_keys.part_of(value, step)
    except (TypeError, RecursionError):
        # An object that has no parts is no value either, which the caller reports.
        return value
    return value


@functools.lru_cache(maxsize=10_000)
def _warn_once(task: str, name: str, reason: str) -> None:
    logger.warning("A call of %s goes without its tag %r, because %s. This is said once.", task, name, reason)
