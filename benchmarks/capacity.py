"""What a steady rate of tasks takes from the server, from each publish to its stored result."""

import contextlib
import time

from benchmarks.report import Samples
from benchmarks.rig import Rig
from benchmarks.servers import WAL_BYTES
from benchmarks.tasks import ARGUMENTS, MODULE

_RATES = (100, 1000)
_SECONDS = 30

_SESSIONS = """
SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
"""


def _send(task, rate, seconds):
    """One at a time and evenly spaced, which leaves a worker little to batch."""
    began = time.monotonic()
    for number in range(rate * seconds):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        task.delay(**ARGUMENTS)


def _load(samples, postgres, rig, rate):
    def measures():
        return time.monotonic(), postgres.cpu_seconds(), rig.query(WAL_BYTES)[0][0]

    def row_bytes(table):
        return rig.query(f"SELECT pg_total_relation_size('workhorse.{table}')")[0][0] / rig.count(table)

    task, name = rig.app(MODULE).tasks["stored"], f"{rate:,} tasks/s"
    with rig.working(task_acks_late=False):
        _send(task, rate, 3)
        rig.starts(3 * rate)
        before = measures()
        _send(task, rate, _SECONDS)
        sessions = rig.query(_SESSIONS)[0][0]
        last = rig.starts((3 + _SECONDS) * rate)[-1]
        seconds, cpu, wal = (after - first for first, after in zip(before, measures(), strict=True))
    samples.add("reached, tasks/s", name, rate * _SECONDS / (last - before[0]))
    samples.add("connections", name, sessions)
    samples.add("server's cores", name, cpu / seconds)
    samples.add("WAL, bytes a task", name, wal / (rate * _SECONDS))
    samples.add("history, bytes a task", name, row_bytes("attempt"))
    samples.add("result, bytes", name, row_bytes("result"))


def needs(postgres, folder, options):
    samples = Samples()
    for number in range(options.rounds):
        for rate in _RATES:
            with contextlib.closing(Rig(folder, postgres.create_database(f"load{number}_{rate}"))) as rig:
                _load(samples, postgres, rig, rate)
    samples.print_medians()
