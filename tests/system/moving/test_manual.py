"""Follows docs/moving.md under load, with the commands and the code that the page has."""

import gc
import itertools
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from celery import chord

from tests.support import examples, wait_until
from tests.support.site import ROOT, Process
from tests.system.moving.tasks import MODULE, runs

pytestmark = [pytest.mark.faults, pytest.mark.timeout(400)]

PAGE = ROOT / "docs/moving.md"
MONTH = 30 * 86400


class Reader:
    """Types the page's commands, in a shell that keeps the page's exports."""

    def __init__(self, site, **variables):
        self.site = site
        self.sections = {
            section.partition("\n")[0]: "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", section)).splitlines()
            for section in PAGE.read_text().split("\n## ")
        }
        urls = self.sections.pop("# Moving from Redis or RabbitMQ")
        assert {line.partition("=")[0] for line in urls} == variables.keys()
        self.untyped = {line for lines in self.sections.values() for line in lines}
        self.exports = []
        self.environment = {
            **os.environ,
            **site.environment,
            **variables,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
        }
        code = examples.examples_in(PAGE)[0].blocks[0]
        (site.folder / code.file_name).write_text(
            f"{code.code}\nfrom {MODULE} import register\n"
            f"app.conf.update(test_folder={str(site.folder)!r}, worker_concurrency=2)\nregister(app)\n"
        )

    def commands(self, heading):
        (lines,) = [lines for title, lines in self.sections.items() if title.startswith(heading)]
        self.exports += [line for line in lines if line.startswith("export ")]
        self.untyped -= set(self.exports)
        return [line for line in lines if line not in self.exports]

    def _shell(self, line):
        self.untyped.discard(line)
        return ["bash", "-c", "\n".join([*self.exports, f"exec {line}"])]

    def run(self, line, code=0, **variables):
        environment = {**self.environment, **variables}
        done = subprocess.run(
            self._shell(line), cwd=self.site.folder, env=environment, capture_output=True, text=True
        )
        assert code in (done.returncode, None), done.stdout + done.stderr
        return done

    def start(self, line):
        log = self.site.folder / f"reader{len(self.site.processes)}.log"
        self.site.processes.append(Process(self._shell(line), self.environment, log, self.site.folder))
        return self.site.processes[-1]


class Producer(threading.Thread):
    """Sends every kind of call until it is stopped, and notes the runs that are to follow."""

    def __init__(self, name, app):
        super().__init__(name=name, daemon=True)
        self.tasks = app.tasks
        self.expected = []
        self._stopping = threading.Event()
        self.start()

    def run(self):
        mark, again, add, total = (self.tasks[name] for name in ("mark", "again", "add", "total"))
        for number in itertools.count():
            now, soon, retried, first, second, body = labels = [
                f"{self.name}{number}{end}" for end in "abcdef"
            ]
            mark.delay(now)
            mark.apply_async([soon], countdown=15)
            again.delay(retried, countdown=2)
            (mark.si(first) | mark.si(second).set(countdown=1)).delay()
            chord([add.s(1, 1), add.s(2, 2).set(countdown=1)], total.s(body)).delay()
            self.expected += labels
            if self._stopping.wait(0.1):
                return

    def wait_for_runs(self, site):
        """Of calls that it sends from now on."""
        sent = len(self.expected)
        wait_until(lambda: set(self.expected[sent:]) & set(runs(site)), 90, what=f"{self.name}'s tasks")

    def stop(self):
        self._stopping.set()
        self.join()


@pytest.fixture
def produce(site):
    started = []

    def start(name, app):
        started.append(Producer(name, app))
        return started[-1]

    yield start
    for producer in started:
        producer.stop()
    gc.collect()


# Celery gives each thread a Redis backend of its own, and leaves its sockets to the garbage collector.
@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")
@pytest.mark.parametrize("source", ["redis", "rabbitmq"])
def test_the_move_and_the_way_back_run_every_task_once(request, source, site, redis_url, produce):
    old_url = redis_url if source == "redis" else request.getfixturevalue("from_rabbitmq").url
    old_results = redis_url.replace("/0", "/1")
    reader = Reader(site, OLD=old_url, OLD_RESULTS=old_results, NEW=site.url)
    old_app = site.app(MODULE, broker_url=old_url, result_backend=old_results)
    (old_worker_command,) = reader.commands("6.")

    old_worker = reader.start(old_worker_command)
    mark, poll, total = (old_app.tasks[name] for name in ("mark", "poll", "total"))
    kept, revoked = (mark.apply_async(["next month"], countdown=MONTH) for _ in range(2))
    chord([old_app.tasks["add"].s(1, 1), poll.s()], total.s("half-finished")).delay()
    old = produce("old", old_app)
    old.wait_for_runs(site)
    old_app.control.revoke(revoked.id)

    for command in reader.commands("1."):
        reader.run(command)

    start_worker, ping = reader.commands("2.")
    new_worker = reader.start(start_worker)
    wait_until(lambda: "pong" in reader.run(ping, code=None).stdout, 90)

    assert reader.commands("3.") == []
    new = produce("new", site.app(MODULE))
    new.wait_for_runs(site)
    old.stop()

    (list_revoked,) = reader.commands("4.")
    wait_until(lambda: revoked.id in reader.run(list_revoked, code=None).stdout, 90)
    assert old_worker.stop() == 0

    preview, move, cancel = reader.commands("5.")
    assert "Would move" in reader.run(preview, code=None).stdout
    assert "part of a chord" in reader.run(move, code=1).stdout
    reader.run(cancel, ID=revoked.id)
    new.wait_for_runs(site)

    (site.folder / "release").touch()
    old_worker = reader.start(old_worker_command)
    bodies = {"half-finished", *(label for label in old.expected if label.endswith("f"))}
    wait_until(lambda: bodies <= set(runs(site)), 90, what="the old chords")
    assert old_worker.stop() == 0
    assert "Moved 0 tasks" in reader.run(move).stdout

    (list_queues,) = reader.commands("The way back")
    reader.start(old_worker_command)
    back = produce("back", old_app)
    back.wait_for_runs(site)
    new.stop()
    back.stop()
    only_next_month = re.compile(r"(?m)^celery +0 +1 +0 +0 ")
    wait_until(lambda: only_next_month.search(reader.run(list_queues).stdout), 90)
    assert site.query("SELECT task_id FROM workhorse.tasks_view") == [(kept.id,)]
    assert new_worker.stop() == 0

    expected = ["half-finished", *old.expected, *new.expected, *back.expected]
    wait_until(lambda: set(runs(site)) == set(expected), 90, what="every task")
    assert sorted(runs(site)) == sorted(expected)
    assert reader.untyped == set()
