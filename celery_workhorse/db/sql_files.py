"""The package's SQL files, and how a statement is aimed at one schema and one revision of the functions.

The statements that read the queue are functions for two reasons. Their plans stay cached behind a transaction
pooler. And they can forbid the sequential scan that the planner would choose, and then keep, for a table that
was empty when it was last analyzed.
"""

import functools
import hashlib
import re
from importlib import resources

# Users call these, so they have no revision in their names, and each release replaces them.
PUBLIC_FUNCTIONS = ("enqueue", "histogram_bounds")


def read(*path: str) -> str:
    file = resources.files(__package__)
    for part in path:
        file /= part
    return file.read_text("utf-8")


@functools.cache
def folder(name: str) -> dict[str, str]:
    """The text of each file, by its name without the ending, in the order of the names."""
    files = sorted(file.name for file in (resources.files(__package__) / name).iterdir())
    return {file.removesuffix(".sql"): read(name, file) for file in files if file.endswith(".sql")}


@functools.cache
def own_functions() -> dict[str, str]:
    """Those that only this package calls. Each release has its own, so that two can run side by side."""
    return {name: text for name, text in folder("functions").items() if name not in PUBLIC_FUNCTIONS}


@functools.cache
def revision() -> str:
    """Any change to a function, a view or a trigger gives another."""
    texts = [*folder("functions").values(), read("views.sql"), read("triggers.sql")]
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:8]


@functools.lru_cache(maxsize=512)
def qualify(sql: str, schema: str) -> bytes:
    """Statements are written for the schema ``workhorse``, and with the plain names of functions."""

    def qualified(found: re.Match[str]) -> str:
        # The name of an advisory lock ends in a quote, and is the same in every revision.
        is_own = found[1] in own_functions() and not found[2]
        return f'"{schema}".{found[1]}{f"_{revision()}" if is_own else found[2]}'

    return re.sub(r"workhorse\.(\w*)('?)", qualified, sql).encode()
