import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import greenlet
import psycopg
import psycopg2
import pytest
import redis
import sqlalchemy
from celery import chord, group
from celery.exceptions import TimeoutError
from kombu import Exchange, Queue
from psycopg.adapt import Loader
from psycopg.rows import dict_row
from psycopg.types.string import StrDumper
from psycopg2.extras import RealDictCursor
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from celery_workhorse import ConfigurationError, ContractValidationError, publish_on
from celery_workhorse.beat import delete_schedule, list_schedules, set_schedule
from celery_workhorse.embedded import Server
from tests.contrib.transaction_tasks import MODULE
from tests.support import libpq_url


@pytest.fixture
def app(site):
    return site.app(MODULE)


@pytest.fixture
def echo(app):
    return app.tasks["echo"]


@pytest.fixture
def connection(site):
    with contextlib.closing(psycopg.connect(libpq_url(site.url))) as connection:
        yield connection


@pytest.fixture
def engine(site):
    engine = sqlalchemy.create_engine(site.url.replace("workhorse://", "postgresql+psycopg://"))
    yield engine
    engine.dispose()


@pytest.fixture
def psycopg2_connection(site):
    with contextlib.closing(psycopg2.connect(libpq_url(site.url), cursor_factory=RealDictCursor)) as made:
        yield made


@contextlib.contextmanager
def savepoint_in(connection):
    connection.cursor().execute("SAVEPOINT here")
    try:
        yield
    except ZeroDivisionError:
        connection.cursor().execute("ROLLBACK TO here")
        raise


@pytest.fixture(
    params=[
        "psycopg",
        "session on psycopg",
        "scoped_session on psycopg",
        "connection on psycopg",
        "psycopg2",
        "session on psycopg2",
        "connection on psycopg2",
    ]
)
def caller(request, site, connection, psycopg2_connection):
    """Something to enqueue on, and what opens a savepoint in it."""
    kind, _, driver = request.param.partition(" on ")
    if kind == "psycopg":
        yield connection, connection.transaction
        return
    if kind == "psycopg2":
        yield psycopg2_connection, lambda: savepoint_in(psycopg2_connection)
        return
    url = site.url.replace("workhorse://", f"postgresql+{driver}://")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    makers = {
        "session": lambda: Session(engine),
        "scoped_session": lambda: scoped_session(sessionmaker(engine)),
        "connection": engine.connect,
    }
    with contextlib.closing(makers[kind]()) as made:
        yield made, made.begin_nested


def queued(site):
    rows = site.query("SELECT task_id FROM workhorse.message WHERE task IS NOT NULL ORDER BY id")
    return [task_id for (task_id,) in rows]


def test_a_task_exists_only_once_its_transaction_commits(site, echo, caller):
    connection, _ = caller
    with publish_on(connection):
        first = echo.delay(1)
        assert queued(site) == []
        connection.commit()
        assert queued(site) == [first.id]

        echo.delay(2)
        connection.rollback()
        third = echo.delay(3)
        connection.commit()
    assert queued(site) == [first.id, third.id]


def test_a_savepoint_takes_back_only_its_own_tasks(site, echo, caller):
    connection, savepoint = caller
    with publish_on(connection):
        before = echo.delay(1)
        with contextlib.suppress(ZeroDivisionError), savepoint():
            echo.delay(2)
            raise ZeroDivisionError
        with savepoint():
            after = echo.delay(3)
    connection.commit()
    assert queued(site) == [before.id, after.id]


def test_a_bad_payload_raises_inside_the_transaction_and_leaves_it_usable(site, app, caller):
    connection, _ = caller
    ship = app.tasks["ship"]
    with publish_on(connection):
        before = ship.delay(1)
        for send in (ship.s("two").delay, group(ship.s(3), ship.s("four")).delay):
            with pytest.raises(ContractValidationError):
                send()
        after = ship.delay(5)
    connection.commit()
    assert queued(site) == [before.id, after.id]


@pytest.mark.parametrize("level", ["READ_COMMITTED", "REPEATABLE_READ", "SERIALIZABLE"])
def test_a_contract_that_is_synced_or_pinned_during_the_transaction_is_followed(site, app, connection, level):
    ship = app.tasks["ship"]
    connection.isolation_level = psycopg.IsolationLevel[level]
    connection.execute("SELECT 1")
    with publish_on(connection):
        ship.delay(1)
        site.query("UPDATE workhorse.contract_policy SET pinned = '1', revision = revision + 1")
        ship.delay(2)
        group(ship.s(3), ship.s(4)).delay()
    connection.commit()
    versions = site.query("SELECT contract_version FROM workhorse.message ORDER BY id")
    assert versions == [("2",), ("1",), ("1",), ("1",)]


