"""The transport options, checked once."""

import dataclasses
import difflib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from celery_workhorse.db.errors import ConfigurationError

_SCHEMA_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,62}")

# Kombu's and Redis's own options that happen to resemble ours.
_FOREIGN = {"max_retries", "priority_steps", "password"}


@dataclasses.dataclass(frozen=True)
class Options:
    schema: str = "workhorse"
    lease_seconds: float = 30
    max_deliveries: int = 5
    poll_seconds: float = 1
    notify: bool = True
    auto_migrate: bool = True
    # None behaves as "high_first", with a warning when priorities are met.
    priority_order: str | None = None
    # As on Redis: a worker's queues take turns, or go by the order given, or by their names.
    queue_order_strategy: str = "round_robin"
    # Called for each new connection.
    get_password: Callable[[], str] | None = None

    def __post_init__(self) -> None:
        self._require(
            "schema",
            isinstance(self.schema, str) and _SCHEMA_NAME.fullmatch(self.schema),
            "up to 63 letters, digits, hyphens and underscores",
        )
        self._require(
            "lease_seconds", _is_number(self.lease_seconds) and self.lease_seconds >= 1, "1 or more"
        )
        self._require("poll_seconds", _is_number(self.poll_seconds) and self.poll_seconds > 0, "above 0")
        self._require(
            "max_deliveries",
            type(self.max_deliveries) is int and self.max_deliveries >= 1,
            "a whole number, 1 or more",
        )
        self._require("notify", isinstance(self.notify, bool), "True or False")
        self._require("auto_migrate", isinstance(self.auto_migrate, bool), "True or False")
        if not (self.get_password is None or callable(self.get_password)):
            # The value is not shown, since it is most likely the password itself.
            raise ConfigurationError("The option get_password must be a function that returns the password.")
        self._require(
            "queue_order_strategy",
            self.queue_order_strategy in ("round_robin", "priority", "sorted"),
            '"round_robin", "priority" or "sorted"',
        )
        self._require(
            "priority_order",
            self.priority_order in (None, "high_first", "low_first"),
            '"high_first" (as RabbitMQ) or "low_first" (as Redis)',
        )

    def _require(self, name: str, holds: object, expected: str) -> None:
        if not holds:
            raise ConfigurationError(f"The option {name} must be {expected}, not {getattr(self, name)!r}.")

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "Options":
        """Unknown options are allowed: Kombu adds its own, and an app may keep its old broker's."""
        given = given or {}
        known = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - known - _FOREIGN:
            if close := difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.8):
                raise ConfigurationError(f"Unknown transport option {name!r}. Did you mean {close[0]!r}?")
        return cls(**{name: given[name] for name in known if name in given})

    @property
    def deadline_seconds(self) -> float:
        """How long the server may stay silent. Half a lease leaves time to reconnect and keep it."""
        return max(5.0, self.lease_seconds / 2)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
