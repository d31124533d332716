"""What a producer process measures. Each function returns numbers."""

import contextlib
import functools
import gc
import itertools
import os
import statistics
import time

from celery import chord, group

from benchmarks import calls
from benchmarks.tasks import ARGUMENTS, STAMP
from tests.support.app import app

# Nobody consumes this queue.
_PARKED = "parked"


def _seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _median_ms(action, times):
    action()
    return 1000 * statistics.median(_seconds(action) for _ in range(times))


def _purge_parked():
    with app.connection_for_write() as connection:
        connection.default_channel.queue_purge(_PARKED)


def delay_rate(count, name="work"):
    task = app.tasks[name]
    # The first call connects and declares.
    task.delay(**ARGUMENTS)

    def publish():
        for _ in range(count - 1):
            task.delay(**ARGUMENTS)

    seconds = _seconds(publish)
    with app.producer_or_acquire() as producer:
        getattr(producer.channel, "save", lambda: None)()
    return (count - 1) / seconds


def delay_rates_in_turns(names, turns, count):
    """For each task, its rate in each turn."""
    rates = [[delay_rate(count, name) for name in names] for _ in range(turns)]
    return [list(column) for column in zip(*rates, strict=True)]


def delay_rates_with_and_without(keys, turns, count):
    """For the task with a contract: its rate in each turn with no key, and then with these."""
    rates = [[], []]
    for _ in range(turns):
        for column, setting in zip(rates, (None, keys), strict=True):
            app.conf.workhorse_encryption_keys = setting
            column.append(delay_rate(count, "checked"))
    return rates


def delay_rates_with_and_without_names(arguments, turns, count):
    """For the plain task: its rate in each turn with no sensitive names, and then with the default ones."""
    from celery_workhorse.task.registry import ContractRegistry

    def publish():
        for _ in range(count):
            task.delay(**arguments)

    task, rates = app.tasks["anything"], [[], []]
    for _ in range(turns):
        for column, setting in zip(rates, ([], None), strict=True):
            app.conf.workhorse_sensitive_keys = setting
            ContractRegistry.reset(app)
            task.delay(**arguments)
            column.append(count / _seconds(publish))
    return rates


def delay_rates_with_new_keys(names, turns, count):
    """For each task, its rate in each turn. No two calls have the same ``order_id``."""
    numbers, rates = itertools.count(time.time_ns()), [[] for _ in names]

    def publish(task):
        for _ in range(count):
            task.delay(**{**ARGUMENTS, "order_id": next(numbers)})

    for _ in range(turns):
        for column, name in zip(rates, names, strict=True):
            column.append(count / _seconds(functools.partial(publish, app.tasks[name])))
    return rates


def send_many(name, count, keys, arguments=None, by="order_id", first_key=0):
    """Returns the time, by ``time.monotonic``, just before the last of them were committed."""
    for start in range(0, count, 5000):
        numbers = range(start, min(count, start + 5000))
        members = [
            app.tasks[name].s(**{**(arguments or ARGUMENTS), by: first_key + n % keys}) for n in numbers
        ]
        began = time.monotonic()
        group(members).delay()
    return began


def delay_us(kind, times):
    """What one ``delay()`` is made of: the message goes nowhere, into a bare table, or into the queue."""
    from celery_workhorse.broker import publishing

    database = app.connection_for_write().transport.database
    database.run("CREATE TABLE IF NOT EXISTS bare (body bytea)")
    row = os.urandom(1300)
    if kind == "nowhere":
        publishing.publish = lambda *_: None
    elif kind == "bare":
        publishing.publish = lambda *_: database.run("INSERT INTO bare VALUES ($1)", row, prepare=True)
    return 1e6 / delay_rate(times)


def profile_delay(name, count, path):
    delay_rate(2, name)
    with calls.new_profile() as profile:
        delay_rate(count, name)
    profile.dump_stats(path)
    return count


def round_trip_ms(times):
    return _median_ms(lambda: app.tasks["stored"].delay(**ARGUMENTS).get(timeout=60), times)


def round_trip_parts(times):
    """For each trip, the times at which it began, was published, and had its result."""
    trips = []
    for _ in range(times):
        began = time.monotonic()
        result = app.tasks["stored"].delay(**ARGUMENTS)
        published = time.monotonic()
        result.get(timeout=60)
        trips.append([began, published, time.monotonic()])
    return trips


def chord_parts(size):
    """The same three times, for one chord."""
    chord_ms(4, 1)
    began = time.monotonic()
    members = [app.tasks["stored"].s(**ARGUMENTS) for _ in range(size)]
    result = chord(members, app.tasks["length"].s()).delay()
    published = time.monotonic()
    result.get(timeout=60)
    return [began, published, time.monotonic()]


def payload_ms(size, times, name="length"):
    payload = os.urandom(size // 2).hex()
    return _median_ms(lambda: app.tasks[name].delay(payload).get(timeout=60), times)


def chord_ms(size, times):
    def run(size):
        members = [app.tasks["stored"].s(**ARGUMENTS) for _ in range(size)]
        assert chord(members, app.tasks["length"].s()).delay().get(timeout=100) == size

    run(4)
    return 1000 * statistics.median(_seconds(lambda: run(size)) for _ in range(times))


def group_rate(size, times):
    def publish():
        group([app.tasks["work"].s(**ARGUMENTS) for _ in range(size)]).apply_async(queue=_PARKED)

    milliseconds = _median_ms(publish, times)
    _purge_parked()
    return 1000 * size / milliseconds


def batch_rate(size, times):
    def publish():
        with app.producer_or_acquire() as producer, producer.batch():
            for _ in range(size):
                app.tasks["work"].apply_async(kwargs=ARGUMENTS, producer=producer, queue=_PARKED)

    milliseconds = _median_ms(publish, times)
    _purge_parked()
    return 1000 * size / milliseconds


def crowd_rate(producers, seconds):
    """Many processes publish at once."""
    task, (reader, writer) = app.tasks["work"], os.pipe()
    # Before the fork, so that the children have only their connections to make.
    task.delay(**ARGUMENTS)
    start = time.monotonic() + 2
    for _ in range(producers):
        if os.fork() == 0:
            task.delay(**ARGUMENTS)
            time.sleep(max(0, start - time.monotonic()))
            count = 0
            while time.monotonic() < start + seconds:
                task.delay(**ARGUMENTS)
                count += 1
            os.write(writer, STAMP.pack(count))
            os._exit(0)
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass
    counts = [count for (count,) in STAMP.iter_unpack(os.read(reader, producers * STAMP.size))]
    assert len(counts) == producers
    return sum(counts) / seconds


def fork_workers(count, arguments):
    import celery.apps.worker
    import celery.bin.celery  # noqa: F401

    import celery_workhorse.plugin  # noqa: F401

    gc.freeze()
    for number in range(count):
        if os.fork() == 0:
            app.worker_main(
                ["worker", "--pool=solo", "--without-mingle", f"--hostname=idle{number}", *arguments]
            )
            os._exit(0)
        # Spread over the poll's second, as workers that were started one by one are.
        time.sleep(0.13)
    os.wait()
