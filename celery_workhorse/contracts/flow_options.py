"""The task options ``unique`` and ``limits``. They are checked with their task, so errors can name it."""

import dataclasses
from collections.abc import Sequence
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Unique:
    """While a call waits or runs, another with the same values of ``by`` enqueues nothing.

    ``by`` has names of arguments, or JSON Pointers, and None means all the arguments. With
    ``until="started"`` the key is free once the task has started. ``seconds`` holds it for that long after
    the enqueue, even if the task has succeeded.
    """

    by: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    until: Literal["finished", "started"] = "finished"
    seconds: float | None = None


@dataclasses.dataclass(frozen=True)
class Debounce:
    """Run once calls with the same values of ``by`` have stopped for ``seconds``.

    The task gets the last call's arguments, and is due at most ``max_wait`` seconds after the first.
    """

    seconds: float
    _: dataclasses.KW_ONLY
    by: Sequence[str] | None = None
    max_wait: float | None = None


@dataclasses.dataclass(frozen=True)
class Concurrency:
    """At most ``limit`` tasks with the same values of ``by`` run at once.

    Tasks with one ``name`` share it.
    """

    limit: int
    _: dataclasses.KW_ONLY
    by: Sequence[str] = ()
    name: str | None = None


@dataclasses.dataclass(frozen=True)
class Rate:
    """At most ``limit`` tasks with the same values of ``by`` start in any ``per`` seconds.

    Tasks with one ``name`` share it.
    """

    limit: int
    _: dataclasses.KW_ONLY
    per: float = 1
    by: Sequence[str] = ()
    name: str | None = None


@dataclasses.dataclass(frozen=True)
class Ordered:
    """Calls with the same values of ``by`` run one at a time, in the order of their enqueue.

    A dead letter holds up the later calls until it is redriven or discarded, unless ``on_failure`` is
    "skip". Tasks with one ``name`` share the order.
    """

    by: Sequence[str] = ()
    _: dataclasses.KW_ONLY
    on_failure: Literal["hold", "skip"] = "hold"
    name: str | None = None


def flow_option_of(cls: type) -> str | None:
    """The name of the option in which a task class has one of our objects."""
    for name in ("unique", "limits"):
        given = getattr(cls, name, None)
        for one in given if isinstance(given, list | tuple) else [given]:
            if isinstance(one, Unique | Debounce | Concurrency | Rate | Ordered):
                return name
    return None
