"""``TaskMessage``: the only code that knows Celery's two message protocols, serializers and compression.

Protocol 2 names the task in the headers, and its body is (args, kwargs, embedded signatures).
Protocol 1 has everything in the body, which is a dict.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime, timezone
from typing import Any, TypeVar

from kombu.compression import compress
from kombu.serialization import dumps, loads, prepare_accept_content, registry

from celery_workhorse.compression import expand
from celery_workhorse.contracts.errors import MAX_BYTES

T = TypeVar("T")

# The serializers that cannot run code, each with its encoding. Kombu reads YAML with safe_load.
_DATA_ONLY = {"application/json": "utf-8", "application/x-msgpack": "binary", "application/x-yaml": "utf-8"}

# Ends the content type of a message that needs encryption keys. A worker that knows nothing of encryption
# accepts no such type, so it cannot run the task without its values.
ENCRYPTED_TYPE = ";encrypted=workhorse"

# The content types that may be decoded, with the app's registered types. None allows only plain data.
Accept = Collection[str] | None


class UndecodableError(Exception):
    """The text says why, and quotes nothing of the content."""


class NeedsAppError(UndecodableError):
    """The content may be sound, but decoding it could run code, so only the app may try."""


class TaskMessage:
    """A message in either protocol. Its body is decoded only when a part of it is asked for."""

    def __init__(self, envelope: Mapping[str, Any], read_body: Callable[[], Any], body: Any = None) -> None:
        self.envelope = envelope
        self.headers: Mapping[str, Any] = envelope.get("headers") or {}
        self._read_body = read_body
        self._body = body

    @classmethod
    def encoded(cls, envelope: Mapping[str, Any], body: bytes, accept: Accept = None) -> "TaskMessage":
        compression = envelope["headers"].get("compression")
        content_type, encoding = plain_type(envelope.get("content_type")), envelope.get("content_encoding")
        return cls(envelope, lambda: decode(body, content_type, encoding, compression, accept))

    @classmethod
    def stored(cls, envelope: str, body: bytes = b"", accept: Accept = None) -> "TaskMessage":
        """From the columns of a message or a dead letter."""
        with contextlib.suppress(MemoryError, RecursionError, ValueError):
            fields = json.loads(envelope)
            if isinstance(fields, dict) and isinstance(fields.get("headers"), dict):
                return cls.encoded(fields, body, accept)
        raise UndecodableError("Its envelope is damaged.")

    @classmethod
    def received(cls, message: Any) -> "TaskMessage":
        """From a message that Kombu has delivered. Kombu keeps the decoded body, so it is decoded once."""

        def read_body() -> Any:
            try:
                return as_plain_type(message, message.decode)
            except Exception as error:
                cause = type(error).__name__
            raise UndecodableError(f"It cannot be decoded as {message.content_type} ({cause}).")

        return cls({"headers": message.headers, "properties": message.properties}, read_body)

    @classmethod
    def traced(cls, body: Any, content_type: Any, encoding: Any) -> "TaskMessage":
        """From what Celery's tracer gets. The worker has accepted the type, or has decoded the body."""
        if not content_type:
            return cls.unsent(None, body)
        envelope = {"headers": {}, "content_type": content_type, "content_encoding": encoding}
        return cls.encoded(envelope, body, [plain_type(content_type)])

    @classmethod
    def unsent(cls, headers: Mapping[str, Any] | None, body: Any) -> "TaskMessage":
        """From what a producer is about to serialize."""
        return cls({"headers": headers}, lambda: body, body)

    @property
    def body(self) -> Any:
        if self._body is None:
            self._body = self._read_body()
        return self._body

    @property
    def is_protocol_1(self) -> bool:
        return isinstance(self.body, dict) and "task" in self.body

    @property
    def fields(self) -> Mapping[str, Any]:
        """The task's name, id, ETA and so on. Empty for a message that is no task, or cannot be decoded."""
        if "task" in self.headers:
            return self.headers
        try:
            return self.body if self.is_protocol_1 and "id" in self.body else {}
        except UndecodableError:
            return {}

    @property
    def parts(self) -> tuple[Any, Any, dict[str, Any]]:
        """The args, the kwargs and the embedded signatures."""
        body = self._body or self.body
        if isinstance(body, (list, tuple)) and len(body) == 3:
            return body[0], body[1], body[2] if isinstance(body[2], dict) else {}
        if self.is_protocol_1:
            return body.get("args") or [], body.get("kwargs") or {}, body
        raise UndecodableError("It is not a call of a task.")

    @property
    def group_id(self) -> Any:
        fields = self.fields
        return fields.get("group") or fields.get("taskset")

    def time(self, name: str) -> datetime | None:
        """The field "eta" or "expires". None also if it is malformed, which a worker reports."""
        if (value := self.fields.get(name)) is None:
            return None
        try:
            moment = datetime.fromisoformat(value.replace("Z", "+00:00")) if isinstance(value, str) else value
        except ValueError:
            return None
        if not isinstance(moment, datetime):
            return None
        return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)

    def request_fields(self) -> dict[str, Any]:
        """What Celery's ``Context`` would hold for it, as far as that can be read."""
        properties = self.envelope.get("properties")
        fields = {**(properties if isinstance(properties, dict) else {}), **self.headers}
        with contextlib.suppress(UndecodableError):
            args, kwargs, embedded = self.parts
            fields.update(embedded, args=args, kwargs=kwargs, group=self.group_id)
        return fields

    def envelope_with(self, headers: Mapping[str, Any], *, encrypted: bool = False) -> str:
        """The text of a stored message's envelope, with these headers added or replaced."""
        envelope = {**self.envelope, "headers": {**self.headers, **headers}}
        if encrypted:
            envelope["content_type"] = plain_type(envelope["content_type"]) + ENCRYPTED_TYPE
        return json.dumps(envelope, separators=(",", ":"))

    @property
    def serializer(self) -> str:
        """The name of the one that a stored message was written with."""
        return str(registry.type_to_name.get(plain_type(self.envelope.get("content_type"))))

    def encode_body(self, args: Any, kwargs: Any, embedded: Mapping[str, Any]) -> bytes:
        """Another body in protocol 2, with the serializer and the compression that this one came in."""
        try:
            _, encoding, data = dumps((args, kwargs, embedded), serializer=self.serializer)
            body: bytes = data.encode(encoding) if isinstance(data, str) else data
            if compression := self.headers.get("compression"):
                body = compress(body, compression)[0]
        except Exception as error:
            raise UndecodableError(f"Its new content cannot be encoded ({type(error).__name__}).") from None
        return body


