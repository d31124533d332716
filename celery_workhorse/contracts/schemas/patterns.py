"""The regular expressions of ``pattern`` and ``patternProperties``."""

import functools
import re

import jsonschema_rs

from celery_workhorse.contracts.schemas.limits import MAX_BACKTRACKING_STEPS

LINEAR = jsonschema_rs.RegexOptions()
BACKTRACKING = jsonschema_rs.FancyRegexOptions(backtrack_limit=MAX_BACKTRACKING_STEPS)

_ESCAPE = r"\\[pPu]\{\w[\w=]*\}|\\."
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\{{\d*,\d+\}}|\{{\d+,?\}}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SHORTHAND = re.compile(r"\\[dDsSwWpP]")
_RESPELLED = {"{": r"\{", "}": r"\}", r"\Z": "$", "[^]": r"[\s\S]"}


@functools.lru_cache(maxsize=4096)
def engine_for(pattern: str) -> jsonschema_rs.RegexOptions | jsonschema_rs.FancyRegexOptions | None:
    """The linear engine if it can run the pattern. None if neither can."""
    for engine in (LINEAR, BACKTRACKING):
        try:
            jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=engine)
        except ValueError:
            continue
        return engine
    return None


def respelled(pattern: str) -> str:
    """Rewrites spellings that JavaScript or Python accept and the validator does not, like ``[\\w-.]``."""
    if engine_for(pattern):
        return pattern
    return "".join(
        _RESPELLED.get(token) or (_with_literal_hyphens(token) if token.startswith("[") else token)
        for token in _TOKEN.findall(pattern)
    )


def _with_literal_hyphens(character_class: str) -> str:
    tokens = _CLASS_TOKEN.findall(character_class)
    for index, token in enumerate(tokens):
        if token == "-" and (_SHORTHAND.match(tokens[index - 1]) or _SHORTHAND.match(tokens[index + 1])):
            tokens[index] = r"\-"
    return "".join(tokens)