@pytest.mark.parametrize("driver", ["connection", "psycopg2_connection"])
def test_canvases_commit_and_roll_back_whole_and_a_worker_runs_them(site, app, request, driver):
    connection = request.getfixturevalue(driver)
    site.worker(MODULE, "--pool=solo")
    add, total = app.tasks["add"], app.tasks["total"]

    def send():
        return [
            (add.s(1, 2) | add.s(3)).delay(),
            group(add.s(n, n) for n in range(3)).delay(),
            chord([add.s(n, n) for n in range(3)], total.s()).delay(),
            app.send_task("add", (4, 5), countdown=0.1),
        ]

    with publish_on(connection):
        send()
        connection.rollback()
        results = send()
    assert add.delay(0, 0).get(timeout=30) == 0
    assert site.count("result WHERE state IS NOT NULL") == 1
    assert site.count("chord") == 0

    connection.commit()
    assert [result.get(timeout=30) for result in results] == [6, [0, 2, 4], 6, 9]
    assert site.count("chord") == 1


def test_a_chord_works_with_its_results_in_another_database(site, postgres, connection):
    backend = postgres.create_database("results_apart")
    site.worker(MODULE, "--pool=solo", result_backend=backend)
    tasks = site.app(MODULE, result_backend=backend).tasks
    with connection.transaction(), publish_on(connection):
        result = chord([tasks["add"].s(1, 1), tasks["add"].s(2, 2)], tasks["total"].s()).delay()
    assert result.get(timeout=30) == 6


@pytest.mark.parametrize(("how", "outcome"), [("retry", "again"), ("replace", "replaced"), ("add", [0, 3])])
def test_a_task_that_rolls_back_around_its_own_follow_up_still_ends(site, app, how, outcome):
    site.worker(MODULE, "--pool=solo")
    call = app.tasks["rolls_back"].s(how)
    if how == "add":
        call = chord([call, app.tasks["add"].s(1, 2)], app.tasks["echo"].s())
    assert call.delay().get(timeout=30) == outcome


def test_none_enqueues_at_once_inside_a_block(site, echo, connection):
    with publish_on(connection):
        with publish_on(None):
            alert = echo.delay("alert")
        echo.delay("joined")
    connection.rollback()
    assert queued(site) == [alert.id]


def test_what_the_first_enqueue_installs_and_syncs_outlasts_its_rollback(site, app, connection):
    with publish_on(connection):
        app.tasks["ship"].delay(1)
    connection.rollback()
    assert site.count("message") == 0
    assert site.count("contract_version") == 2
    assert site.count("queue WHERE name = 'celery'") == 1


def test_a_chord_can_be_the_first_enqueue_on_an_empty_database(site, echo, connection):
    with connection.transaction(), publish_on(connection):
        chord([echo.s(1), echo.s(2)], echo.s()).delay()
    assert (site.count("chord"), len(queued(site))) == (1, 2)


def test_an_old_snapshot_routes_by_the_bindings_of_today(site, connection):
    topic = Exchange("orders", type="topic")
    queues = [Queue("all", topic, "#"), Queue("paid", topic, "*.paid")]
    echo = site.app(MODULE, task_queues=queues).tasks["echo"]
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.execute("SELECT 1")
    route = {"exchange": "orders", "exchange_type": "topic", "declare": queues}
    with publish_on(connection):
        echo.apply_async(routing_key="order.paid", **route)
        echo.apply_async(routing_key="order.sent", **route)
    connection.commit()
    assert site.query("SELECT queue FROM workhorse.message ORDER BY 1") == [("all",), ("all",), ("paid",)]
    assert site.count("dead_letter") == 0


def test_the_callers_row_factory_adapters_and_pipeline_change_nothing(site, echo):
    class Garbling(Loader):
        format = psycopg.pq.Format.BINARY

        def load(self, data):
            return "garbled"

    url = libpq_url(site.url)
    with psycopg.connect(url, row_factory=dict_row, cursor_factory=psycopg.ClientCursor) as connection:
        connection.adapters.register_dumper(str, StrDumper)
        for name in ("int4", "text", "float8", "bool"):
            connection.adapters.register_loader(name, Garbling)
        with publish_on(connection), connection.pipeline():
            results = [echo.delay("100%"), *group(echo.s(1), echo.s(2).set(countdown=9)).delay().results]
    assert queued(site) == [result.id for result in results]


