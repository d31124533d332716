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

    If the first call fails, expires or is revoked, so has each repeat. That frees the key, and so do a purge
    and a rollback. A late-ack task whose worker dies keeps it. With ``seconds``, the ``workhorse://`` result
    backend keeps the result that much longer.

    Where a call comes from matters:

    - From the task that holds the key, or its hooks, it is that task's next run. It takes the key over, and
      starts after its sender has ended.
    - ``retry()`` and ``replace()`` are the same task, which keeps its key.
    - In a group that is sent by itself, each repeat has the first call's id and value.
    - In a chain, a chord, a frozen group, ``link`` or ``link_error`` it is always enqueued and takes no key,
      because something may wait for its id. So is a call whose ``link`` already has a task id, which is how a
      chain looks under task protocol 1.

    A worker puts back a task that an open transaction has repeated, and tries it again within 10 s. That
    spends no retry, and transactions that begin to write later cannot hold it back.
    """

    by: Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    until: Literal["finished", "started"] = "finished"
    seconds: float | None = None


@dataclasses.dataclass(frozen=True)
class Debounce:
    """Run once calls with the same values of ``by`` have stopped for ``seconds``.

    The task gets the last call's arguments, and is due at most ``max_wait`` seconds after the first.

    It keeps the first call's id and queue, and gets the last call's priority and callbacks too. It does not
    start while an older call runs, and an older one that still waits for a retry then ends as revoked.
    """

    seconds: float
    _: dataclasses.KW_ONLY
    by: Sequence[str] | None = None
    max_wait: float | None = None


@dataclasses.dataclass(frozen=True)
class Concurrency:
    """At most ``limit`` tasks with the same values of ``by`` run at once.

    Tasks with one ``name`` share it.

    Keys take turns, even if the limit is never reached. Within a key, tasks start by priority and then in the
    order of their enqueue, and a retry goes to the back. A task that expires while it waits is ended when its
    turn comes. One that is terminated or passes its hard time limit keeps its slot until its function has
    ended or its process is gone.
    """

    limit: int
    _: dataclasses.KW_ONLY
    by: Sequence[str] = ()
    name: str | None = None


@dataclasses.dataclass(frozen=True)
class Rate:
    """At most ``limit`` tasks with the same values of ``by`` start in any ``per`` seconds.

    Tasks with one ``name`` share it.

    The period counts from when a process takes the task up, plus a small margin for the time until its
    function is called. The next task takes some milliseconds more to start, so with ``per`` under a quarter
    of a second you get less than the full rate.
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

    A task can have only one. A dead letter does not expire while it holds a key. With "skip", its redrive
    comes last. A call that is cancelled, expires or raises an error in ``throws`` holds nothing.

    A call from a producer without the task's code keeps its place too: later calls wait until a worker has
    worked out its key. If it has a countdown, it takes that place only once it is due.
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
