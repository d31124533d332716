import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import (
    async_code,
    calls,
    capacity,
    checkpoints,
    consumers,
    contract,
    deploys,
    encryption,
    endurance,
    flow,
    holding,
    importing,
    mechanisms,
    migration,
    mixed_load,
    operating,
    peers,
    postgres_queues,
    profiles,
    redaction,
    scale,
    schedules,
    servers,
    tags,
)

PARTS = {
    "peers": peers.compare,
    "network": peers.compare_over_network,
    "postgres-queues": postgres_queues.compare,
    "mechanisms": mechanisms.gains,
    "waking": mechanisms.waking,
    "contract": contract.cost,
    "encryption": encryption.cost,
    "redaction": redaction.cost,
    "async": async_code.cost,
    "async-tasks": async_code.tasks,
    "flow": flow.cost,
    "fairness": flow.fairness,
    "pause": holding.pause,
    "queues": holding.many_queues,
    "checkpoints": checkpoints.cost,
    "stopping": checkpoints.stopping,
    "tags": tags.cost,
    "profile": profiles.profile,
    "calls": calls.functions,
    "backlog": scale.backlog,
    "size": scale.size,
    "crowd": scale.crowd,
    "capacity": capacity.needs,
    "consumers": consumers.throughput,
    "idle-consumers": consumers.idle,
    "blocked": deploys.blocked,
    "waiting": deploys.waiting,
    "gate": deploys.gate,
    "operating": operating.operating,
    "migration": migration.pause,
    "import": importing.speed,
    "schedules": schedules.many,
    "snapshot": endurance.snapshot,
    "expiry": endurance.expiry,
    "idle": endurance.idle,
    "steady": endurance.steady,
    "mixed": mixed_load.growth,
}


def _print_steal(before, after):
    """A virtual machine that waits for its host slows most the broker whose processes wait for each other."""
    busy = (sum(after) - after.idle - after.iowait) - (sum(before) - before.idle - before.iowait)
    print(f"Steal time: {(after.steal - before.steal) / busy:.0%} of the busy time.\n", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="tox -e bench --", description="Prints Markdown tables.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--backlog", type=int, default=1_000_000, help="messages queued in the migration and the pause"
    )
    parser.add_argument("--minutes", type=int, default=10, help="of the steady run and the mixed one")
    parser.add_argument("--schedules", type=int, default=100_000, help="of which a tenth fall due together")
    parser.add_argument("--queue-tasks", type=int, default=3000, help="in a drain of postgres-queues")
    parser.add_argument(
        "--queues-env", type=Path, default=".tox/postgres-queues", help="where to install the other queues"
    )
    parser.add_argument("--plot", type=Path, help="where to save a picture of the peers")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, Celery {version('celery')}\n")
    for part in options.only:
        # A new server each time, so that no part pays for vacuuming after another.
        with tempfile.TemporaryDirectory() as folder, servers.Postgres() as postgres:
            print(
                f"## {part} (PostgreSQL {(postgres.folder / 'PG_VERSION').read_text().strip()})\n", flush=True
            )
            before = psutil.cpu_times()
            PARTS[part](postgres, Path(folder), options)
            _print_steal(before, psutil.cpu_times())


main()
