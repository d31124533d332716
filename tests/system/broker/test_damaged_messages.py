"""Whatever a message holds, the worker lives on and the message ends."""

import bz2
import copy
import json
import lzma
import random
import resource
import uuid
import zlib

import pytest
from celery import chain, chord, group, states
from celery.exceptions import InvalidTaskError
from kombu.exceptions import DecodeError

from celery_workhorse import ConfigurationError, SizeLimitError
from tests.support import wait_until
from tests.system.broker import damage_tasks
from tests.system.broker.tasks import MODULE, runs

MEGABYTE = 1024 * 1024

# Python's own encoder could not write these, so they take the place of their names in a message's text.
DEEP = {f"@{levels}": "[" * levels + "]" * levels for levels in (40, 450, 900, 100_000)}
DEEP["@dicts"] = '{"a":' * 450 + "1" + "}" * 450

VALUES = [
    *(None, True, 0, -1, 5, 2**31, 10**30, 10**400, 0.5, float("nan"), float("inf")),
    *("", "5m", "\0", "\ud800", "²", "9" * 5000, random.Random(0).randbytes(2000).hex(), "x" * MEGABYTE),
    *([], [5], ["5m", "5m"], [None, None, None], [[], {}], [{"task": 5}], list(range(20_000))),
    *({}, {"a": 1}, {"task": "echo"}, {"task": "echo", "options": 5}, {"task": "x", "subtask_type": "chord"}),
    *({"__type__": "uuid", "__value__": 5}, {"__type__": "decimal", "__value__": "1"}),
    *DEEP,
]

# Beyond those that Celery writes. Each header becomes an attribute of the request.
MORE_HEADERS = [
    *("compression", "chord", "chain", "callbacks", "errbacks", "args", "kwargs", "headers", "delivery_info"),
    *("called_directly", "is_eager", "get", "update", "_children", "_protected"),
    *("contract_version", "contract_label", "contract_key_ids", "contract_encrypted", "contract_original"),
]


def cap_memory(worker, megabytes):
    """To so much more than each of its processes has now."""
    with open(f"/proc/{worker.pid}/task/{worker.pid}/children") as file:
        pids = [worker.pid, *map(int, file.read().split())]
    for pid in pids:
        with open(f"/proc/{pid}/statm") as file:
            most = int(file.read().split()[5]) * resource.getpagesize() + megabytes * MEGABYTE
        resource.prlimit(pid, resource.RLIMIT_DATA, (most, most))


def capped_worker(site, *arguments, **settings):
    worker = site.worker(
        damage_tasks.MODULE, "--task-events", *arguments, workhorse_defer_seconds=0.2, **settings
    )
    cap_memory(worker, 200)
    return worker


@pytest.fixture(scope="module")
def worker(shared_site):
    return capped_worker(shared_site)


@pytest.fixture
def app(shared_site, worker):
    return shared_site.app(damage_tasks.MODULE)


def held(site, task_id):
    ((envelope, body),) = site.query(
        "SELECT envelope, body FROM workhorse.message WHERE task_id = %s", task_id
    )
    return {"envelope": json.loads(envelope), "body": json.loads(body)}


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def text_of(value):
    text = json.dumps(value)
    for name, nested in DEEP.items():
        text = text.replace(f'"{name}"', nested)
    return text


def damaged(message, path, value):
    message = part = copy.deepcopy(message)
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    return message


def sound_messages(site, app):
    """One of each kind, taken out of a queue that no worker has."""
    echo, fail, errback = (app.tasks[name] for name in ("echo", "fail", "errback"))
    rest = [echo.s(), chord([echo.s()], echo.s())]
    old = site.app(damage_tasks.MODULE, task_protocol=1)
    sends = [
        lambda **options: echo.apply_async([1], time_limit=60, link=echo.s(), **options),
        lambda **options: chain(fail.s().set(**options).on_error(errback.s()), *rest).delay(),
        lambda **options: chord([app.tasks["flaky"].s(1).set(**options)], echo.s()).delay(),
        lambda **options: app.tasks["guarded"].apply_async([1, "hunter2"], **options),
        lambda **options: old.tasks["echo"].apply_async([1], **options),
    ]
    for send in sends:
        send(task_id=(task_id := str(uuid.uuid4())), queue="nobody")
        message = held(site, task_id)
        site.query("DELETE FROM workhorse.message WHERE task_id = %s", task_id)
        yield task_id, json.loads(json.dumps(message).replace('"nobody"', '"celery"'))


