"""What a message's headers, or a signature's options, say about its contract.

``contract_version`` is the version, and is for people and other programs to read and to set.
``contract_label`` is JSON text that only this package writes. It is text because every serializer
and broker carries that unchanged, a signature clones it for free, and its parse can be cached.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from celery_workhorse.contracts.binding import Parameters, are_parameters
from celery_workhorse.contracts.errors import ContractValidationError, VersionName
from celery_workhorse.contracts.sensitive import NOTHING, Sensitive

VERSION = "contract_version"
LABEL = "contract_label"
# In the third part of a body: {"version": ..., "payload": ...}, the call as it was before a downgrade.
ORIGINAL = "contract_original"
# In the third part of a body, or a signature's options: the ciphertext of each encrypted value, by its place.
ENCRYPTED = "contract_encrypted"
# A header of a message that only a worker with encryption keys may take: the ids of those that it uses.
KEY_IDS = "contract_key_ids"
# A property of a message that came from another broker, perhaps before any contract was stored.
IMPORTED = "workhorse_imported"
# What a message holds in the place of an encrypted value.
PLACEHOLDER = "<encrypted>"
# A header from a producer that has the task's function: its positional parameters, with commas between them.
ARGUMENT_NAMES = "workhorse_parameters"
# A header of a call that a checkpoint has written, and of its retries. A crash never ends such a call.
CHECKPOINTED = "workhorse_checkpointed"

_MAX_HEADER_CHARACTERS = 65536
_INTEGER = re.compile("[0-9]{1,18}")
_NAME = re.compile(r"(?![0-9]+\Z)\w[\w.+-]{0,63}", re.ASCII)

NAME_RULE = (
    "a version is a whole number from 0 up, or a name of at most 64 letters, digits and . + - _ that "
    "starts with none of . + - and is not all digits"
)


def version_name(given: object) -> VersionName | None:
    """The version that a header, a column or a command's argument means, or None if it is not one."""
    if type(given) is int:
        return given if 0 <= given < 10**18 else None
    if isinstance(given, str):
        return int(given) if _INTEGER.fullmatch(given) else given if _NAME.fullmatch(given) else None
    return None


@dataclasses.dataclass(frozen=True)
class ContractHeaders:
    task: str
    version: VersionName | None = None
    parameters: Parameters | None = None
    # The writer's versions before this one, where numbers alone do not give the order.
    earlier: tuple[VersionName, ...] = ()
    sensitive: Sensitive = NOTHING
    # Set by a retry with new arguments: the caller still expects this version's result.
    result_version: VersionName | None = None
    # Set only on a signature that belongs to work that was already accepted, and so keeps its version.
    continues: bool = False
    # For a call without a contract, the parameters of its function. They serve redaction alone.
    argument_names: Parameters | None = None

    @functools.cached_property
    def fields(self) -> Mapping[str, Any]:
        """The message headers, or signature options, that hold these values."""
        data = {
            "task": self.task,
            "version": self.version,
            "parameters": self.parameters,
            "earlier": self.earlier or None,
            "sensitive": self.sensitive.to_json() or None,
            "result_version": self.result_version,
            "continues": self.continues or None,
        }
        text = json.dumps(
            {key: value for key, value in data.items() if value is not None}, separators=(",", ":")
        )
        return {LABEL: text} if self.version is None else {VERSION: self.version, LABEL: text}

    @functools.cached_property
    def are_worth_sending(self) -> bool:
        """Whether the ``fields`` would tell a reader anything."""
        return self.version is not None or bool(self.sensitive.to_json())

    @property
    def positional_names(self) -> Parameters | None:
        return self.parameters if self.argument_names is None else self.argument_names

    def replace(self, **changes: Any) -> "ContractHeaders":
        return _cached_replace(self, **changes)

    def with_sensitive(self, sensitive: Sensitive) -> "ContractHeaders":
        return (
            self if self.sensitive.covers(sensitive) else self.replace(sensitive=self.sensitive | sensitive)
        )

    @classmethod
    def read(cls, task: str, fields: Mapping[str, Any] | None) -> "ContractHeaders":
        """Raises ``ContractValidationError`` for fields that are malformed."""
        given, text = (fields.get(VERSION), fields.get(LABEL)) if fields else (None, None)
        version = version_name(given)
        if version is None and given is not None:
            raise ContractValidationError(
                task, None, "payload", "", f"its {VERSION} is malformed; {NAME_RULE}"
            )
        readable = text is None or (isinstance(text, str) and len(text) <= _MAX_HEADER_CHARACTERS)
        headers = _combine(task, version, text) if readable else None
        if headers is None:
            raise ContractValidationError(task, version, "payload", "", f"its {LABEL} is malformed")
        names = fields.get(ARGUMENT_NAMES) if fields else None
        if isinstance(names, str) and len(names) <= _MAX_HEADER_CHARACTERS:
            return headers.replace(argument_names=tuple(names.split(",")))
        return headers


@functools.lru_cache(maxsize=1024)
def _cached_replace(headers: ContractHeaders, **changes: Any) -> ContractHeaders:
    """Returns the same object for the same change, so that its ``fields`` are serialized only once."""
    return dataclasses.replace(headers, **changes)


@functools.lru_cache(maxsize=1024)
def _combine(task: str, version: VersionName | None, text: str | None) -> ContractHeaders | None:
    if text is None:
        return ContractHeaders(task, version)
    try:
        headers = _parse(text)
    except (ValueError, RecursionError):
        return None
    if headers.task != task:
        # The text was copied from another task's headers or options, so its version does not apply here.
        return ContractHeaders(
            task, None if version == headers.version else version, sensitive=headers.sensitive
        )
    if version is None or version == headers.version or headers.continues:
        return headers
    return ContractHeaders(task, version, sensitive=headers.sensitive)


def _parse(text: str) -> ContractHeaders:
    data = json.loads(text)
    if not isinstance(data, dict):
        raise ValueError
    task, parameters, earlier = data.get("task"), data.get("parameters"), data.get("earlier", [])
    version, result_version = data.get("version"), data.get("result_version")
    if not (
        isinstance(task, str)
        and (parameters is None or are_parameters(parameters))
        and isinstance(earlier, list)
        and all(name is not None and version_name(name) == name for name in earlier)
        and version_name(version) == version
        and version_name(result_version) == result_version
    ):
        raise ValueError
    return ContractHeaders(
        task,
        version,
        None if parameters is None else tuple(parameters),
        tuple(earlier),
        Sensitive.from_json(data.get("sensitive", {})),
        result_version,
        data.get("continues") is True,
    )
