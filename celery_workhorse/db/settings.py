"""The app's settings that the broker follows, checked as they are read."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from celery_workhorse.contracts.sensitive_names import DEFAULT_PATTERNS, Patterns, pattern_problem
from celery_workhorse.db.errors import ConfigurationError

# A century keeps the arithmetic inside the range of PostgreSQL's timestamps.
_LONGEST_DAYS = 36500

# A name is stored with every attempt.
_LONGEST_RELEASE = 200


def defer_seconds(conf: Mapping[str, Any]) -> float:
    return _number(conf, "workhorse_defer_seconds", 3600, _LONGEST_DAYS * 86400)


def dead_letter_days(conf: Mapping[str, Any]) -> float | None:
    """None keeps them."""
    if conf.get("workhorse_dead_letter_days", True) is None:
        return None
    return _number(conf, "workhorse_dead_letter_days", 14, _LONGEST_DAYS) or None


def release(conf: Mapping[str, Any]) -> str | None:
    source, name = "setting workhorse_release", conf.get("workhorse_release")
    if name is None:
        source, name = "variable WORKHORSE_RELEASE", os.environ.get("WORKHORSE_RELEASE", "")
    # A build's number will do, but not a float, which makes 1.10 the same as 1.1.
    text = str(name).strip()
    if not isinstance(name, str | int) or isinstance(name, bool) or not _is_release(text):
        raise ConfigurationError(
            f"The {source} must be one line of text with at most {_LONGEST_RELEASE} characters, "
            f"such as a version or a commit's hash, not {name!r}."
        )
    return text or None


def _is_release(text: str) -> bool:
    return text.isprintable() and len(text) <= _LONGEST_RELEASE


def sensitive_keys(conf: Mapping[str, Any]) -> Patterns:
    patterns = conf.get("workhorse_sensitive_keys")
    if patterns is None:
        return DEFAULT_PATTERNS
    if not isinstance(patterns, list | tuple | set | frozenset):
        raise ConfigurationError(
            "The setting workhorse_sensitive_keys must be a list of patterns, "
            f'such as [*SENSITIVE_KEYS, "iban"], not {patterns!r}.'
        )
    for pattern in patterns:
        if problem := pattern_problem(pattern):
            raise ConfigurationError(f"The setting workhorse_sensitive_keys has {pattern!r}, but {problem}.")
    return frozenset(patterns)


class History(NamedTuple):
    # "declared", "full", "no_arguments" or "off".
    mode: str
    days: float
    rows: int


def history(conf: Mapping[str, Any]) -> History:
    mode = conf.get("workhorse_history", "declared")
    if mode not in ("declared", "full", "no_arguments", "off"):
        raise ConfigurationError(
            'The setting workhorse_history must be "declared", "full", "no_arguments" or "off", '
            f"not {mode!r}."
        )
    days = _number(conf, "workhorse_history_days", 3, _LONGEST_DAYS)
    return History(mode, days, int(_number(conf, "workhorse_history_rows", 5_000_000, 10**15)))


def _number(conf: Mapping[str, Any], name: str, default: float, most: float) -> float:
    value = conf.get(name, default)
    if type(value) not in (int, float) or not 0 <= value <= most:
        raise ConfigurationError(f"The setting {name} must be a number from 0 to {most}, not {value!r}.")
    return float(value)
