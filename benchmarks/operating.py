"""How long an operator waits for each page and list of a very full database, and what watching costs."""

import concurrent.futures
import contextlib
import html
import os
import re
import statistics
import time
import urllib.error
import urllib.request
from urllib.parse import parse_qsl, urlsplit

from celery import chain

from benchmarks.report import print_ratios, print_table
from benchmarks.rig import Rig
from benchmarks.tasks import ARGUMENTS, MODULE
from celery_workhorse import sync_contracts
from celery_workhorse.dashboard.formatting import REFRESH_FACTOR, REFRESH_SECONDS
from celery_workhorse.db import totals
from celery_workhorse.db.sql_files import qualify
from tests.support import wait_until
from tests.support.operating import Console

_SCALE = float(os.environ.get("OPERATING_SCALE", "1"))
_QUEUED, _HISTORY, _DEAD = (int(_SCALE * rows) for rows in (1_000_000, 5_000_000, 100_000))

_GOAL_SECONDS = 0.5

# One turn varies by more than watching costs. More turns would drain the backlog.
_WATCHED_TURNS = 3

# Copies of the first message. Of each hundred, five are scheduled and ten are in another queue.
_MESSAGES = """
INSERT INTO workhorse.message (queue, due_at, task, task_id, contract_version, envelope, body)
SELECT CASE WHEN n %% 10 = 0 THEN 'mail' ELSE queue END, CASE WHEN n %% 20 = 1 THEN now() + '1 day' END,
    task, new_id, contract_version, replace(envelope, task_id, new_id), body
FROM (SELECT * FROM workhorse.message ORDER BY id LIMIT 1) first,
    (SELECT n, md5('queued' || n)::uuid::text AS new_id FROM generate_series(%s::int, %s) n) copies
"""

_DEAD_LETTERS = """
INSERT INTO workhorse.dead_letter
    (died_at, enqueued_at, priority, queue, task, task_id, envelope, body, reason, error, traceback)
SELECT now() - (%(rows)s - n) * interval '1 s', enqueued_at, 0, queue, 'task' || n %% 20, new_id,
    replace(envelope, task_id, new_id), body, 'failed',
    format('%%s(''Order %%s failed'')', (ARRAY['TimeoutError', 'KeyError', 'OSError'])[n %% 3 + 1], n),
    repeat('  File "tasks.py", line 1, in work' || chr(10), 10)
FROM (SELECT * FROM workhorse.message ORDER BY id LIMIT 1) first,
    (SELECT n, md5('dead' || n)::uuid::text AS new_id FROM generate_series(1, %(rows)s) n) copies
"""

# Over two days. One in fifty has failed, and one in ten is the second step of a chain.
_ATTEMPTS = """
INSERT INTO workhorse.attempt (enqueued_at, started_at, finished_at, attempt, task, task_id, queue, worker,
    parent_id, outcome, error_type, arguments)
SELECT at, at, at, 1, 'task' || n %% 20, md5(n::text)::uuid, 'celery', 'celery@host',
    CASE WHEN n %% 10 = 0 THEN md5((n - 1)::text)::uuid END,
    CASE WHEN n %% 50 = 7 THEN 'failed' ELSE 'succeeded' END, CASE WHEN n %% 50 = 7 THEN 'OSError' END,
    '[[123456],{"customer":"customer-0000000042"}]'
FROM (SELECT n, now() - (1 - n::float8 / %(rows)s) * interval '2 days' AS at
      FROM generate_series(1, %(rows)s) n) times
"""

# Thirty days. Those before the history have a row only for every tenth minute.
_TOTALS = """
INSERT INTO workhorse.attempt_total
SELECT date_trunc('minute', now()) - minutes * interval '1 minute', 'task' || task, '', 'celery', outcome, n,
    n * 0.1, n * 0.5, workhorse.histogram(6, n), workhorse.histogram(8, n)
FROM generate_series(30 * 24 * 60 - 10, 1, -1) minutes, generate_series(0, 19) task,
    (VALUES ('succeeded', 85), ('failed', 2)) outcomes (outcome, n)
WHERE minutes <= 2 * 24 * 60 OR minutes % 10 = 0
"""

_INDEXES = """
SELECT indexname, indexdef FROM pg_indexes
WHERE schemaname = 'workhorse' AND tablename IN ('message', 'attempt') AND indexname NOT LIKE '%pkey'
"""

# What no link leads to: the filters that few rows or none match are the slowest.
_TYPED_PAGES = [
    "/metrics",
    "/tasks/nothing",
    "/tasks?task=nothing",
    *(f"/tasks?state={state}" for state in ("running", "succeeded", "failed", "revoked")),
    "/tasks?state=succeeded&task=nothing",
    "/dead?text=order",
    "/dead?text=nothing&reason=failed",
]

_COMMANDS = [
    *("status", "queues list", "contracts list", "stats", "tasks list", "tasks list --queue mail"),
    *(f"tasks list --state {state}" for state in ("scheduled", "blocked", "running", "succeeded", "failed")),
    *("tasks list --task nothing", "tasks list --state succeeded --task nothing"),
    *("dead list", "dead list --group", "dead list --error OSError", "dead list --text nothing"),
]


