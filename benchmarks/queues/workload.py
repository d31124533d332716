"""The task that every queue runs, and the calls that its producer makes. It needs no library."""

import asyncio
import functools
import json
import os
import random
import struct
import time

from benchmarks.tasks import ARGUMENTS

RUNS_FILE = "BENCH_RUNS_FILE"

# A task's order_id, its start and its end.
RUN = struct.Struct("qdd")

# The first order_id of each kind of task, so that all kinds have arguments of one size.
EMPTY, SLOW, LONE = 100_000, 200_000, 300_000

_SLOW_SECONDS = 0.01


@functools.cache
def _runs_file():
    return os.open(os.environ[RUNS_FILE], os.O_WRONLY | os.O_APPEND)


def _record(order_id, start):
    os.write(_runs_file(), RUN.pack(order_id, start, time.monotonic()))


def run(order_id):
    start = time.monotonic()
    if SLOW <= order_id < LONE:
        time.sleep(_SLOW_SECONDS)
    _record(order_id, start)


async def run_async(order_id):
    start = time.monotonic()
    if SLOW <= order_id < LONE:
        await asyncio.sleep(_SLOW_SECONDS)
    _record(order_id, start)


def _calls(first, count):
    return [{**ARGUMENTS, "order_id": first + number} for number in range(count)]


def backlog(empty, slow):
    """Yields the arguments of each call, and then prints the calls a second."""
    first, *others = _calls(EMPTY, empty) + _calls(SLOW, slow)
    # The first call connects.
    yield first
    start = time.monotonic()
    yield from others
    print(len(others) / (time.monotonic() - start))


def lone_calls(count):
    """Yields each call's arguments once the worker is idle, and then prints when each call began."""
    path, pauses, moments = os.environ[RUNS_FILE], random.Random(0), []
    for arguments in _calls(LONE, count):
        size = os.path.getsize(path)
        moments.append(time.monotonic())
        yield arguments
        # Uneven, so that the calls do not fall in step with a worker's polls.
        time.sleep(pauses.uniform(0.06, 0.09))
        while os.path.getsize(path) == size:
            time.sleep(0.06)
    print(json.dumps(moments))