@pytest.mark.parametrize(
    ("seed", "values_each", "pool", "acks_late"),
    [
        (1, 1, "prefork", False),
        pytest.param(2, 3, "prefork", True, marks=pytest.mark.faults),
        pytest.param(3, 2, "threads", False, marks=pytest.mark.faults),
    ],
)
def test_whatever_a_message_holds_the_worker_lives_on_and_the_message_ends(
    site, seed, values_each, pool, acks_late
):
    worker = capped_worker(site, f"--pool={pool}", task_acks_late=acks_late)
    app, chance, cases, rows = site.app(damage_tasks.MODULE), random.Random(seed), {}, []
    for sound_id, sound in list(sound_messages(site, app)):
        task = sound["envelope"]["headers"].get("task") or sound["body"]["task"]
        paths = [*places(sound), *(("envelope", "headers", name) for name in MORE_HEADERS)][1:]
        if task == "fail":
            paths += [("body", 2, name) for name in (*sound["envelope"]["headers"], *MORE_HEADERS)]
        for path in paths:
            for value in chance.sample(VALUES, values_each):
                task_id, message = f"{seed}-{len(cases)}", damaged(sound, path, value)
                cases[task_id] = (task, path, repr(value)[:30])
                rows.append(
                    (task, task_id, *(text_of(part).replace(sound_id, task_id) for part in message.values()))
                )
    site.query(
        "INSERT INTO workhorse.message (queue, task, task_id, envelope, body) "
        "SELECT 'celery', a, b, c, convert_to(d, 'UTF8') "
        "FROM unnest(%s::text[], %s::text[], %s::text[], %s::text[]) given (a, b, c, d)",
        *map(list, zip(*rows, strict=True)),
    )

    def left():
        # A retry follows its message's routing key, which may now be that of a queue with no worker.
        rows = site.query("SELECT task_id FROM workhorse.message WHERE queue = 'celery' AND task IS NOT NULL")
        return [cases.get(task_id, task_id) for (task_id,) in rows]

    try:
        wait_until(lambda: not (worker.alive and left()), 30 + 5 * values_each)
    finally:
        assert (worker.alive, left()[:20]) == (True, [])
    assert app.tasks["add"].delay(1, 1).get(timeout=20) == 2
    ends = site.query(
        "SELECT DISTINCT ON (task_id) task_id, outcome, r.state FROM workhorse.attempt "
        "LEFT JOIN workhorse.result r USING (task_id) WHERE task_id = ANY (%s) ORDER BY task_id, id DESC",
        list(cases),
    )
    assert len(ends) == len(cases) > 400
    assert {outcome for _, outcome, _ in ends} >= {"succeeded", "failed", "undecodable"}
    assert [cases[task_id] for task_id, outcome, _ in ends if outcome == "worker_lost"] == []
    # Nobody waits for ever, unless the message now has another id or queue, or says that nobody waits.
    pending = [cases[task_id] for task_id, _, state in ends if state not in states.READY_STATES]
    pending = [case for case in pending if case[1][-1] not in ("id", "ignore_result", "routing_key")]
    assert not pending, "\n".join(map(str, pending))