def operating(postgres, folder, options):
    with contextlib.closing(Rig(folder, postgres.create_database("operating"), bench_release=1)) as rig:
        app = rig.app(MODULE)
        first_step = _fill(rig, app)
        server = rig.start(MODULE, "workhorse", "dashboard", "--port=0")
        address = wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", server.log), 60)[0]
        pages = _time_pages(address, ["/", *_TYPED_PAGES, f"/tasks?id={first_step}"])
        console = Console(app)
        commands = {
            line: _median_seconds(lambda line=line: console.at_terminal(*line.split()))
            for line in [*_COMMANDS, f"tasks show {first_step}"]
        }
        print(f"{_QUEUED:,} queued tasks, {_HISTORY:,} history rows and {_DEAD:,} dead letters.\n")
        _print_times("Page", pages)
        _print_times("Command, without Python's start", commands)
        # A confirmation is not refreshed.
        slowest = max((path for path in pages if "confirm=" not in path), key=pages.get)
        watched = ["/", "/tasks", "/dead", slowest, "/stats"][: options.rounds]
        with rig.working():
            rig.starts(1000)
            ratios = {path: _cost_of_watching(rig, address + path) for path in watched}
        print_ratios(
            [
                *((f"drain while `{path}` is watched, to none", r, None) for path, r in ratios.items()),
                (
                    "drain with a watcher, to none",
                    [r for turns in ratios.values() for r in turns],
                    (">=", 0.95),
                ),
            ]
        )


def _fill(rig, app):
    """Returns the id of a chain's first step, which is in the middle of the backlog."""
    sync_contracts(app)
    app.tasks["work"].delay(**ARGUMENTS)
    # Building an index afterwards is several times faster than filling it row by row.
    indexes = rig.query(_INDEXES)
    rig.query("; ".join(f"DROP INDEX workhorse.{name}" for name, _ in indexes))

    def run(statement, rows=None):
        if rows is not None:
            statement %= {"rows": rows}
        rig.query(f"SET maintenance_work_mem = '512MB'; {statement}")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        history = pool.submit(run, _ATTEMPTS, _HISTORY)
        rig.query(_MESSAGES, 1, _QUEUED // 2)
        last = chain(app.tasks["stored"].si(**ARGUMENTS) for _ in range(2)).delay()
        rig.query(_MESSAGES, _QUEUED // 2 + 1, _QUEUED)
        run(_DEAD_LETTERS, _DEAD)
        run(qualify(_TOTALS, "workhorse").decode())
        history.result()
        list(pool.map(run, [definition for _, definition in indexes]))
    while totals.tidy(app.backend.database):
        pass
    rig.query("VACUUM ANALYZE")
    rig.query("CHECKPOINT")
    return last.parent.id


def _get(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            if url.endswith("/tasks/nothing") and error.code == 404:
                return ""
        raise SystemExit(f"{url} answered with the status {error.code}.") from None


def _seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _median_seconds(action):
    return statistics.median(_seconds(action) for _ in range(3))


def _time_pages(address, first):
    """Follows the links from these pages, and times one page of each kind."""
    times, waiting, kinds = {}, [(path, 0) for path in first], set(map(_kind, first))
    while waiting:
        path, depth = waiting.pop(0)
        bodies = []
        times[path] = _median_seconds(lambda path=path, bodies=bodies: bodies.append(_get(address + path)))
        # Further on, links only combine the same filters in other ways.
        links = re.findall(r'<a [^>]*href="(/[^"#]*)', bodies[0]) if depth < 2 else []
        for link in map(html.unescape, links):
            # A search of the whole queue is asked for as one that takes longer.
            if (kind := _kind(link, path)) not in kinds and "search=all" not in link:
                kinds.add(kind)
                waiting.append((link, depth + 1))
    return times


def _kind(link, source=""):
    """Pages of one kind differ only in names and ids. A task's kind is that of the list that leads to it."""
    path, query = urlsplit(link)[2:4]
    if path.startswith("/tasks/") and source:
        return "task", urlsplit(source).path[:6], dict(parse_qsl(urlsplit(source).query)).get("state")
    values = dict(parse_qsl(query))
    if values.keys() & {"after", "before", "confirm"}:
        return path, "after" in values, "confirm" in values, "selected" in values, values.get("state")
    return path, *sorted(values), *(values.get(name) for name in ("state", "span", "since"))


def _print_times(heading, times):
    rows = sorted(times.items(), key=lambda item: -item[1])
    print_table(
        [heading, "ms", f"<= {1000 * _GOAL_SECONDS:.0f}"],
        [(f"`{name}`", f"{1000 * s:,.0f}", "met" if s <= _GOAL_SECONDS else "missed") for name, s in rows],
    )


def _cost_of_watching(rig, url):
    """Each turn is a refresh and the rest that the page's script takes after it, between two quiet spells."""

    def rate(action):
        before = rig.started
        seconds = _seconds(action)
        if rig.started == before:
            raise SystemExit("The worker has stopped, or has drained the whole backlog.")
        return (rig.started - before) / seconds

    def watch():
        time.sleep(max(REFRESH_SECONDS, REFRESH_FACTOR * _seconds(lambda: _get(url))))

    def rest():
        time.sleep(REFRESH_SECONDS)

    ratios, before = [], rate(rest)
    for _ in range(_WATCHED_TURNS):
        watched, after = rate(watch), rate(rest)
        ratios.append(watched / statistics.mean([before, after]))
        before = after
    return ratios