@pytest.mark.parametrize("conforming", ["on", "off"])
def test_psycopg2_writes_the_rows_that_psycopg_does(site, echo, connection, psycopg2_connection, conforming):
    awkward = """NULL %s %(1)s $1 {a,"b"} 'c' \\ \\x00 ü 🐴"""
    due = datetime(2100, 1, 2, 3, 4, 5, 678, timezone(timedelta(hours=2)))
    psycopg2_connection.cursor().execute(
        f"SET standard_conforming_strings = {conforming}; SET extra_float_digits = -5"
    )
    for each in (connection, psycopg2_connection):
        with publish_on(each):
            options = {"queue": awkward, "serializer": "pickle", "priority": 3}
            one = echo.s(bytes(range(256))).set(task_id=awkward, **options)
            other = echo.s(awkward).set(task_id="NULL", eta=due, **options)
            one.delay()
            other.delay()
            group(one, other).delay()
        each.commit()
    rows = site.query(
        "SELECT queue, priority, task_id, contract_version, body, due_at FROM workhorse.message ORDER BY id"
    )
    assert [row[2] for row in rows] == [awkward, "NULL"] * 4
    assert [row[:5] for row in rows[4:]] == [row[:5] for row in rows[:4]]
    assert [row[5] for row in rows[1::2]] == [due] * 4


def test_another_schema_is_used(site, connection):
    echo = site.app(MODULE, broker_transport_options={"schema": "Jobs"}).tasks["echo"]
    with connection.transaction(), publish_on(connection):
        result = echo.delay()
    assert site.query('SELECT task_id FROM "Jobs".message') == [(result.id,)]


def test_threads_keep_to_their_own_transactions(site, echo):
    together = threading.Barrier(6)

    def work(number):
        with contextlib.closing(psycopg.connect(libpq_url(site.url))) as connection, publish_on(connection):
            together.wait(30)
            ids = [echo.delay(number).id for _ in range(5)]
            together.wait(30)
            connection.commit() if number % 2 else connection.rollback()
        return ids if number % 2 else []

    with ThreadPoolExecutor(6) as pool:
        committed = [task_id for ids in pool.map(work, range(6)) for task_id in ids]
    assert sorted(queued(site)) == sorted(committed)


def test_gevent_greenlets_keep_to_their_own_transactions(site):
    script = """
from gevent import monkey; monkey.patch_all()
import gevent, psycopg
from celery_workhorse import publish_on
from tests.support import libpq_url
from tests.support.app import app

def work(number):
    with psycopg.connect(libpq_url(app.conf.broker_url)) as connection, publish_on(connection):
        for step in range(3):
            app.send_task("echo", task_id=f"{number}-{step}")
            gevent.sleep(0)
        connection.commit() if number % 2 else connection.rollback()

gevent.joinall([gevent.spawn(work, number) for number in range(10)], raise_error=True)
"""
    site.python(MODULE, script)
    assert sorted(queued(site)) == [f"{number}-{step}" for number in (1, 3, 5, 7, 9) for step in range(3)]