@pytest.mark.parametrize(
    "options",
    [
        {"time_limit": "5m"},
        {"soft_time_limit": -1},
        {"task_id": "x" * 4000},
        {"task_id": "a\0"},
        {"retries": "1"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_call_that_no_worker_could_run_is_refused_in_its_caller_wherever_it_is_in_a_canvas(site, options):
    echo = site.app(MODULE).tasks["echo"]

    def bad():
        return echo.s().set(**options)

    for canvas in (
        bad(),
        echo.s() | bad(),
        echo.s() | echo.s() | group(echo.s(), bad()),
        group(echo.s(), bad()),
        chord([echo.s(), echo.s()], bad()),
        echo.s().on_error(bad()),
    ):
        with pytest.raises(ConfigurationError, match=r"was not sent.*must be"):
            canvas.delay()
    echo.delay()
    assert site.count("message") == 1


def test_a_stored_time_limit_that_is_no_pair_makes_a_dead_letter_and_nothing_runs(shared_site, app):
    last = chain(app.tasks["note"].si("limited").set(countdown=3600), app.tasks["echo"].s()).delay()
    shared_site.query(
        "UPDATE workhorse.message SET due_at = NULL, envelope = replace(envelope, %s, %s) WHERE task_id = %s",
        *('"timelimit":[null,null]', '"timelimit":5', last.parent.id),
    )
    with pytest.raises(InvalidTaskError, match="timelimit must be"):
        last.get(timeout=20, follow_parents=False)
    assert shared_site.count("dead_letter WHERE task_id = %s AND reason = 'undecodable'", last.parent.id) == 1
    assert runs(shared_site, "limited") == []


def test_a_time_limit_in_the_settings_that_is_no_number_stops_the_worker_at_its_start(site):
    worker = site.worker(MODULE, wait=False, task_time_limit="5m")
    worker.wait_for_log("time_limit must be a number of seconds")
    assert worker.popen.wait(30) != 0


def test_a_message_that_ends_its_worker_with_an_error_does_so_only_until_max_deliveries(site):
    site.settings["broker_transport_options"] = {"max_deliveries": 2}
    result = site.app(damage_tasks.MODULE).tasks["breaks_the_loop"].delay()
    for _ in range(2):
        worker = site.worker(damage_tasks.MODULE, "--concurrency=1", wait=False)
        assert worker.popen.wait(60) != 0
    site.worker(damage_tasks.MODULE, "--concurrency=1")
    assert "2 deliveries" in str(result.get(timeout=20, propagate=False))
    assert site.query("SELECT worker FROM workhorse.attempts_view") == [("worker2@test",)]


def test_the_producer_counts_what_a_message_expands_to(site):
    echo = site.app(MODULE).tasks["echo"]
    with pytest.raises(SizeLimitError, match="67,108,864"):
        echo.apply_async(["x" * 65 * MEGABYTE], compression="gzip")
    echo.apply_async(["x" * MEGABYTE], compression="gzip")
    assert site.count("message") == 1


@pytest.mark.parametrize("compression", ["gzip", "bzip2", "lzma"])
def test_a_message_that_expands_past_the_workers_memory_is_a_dead_letter(
    shared_site, app, worker, compression
):
    letters = b"x" * (10 * MEGABYTE)
    if compression == "gzip":
        stream = zlib.compressobj(1)
        body = b"".join([*(stream.compress(letters) for _ in range(30)), stream.flush()])
    else:
        body = (bz2.compress(letters) if compression == "bzip2" else lzma.compress(letters, preset=0)) * 30
    echo = app.tasks["echo"]
    result = echo.apply_async(compression=compression, countdown=3600)
    shared_site.query(
        "UPDATE workhorse.message SET body = %s, due_at = NULL WHERE task_id = %s", body, result.id
    )
    with pytest.raises(SizeLimitError):
        result.get(timeout=30)
    assert echo.apply_async(["neighbour"], compression=compression).get(timeout=20) == "neighbour"
    assert shared_site.count("dead_letter WHERE task_id = %s", result.id) == 1
    assert worker.alive


@pytest.mark.parametrize("column", ["envelope", "body"])
def test_a_message_that_fits_the_limit_and_not_the_workers_memory_is_a_dead_letter(
    shared_site, app, worker, column
):
    result = app.tasks["echo"].apply_async(countdown=3600)
    lists = "'[' || repeat('[],', 6000000) || '[]]'"
    shared_site.query(
        f"UPDATE workhorse.message SET due_at = NULL, {column} = "
        f"({lists})::{'bytea' if column == 'body' else 'text'} WHERE task_id = %s",
        result.id,
    )
    with pytest.raises(DecodeError):
        result.get(timeout=60)
    assert app.tasks["add"].delay(1, 1).get(timeout=20) == 2


def test_huge_headers_are_not_read_again_once_they_have_outlived_their_deliveries(shared_site, app):
    huge, small = (
        app.tasks["echo"].apply_async([1], headers={"note": "x" * size}, queue="nobody")
        for size in (2 * MEGABYTE, 1)
    )
    shared_site.query("UPDATE workhorse.message SET queue = 'celery', losses = 5 WHERE queue = 'nobody'")
    with pytest.raises(DecodeError):
        huge.get(timeout=20)
    assert small.get(timeout=20) == 1


@pytest.mark.parametrize("new_id", [uuid.uuid4, lambda: uuid.uuid4().int >> 70], ids=["uuid", "int"])
def test_an_id_need_not_be_text(shared_site, app, new_id):
    add, total = app.tasks["add"], app.tasks["total"]

    def step(*args):
        return add.s(*args).set(task_id=new_id())

    assert add.apply_async([1, 2], task_id=new_id()).get(timeout=20) == 3
    assert app.tasks["flaky"].apply_async([1], task_id=new_id()).get(timeout=20) == 1
    assert (step(1, 2) | step(3)).delay().get(timeout=20) == 6
    members = group(step(1, 1), step(2, 2)).apply_async(task_id=new_id())
    members.save()
    assert members.get(timeout=20) == app.GroupResult.restore(members.id, app=app).get(timeout=20) == [2, 4]
    body = total.s().set(task_id=new_id())
    assert chord([step(1, 1), step(2, 2)], body).delay().get(timeout=20) == 6
    later = add.apply_async([1, 2], task_id=new_id(), countdown=3600)
    later.revoke()
    wait_until(lambda: later.state == states.REVOKED)