def plain_type(content_type: Any) -> Any:
    return content_type.removesuffix(ENCRYPTED_TYPE) if isinstance(content_type, str) else content_type


def is_plain_data(content_type: Any) -> bool:
    """Whether it can be decoded without the app."""
    return content_type in _DATA_ONLY


def as_plain_type(message: Any, action: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Let Kombu decode a delivered message by its serializer's type. A requeue still has the full one."""
    content_type = message.content_type
    message.content_type = plain_type(content_type)
    try:
        return action(*args, **kwargs)
    finally:
        message.content_type = content_type


@contextlib.contextmanager
def replaced_body(message: Any, body: Any) -> Iterator[None]:
    """A delivered message decodes to this from now on. After the block, a requeue has the bytes that came."""
    sent, message._decoded_cache = message.body, body
    message.body = dumps(body, registry.type_to_name[plain_type(message.content_type)])[2]
    try:
        yield
    finally:
        message.body = sent


def may_be_protocol_1(properties: Mapping[str, Any]) -> bool:
    """False for events and remote control, whose bodies then need not be decoded."""
    return "reply_to" in properties


def accepted_by(app: Any) -> Accept:
    """For code that must get the values that one of the app's workers would get."""
    accept: Collection[str] = prepare_accept_content(app.conf.accept_content)
    return accept


def decode(data: bytes, content_type: Any, encoding: Any, compression: Any, accept: Accept) -> Any:
    if accept is None and str(content_type) not in _DATA_ONLY:
        raise NeedsAppError(f"It is {content_type}, which could run code if it were decoded here.")
    try:
        data = expand(data, compression, MAX_BYTES) if compression else data
        if accept is not None:
            return loads(data, content_type, encoding, accept=accept)
        if content_type == "application/json":
            return json.loads(data, object_hook=_without_type_tag)
        return loads(data, content_type, _DATA_ONLY[content_type], accept=_DATA_ONLY)
    except Exception as error:
        # The decoder's own words can quote the content.
        cause = type(error).__name__
    subject = "It cannot be decoded" if accept is None else "This app cannot decode it"
    raise UndecodableError(f"{subject} as {content_type} ({cause}).")


def _without_type_tag(value: dict[str, Any]) -> Any:
    """Kombu wraps the types that JSON lacks. Sensitive keys are written for the value inside."""
    if len(value) != 2 or "__type__" not in value or "__value__" not in value:
        return value
    inner = value["__value__"]
    return inner.get("hex") if value["__type__"] == "uuid" and isinstance(inner, dict) else inner
