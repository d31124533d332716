"""Access to the generator of a lazy group, and to the value of an eager result.

A group that was given a generator sends each member as it is produced. Looking at its members through
the public interface would produce them early, and reading them twice at once skips some in Celery 5.5.
"""

from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from celery.utils.functional import _regen


def is_streaming(members: Any) -> bool:
    """Whether members are still to come. A generator expression counts as the list that it would give."""
    if not isinstance(members, _regen) or members._regen__done:
        return False
    return getattr(members._regen__it, "__name__", None) != "<genexpr>"


def keep_generators_name(original: Callable[..., Any], tasks: Any, app: Any) -> Any:
    """Wraps ``_maybe_group``, which puts every generator behind a generator expression of its own."""
    members = original(tasks, app)
    if isinstance(tasks, GeneratorType):
        members._regen__it.__name__ = tasks.__name__
    return members


def produced(members: Any) -> list[Any]:
    """The members that exist so far. A generator is not advanced."""
    return list(members._regen__consumed if isinstance(members, _regen) else members)


def reroute(members: Any, through: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Pass the members that are still to come through a generator, with no added look-ahead."""
    members._regen__it = through(iter(members._regen__it))


def set_eager_value(result: Any, value: Any) -> None:
    """An ``EagerResult`` has no setter."""
    result._result = value