def in_thread(context, action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(context.run, action).result()


def in_greenlet(context, action):
    return greenlet.greenlet(context.run).switch(action)


@pytest.mark.parametrize("elsewhere", [in_thread, in_greenlet])
def test_a_copied_context_is_refused_while_the_block_is_open_and_free_after(
    site, echo, connection, elsewhere
):
    with publish_on(connection):
        context = contextvars.copy_context()
        with pytest.raises(ConfigurationError, match="copied the context"):
            elsewhere(context, echo.delay)
        unrelated = elsewhere(contextvars.Context(), echo.delay)
    late = elsewhere(context, echo.delay)
    assert queued(site) == [unrelated.id, late.id]


def test_another_database_is_refused_and_its_transaction_stays_usable(site, postgres, echo):
    with psycopg.connect(libpq_url(postgres.url())) as other, publish_on(other):
        with pytest.raises(ConfigurationError, match=r'database "postgres", but the broker is "test\d+"'):
            echo.delay()
        assert other.execute("SELECT 1").fetchone() == (1,)
    assert queued(site) == []


def test_a_namesake_on_another_server_is_refused_but_a_restarted_server_is_not(site, connection):
    with Server(settings={"fsync": "off"}) as server:
        url = server.create_database(connection.info.dbname)
        echo = site.app(MODULE, broker_url=url, result_backend=url).tasks["echo"]
        with publish_on(connection), pytest.raises(ConfigurationError, match="on another server"):
            echo.delay()

        server.stop()
        server.start()
        with psycopg.connect(libpq_url(url)) as own, publish_on(own):
            result = echo.delay()
            assert own.execute("SELECT task_id FROM workhorse.message").fetchall() == [(result.id,)]


def test_a_role_without_rights_is_told_what_to_grant_and_that_is_enough(site, app, connection):
    echo = app.tasks["echo"]
    site.query("CREATE ROLE web")
    connection.execute("SET ROLE web")
    with publish_on(connection):
        with pytest.raises(ConfigurationError, match='role "web" may not enqueue'):
            echo.delay()
        connection.commit()
        site.query("GRANT USAGE ON SCHEMA workhorse TO web")
        site.query("GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA workhorse TO web")
        chord([echo.s(1), echo.s(2)], echo.s()).delay()
        connection.commit()
    assert len(queued(site)) == 2


@pytest.mark.parametrize("protocol", [1, 2])
def test_redis_is_refused_rather_than_published_to(site, redis_url, connection, protocol):
    app = site.app(MODULE, broker_url=redis_url, result_backend=None, task_protocol=protocol)
    echo = app.tasks["echo"]
    with redis.Redis.from_url(redis_url) as client:
        for send in (echo.delay, group(echo.s(), echo.s()).delay, lambda: app.send_task("elsewhere")):
            with publish_on(connection), pytest.raises(ConfigurationError, match="The broker is redis"):
                send()
        assert client.llen("celery") == 0
        echo.delay()
        assert client.llen("celery") == 1


def test_other_drivers_are_refused_by_name(site, echo, engine):
    sent = echo.delay()
    sqlite = sqlalchemy.create_engine("sqlite://")
    asynchronous = asyncio.run(psycopg.AsyncConnection.connect(libpq_url(site.url)))
    with sqlite.connect() as connection, Session(sqlite) as session:
        for given, named in [
            (connection, r"sqlite\+pysqlite"),
            (session, r"sqlite\+pysqlite"),
            (connection.connection.driver_connection, "sqlite3.Connection"),
            (engine, "Engine"),
            (asynchronous, "psycopg.AsyncConnection. .* `async with publish_on"),
        ]:
            with pytest.raises(ConfigurationError, match=named), publish_on(given):
                echo.delay()
    asyncio.run(asynchronous.close())
    sqlite.dispose()
    assert queued(site) == [sent.id]


def test_a_lost_connection_raises_and_nothing_is_published_around_it(site, echo, connection):
    with publish_on(connection):
        echo.delay()
        site.query("SELECT pg_terminate_backend(%s, 30000)", connection.info.backend_pid)
        with pytest.raises(psycopg.OperationalError):
            echo.delay()
    assert queued(site) == []


def test_it_works_as_a_decorator_and_as_a_synchronous_block_in_a_coroutine(site, echo, connection):
    @publish_on(connection)
    def send():
        return echo.delay()

    async def send_in_a_coroutine():
        with publish_on(connection):
            await asyncio.sleep(0)
            return echo.delay()

    results = [send(), send(), asyncio.run(send_in_a_coroutine())]
    assert queued(site) == []
    connection.commit()
    assert queued(site) == [result.id for result in results]


def test_it_needs_no_other_driver_and_no_framework(site):
    script = """
import sys
sys.modules.update(dict.fromkeys(["asyncpg", "django", "greenlet", "psycopg2", "sqlalchemy"]))
import asyncio, psycopg
from celery_workhorse import aio, publish_on
from tests.support import libpq_url
from tests.support.app import app

with psycopg.connect(libpq_url(app.conf.broker_url)) as connection, publish_on(connection):
    app.send_task("echo", task_id="sent")

async def main():
    connection = await psycopg.AsyncConnection.connect(libpq_url(app.conf.broker_url))
    async with connection, publish_on(connection):
        await aio.enqueue(app.signature("echo"), task_id="awaited")

asyncio.run(main())
"""
    site.python(None, script)
    assert queued(site) == ["sent", "awaited"]


def write(connection):
    statement = "CREATE TEMPORARY TABLE IF NOT EXISTS orders (id integer); INSERT INTO orders VALUES (1)"
    run(connection, statement)


def run(connection, statement):
    if hasattr(connection, "cursor"):
        connection.cursor().execute(statement)
    else:
        connection.execute(sqlalchemy.text(statement))


NEVER_COMMITTED = "enqueued after a commit"


@pytest.mark.parametrize("reads", [False, True])
def test_a_block_that_ends_with_only_tasks_after_its_commit_raises(site, echo, caller, reads):
    connection, _ = caller

    @publish_on(connection)
    def send():
        echo.delay(1)
        connection.commit()
        if reads:
            run(connection, "SELECT FROM pg_class")
        chord([echo.s()], echo.s()).delay()

    with pytest.raises(ConfigurationError, match=NEVER_COMMITTED):
        send()
    assert len(queued(site)) == 1
    connection.commit()
    assert len(queued(site)) == 2


def test_a_commit_of_what_was_written_before_the_block_counts_too(echo, caller):
    connection, _ = caller

    @publish_on(connection)
    def send():
        connection.commit()
        echo.delay()

    write(connection)
    with pytest.raises(ConfigurationError, match=NEVER_COMMITTED):
        send()


def test_a_decorated_function_that_commits_and_then_enqueues_raises(site, echo, engine):
    with Session(engine) as session:

        @publish_on(session)
        def place_order():
            write(session)
            session.commit()
            with publish_on(session):
                echo.delay()

        with pytest.raises(ConfigurationError, match=NEVER_COMMITTED):
            place_order()


def test_a_block_may_end_with_other_writes_open_and_never_hides_an_error(site, echo, caller):
    connection, _ = caller
    with publish_on(connection):
        sent = [echo.delay(1)]
        connection.commit()
        sent.append(echo.delay(2))
        write(connection)
    with contextlib.suppress(ZeroDivisionError), publish_on(connection):
        connection.commit()
        sent.append(echo.delay(3))
        raise ZeroDivisionError
    connection.commit()
    assert queued(site) == [result.id for result in sent]


def test_waiting_for_a_task_of_the_callers_open_transaction_raises(site, app, echo, connection):
    site.worker(MODULE, "--pool=solo")
    earlier = echo.delay(0)
    with publish_on(connection):
        results = [
            echo.delay(1),
            (echo.s(2) | echo.s()).delay(),
            group(echo.s(3), echo.s(4)).delay(),
            chord([echo.s(5)], echo.s()).delay(),
            app.AsyncResult(app.send_task("echo", [6]).id),
        ]
        assert earlier.get(timeout=30) == 0
        with pytest.raises(ConfigurationError, match="Commit first"):
            results[0].get(timeout=2)
    for wait in (*(result.get for result in results), results[2].join):
        with pytest.raises(ConfigurationError, match="Commit first"):
            wait(timeout=2)
    with ThreadPoolExecutor(1) as pool, pytest.raises(TimeoutError):
        # Another thread may wait for this one's commit.
        pool.submit(results[0].get, timeout=0.1).result()

    connection.commit()
    connection.execute("SELECT pg_current_xact_id()")
    assert [result.get(timeout=30) for result in results] == [1, 2, [3, 4], [5], 6]


def test_every_kind_of_connection_is_known_to_hold_its_tasks_back(echo, caller):
    connection, savepoint = caller
    with publish_on(connection), savepoint():
        result = echo.delay()
        with pytest.raises(ConfigurationError, match="Commit first"):
            result.get(timeout=2)
    connection.commit()
    with pytest.raises(TimeoutError):
        result.get(timeout=0.1)


def test_a_batch_that_ends_after_the_commit_loses_no_task(site, app, echo, engine):
    with app.producer_or_acquire() as producer:
        if not hasattr(producer, "batch"):
            pytest.skip("Kombu has batches from 5.7 on.")
        with producer.batch(), Session(engine) as session, session.begin(), publish_on(session):
            result = echo.apply_async(producer=producer)
    assert queued(site) == [result.id]


def test_a_schedule_is_set_and_deleted_in_the_transaction(site, app, echo, caller):
    connection, _ = caller
    set_schedule("old", echo.s(1), 60)
    for end, left in ((connection.rollback, ["old"]), (connection.commit, ["cron", "interval"])):
        with publish_on(connection):
            set_schedule("cron", echo.s(1).set(tags={"n": 1}), "0 9 * * 1")
            set_schedule("interval", echo.s(1), 0.5)
            assert delete_schedule("old", app=app)
        end()
        assert [one.name for one in list_schedules(app=app)] == left
