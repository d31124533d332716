"""Runs Celery's own integration suite on this broker and backend. Further arguments go to pytest."""

import argparse
import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import celery

from celery_workhorse.embedded import Server
from tests.celery_suite.exceptions import EXCEPTIONS
from tests.celery_suite.plugin import ALIAS
from tests.support import accepts, free_port, wait_until
from tests.support.site import ROOT

FILES = [f"t/integration/test_{name}.py" for name in ("canvas", "tasks", "inspect")]


def fetch_suite(folder):
    """The tests of the installed version, from its source distribution, without the source beside them."""
    download = ["download", "--quiet", "--no-deps", "--no-binary=celery", f"--dest={folder}"]
    subprocess.run([sys.executable, "-m", "pip", *download, f"celery=={celery.__version__}"], check=True)
    (archive,) = folder.glob("celery-*.tar.gz")
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    suite = folder / archive.name.removesuffix(".tar.gz")
    for name in ("celery", "celery.egg-info"):
        shutil.rmtree(suite / name)
    return suite


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, start_new_session=True, **options))

    @stack.callback
    def end():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    return process


def start_shard(stack, suite, server, number, options, pytest_arguments):
    # Whatever the backend, the suite's tasks report to their tests through Redis.
    port = free_port()
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    start(stack, redis, cwd=suite, stdout=subprocess.DEVNULL)
    wait_until(lambda: accepts(port), what="Redis")
    broker = server.create_database(f"shard{number}")
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "TEST_BROKER": broker,
        "TEST_BACKEND": f"{ALIAS}+{broker}",
        "REDIS_HOST": "127.0.0.1",
        "REDIS_PORT": str(port),
        "C_FORCE_ROOT": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--timeout=300", *FILES]
    command += ["-p", "celery.contrib.pytest", "-p", "tests.celery_suite.plugin", "-p", "no:cacheprovider"]
    command += [f"--shard={number}/{options.shards}", f"--outcomes={number}.json", *pytest_arguments]
    log = stack.enter_context((suite / f"{number}.log").open("wb"))
    return start(stack, command, cwd=suite, env=environment, stdout=log, stderr=log)


def report(outcomes, *, whole):
    """Returns whether the run counts as passed."""
    excepted = [name for name in outcomes["xfailed"] if name in EXCEPTIONS]
    outcomes["xfailed"] = [name for name in outcomes["xfailed"] if name not in EXCEPTIONS]
    stale = sorted(EXCEPTIONS.keys() - {*excepted}) if whole else []
    print(f"\nCelery {celery.__version__}: {len(outcomes['passed'])} passed")
    for title, names in {
        "listed exceptions": excepted,
        "skipped by the suite itself": outcomes["skipped"],
        "expected to fail by the suite itself": outcomes["xfailed"] + outcomes["xpassed"],
        "run again by the suite's own flaky marker": outcomes["rerun"],
        "FAILED": outcomes["failed"] + outcomes["error"],
        "STALE exceptions": stale,
    }.items():
        print(f"{len(names)} {title}", *sorted(names), sep="\n    ")
    return bool(outcomes["passed"]) and not (outcomes["failed"] or outcomes["error"] or stale)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--shards", type=int, default=4, help="the suite mostly sleeps, so shards overlap well"
    )
    options, pytest_arguments = parser.parse_known_args()
    outcomes = collections.defaultdict(list)
    sound = True
    with contextlib.ExitStack() as stack:
        suite = fetch_suite(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        server = stack.enter_context(Server())
        shards = [
            start_shard(stack, suite, server, n, options, pytest_arguments) for n in range(options.shards)
        ]
        for number, shard in enumerate(shards):
            if shard.wait():
                sound = False
                print((suite / f"{number}.log").read_text(errors="replace"), flush=True)
            for kind, names in json.loads((suite / f"{number}.json").read_text()).items():
                outcomes[kind] += names
    return 0 if report(outcomes, whole=not pytest_arguments) and sound else 1


if __name__ == "__main__":
    sys.exit(main())
