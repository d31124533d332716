"""The patterns of ``workhorse_sensitive_keys``, and which names they match."""

import functools
import itertools
import re

Patterns = frozenset[str]

# A word that ends no harmless one needs no break before it, so that "csrftoken" and "PGPASSWORD" match.
SENSITIVE_KEYS = (
    *("*password", "*passwords", "*password[0-9]", "*password_confirm", "*password_confirmation"),
    *("*password_hash", "*passwd", "*_pwd", "*_pass", "*passphrase", "*passcode"),
    *("*secret", "*secrets", "*token", "*_jwt", "*_otp", "*credential", "*credentials"),
    *("*api_key", "*api_keys", "*access_key", "*secret_key", "*private_key", "*signing_key"),
    *("*encryption_key", "*session_key", "*_auth", "*authorization", "*cookie", "*cookies"),
    *("*_dsn", "*connection_string", "*card_number", "*credit_card", "*_cvv", "*_cvc", "*_ssn"),
)
DEFAULT_PATTERNS: Patterns = frozenset(SENSITIVE_KEYS)
EVERY_NAME: Patterns = frozenset("*")

_LONGEST_PATTERN = 200

# The keys of a payload may be data, so the memory of names needs a limit.
_MOST_REMEMBERED = 10_000

_WORD_BREAK = re.compile(
    r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=[^\W\d])|(?<=[^\W\d])(?=\d)"
)
_PART = re.compile(r"\[!?(?:[^\W_](?:-[^\W_])?)+\]|.", re.DOTALL)


def pattern_problem(pattern: object) -> str | None:
    if not isinstance(pattern, str) or not 0 < len(pattern) <= _LONGEST_PATTERN:
        return f"a pattern is a string of 1 to {_LONGEST_PATTERN} characters"
    parts = _PART.findall(pattern)
    if "[" in parts or "]" in parts:
        return "brackets must hold letters, digits or ranges of them, as in [0-9]"
    if not set("/\\^$|+(){},").isdisjoint(parts):
        return "a pattern is one name with the wildcards *, ? and [...], and no pointer or regular expression"
    if not any(part in "*?" or part[0] == "[" or part.isalnum() for part in parts):
        return "a pattern needs a letter, a digit or a wildcard"
    try:
        re.compile(_expression(pattern, 0))
    except re.error:
        return "a range in its brackets runs backwards"
    return None


class Names:
    """Get one from ``names_matching``."""

    def __init__(self, patterns: Patterns) -> None:
        expressions = [_expression(pattern, number) for number, pattern in enumerate(sorted(patterns))]
        self._match = re.compile("|".join(expressions) or "(?!)").match
        self.are_off = not patterns
        # Then also an argument whose name is unknown matches.
        self.match_all = patterns >= EVERY_NAME
        # Names that are known not to match, so that all the keys of a dict take one set operation.
        self.harmless: set[object] = set()
        self._matching: set[object] = set()

    def match(self, name: object) -> bool:
        if name in self.harmless:
            return False
        if name in self._matching:
            return True
        text = name.decode(errors="replace") if isinstance(name, bytes) else name
        if not isinstance(text, str):
            return self.match_all
        words = "_".join(filter(None, _WORD_BREAK.split(text))).casefold()
        matches = self._match(f"_{words[::-1]}_") is not None
        if len(text) <= _LONGEST_PATTERN:
            known = self._matching if matches else self.harmless
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            known.add(name)
        return matches


@functools.lru_cache(maxsize=128)
def names_matching(patterns: Patterns) -> Names:
    return Names(patterns)


def _expression(pattern: str, number: int) -> str:
    """For a name that is written backwards, with ``_`` around each word.

    Backwards, because most patterns fix the end of a name, and so fail at its last letter.
    """
    parts = reversed(_PART.findall(pattern.casefold()))
    runs = [(is_star, list(run)) for is_star, run in itertools.groupby(parts, "*".__eq__)]
    expression = ""
    for index, (is_star, run) in enumerate(runs):
        if is_star:
            continue
        is_first, is_last = index == 0, index == len(runs) - 1
        letters = [_letter(part) for part in run]
        # A word break counts only beside a star. Between two letters the name may have one or not.
        text = "_?".join(filter(None, letters))
        text = "_" * (is_first or not letters[0]) + text + "_" * (bool(text) and (is_last or not letters[-1]))
        if is_last:
            expression += rf"{text}\Z" if is_first else rf".*{text}\Z"
        elif is_first:
            expression += text
        else:
            # The first occurrence is final. Trying the others would take a power of the name's length.
            group = f"run{number}_{index}"
            expression += f"(?=(?P<{group}>.*?{text}))(?P={group})"
    return f"(?:{expression})"


def _letter(part: str) -> str:
    """Empty for a word break."""
    if part == "?":
        return "[^_]"
    if part.startswith("["):
        return f"(?!_){part.replace('!', '^')}"
    return part if part.isalnum() else ""
