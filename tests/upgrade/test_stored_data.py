"""A database that any release filled opens whole in this code, and drains."""

import contextlib
import shutil
import uuid

import psycopg
import pytest

from celery_workhorse.db import schema_scripts
from celery_workhorse.db.database import Database
from tests.support import libpq_url, wait_until
from tests.support.operating import Console
from tests.upgrade import filling, workload
from tests.upgrade.deployment import Releases, dump_schema
from tests.upgrade.tasks import MODULE, TOKEN

pytestmark = pytest.mark.upgrade

A_WEEK_LATER = "UPDATE {}.function_revision SET installed_at = installed_at - interval '8 days'"

# They change with the clock alone.
CLOCK_FIELDS = {"wait_seconds"}

# What an upgrade removes or rewrites. The views show that a message's reason and worker stay the same.
CHANGED_TABLES = {"schema_migration", "consumer_needs"}
CHANGED_COLUMNS = {
    ("message", "blocked_on"),
    ("message", "consumer"),
    ("consumer", "id"),
    ("limit_slot", "taken_in"),
}


@pytest.fixture(scope="module")
def filled(any_release, postgres, tmp_path_factory):
    name = f"filled_{any_release.released.schema_version}"
    url = postgres.create_database(name)
    with contextlib.closing(Releases(any_release, url, tmp_path_factory.mktemp("filled"))) as both:
        stored = filling.fill(both)
        assert both.schema_version() == any_release.released.schema_version
    stored.database = name
    yield stored
    postgres.drop_database(name)


@pytest.fixture
def both(filled, any_release, postgres, site, tmp_path):
    """A copy of the filled database for each test."""
    name = f"copy_{uuid.uuid4().hex}"
    site.query(f"CREATE DATABASE {name} TEMPLATE {filled.database}")
    shutil.copy(filled.folder / "runs", tmp_path)
    with contextlib.closing(Releases(any_release, postgres.url(name), tmp_path)) as both:
        both.open_gate("running", "has the slot", "wants the slot")
        yield both
    Database.close_all()
    postgres.drop_database(name)


def only_fields_of(old, new):
    """``new`` without the fields that this code has added or can now fill, and those of the clock."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {
            key: old[key] if key in CLOCK_FIELDS or old[key] is None else only_fields_of(old[key], value)
            for key, value in new.items()
            if key in old
        }
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(only_fields_of, old, new))
    return new


def columns_that_stay(both):
    """Of each table and view."""
    columns = {}
    for table, column in both.query(
        "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'workhorse'"
    ):
        is_clock = table == "queues_view" and column in CLOCK_FIELDS
        if not (is_clock or table in CHANGED_TABLES or (table, column) in CHANGED_COLUMNS):
            columns.setdefault(table, []).append(column)
    return columns


def rows_of(both, columns):
    return {
        table: both.query(f"SELECT ROW({', '.join(names)})::text FROM workhorse.{table} ORDER BY 1")
        for table, names in columns.items()
    }


@pytest.mark.parametrize("migrate", [Releases.migrate_by_command, Releases.migrate_by_script])
def test_every_row_stays_and_the_schema_becomes_that_of_a_fresh_database(filled, both, site, migrate):
    # So that no message comes due during the test.
    both.query("UPDATE workhorse.message SET due_at = due_at + interval '1 h' WHERE due_at > now()")
    columns = columns_that_stay(both)
    before = rows_of(both, columns)
    migrate(both)

    assert rows_of(both, columns) == before
    expected = {"message", "dead_letter", "result", "chord", "chord_part", "contract_policy", "revocation"}
    if not filled.is_first_release:
        expected |= {"attempt", "stats_view", "unique_key", "limit_slot", "limit_backlog", "beat_entry"}
        expected |= {"chord_failure", "finish_record"}
        reasons = both.query("SELECT DISTINCT blocked_on FROM workhorse.message WHERE due_at = 'infinity'")
        assert {reason for (reason,) in reasons} == {
            *("needs task", "needs version", "needs key", "limit"),
            *("worker_lost", "finish_on", "unroutable", "chord_too_large"),
        }
        assert TOKEN.encode().hex() not in str(before["message"] + before["chord"] + before["chord_part"])
    assert {table for table, rows in before.items() if rows} >= expected

    console = Console(both.new.app(MODULE))
    assert "for its producers" in console("migrate")
    both.query(A_WEEK_LATER.format("workhorse"))
    assert "Removed the functions of release" in console("migrate")
    Console(site.app())("migrate")
    filling.grant(site)
    assert dump_schema(both.new.url) == dump_schema(site.url)


def test_the_commands_show_all_that_the_release_showed(filled, both):
    both.query("UPDATE workhorse.message SET due_at = due_at + interval '1 h' WHERE due_at > now()")
    ids = both.query(
        "SELECT task_id FROM workhorse.tasks_view UNION SELECT task_id FROM workhorse.results_view"
    )
    reads = [
        *("status", "queues list", "tasks list", "dead list", "contracts list"),
        *(f"tasks list --state {state}" for state in ("succeeded", "failed", "scheduled", "claimed")),
        *(f"tasks show {task_id}" for (task_id,) in ids),
        *(f"dead show {task_id}" for task_id in filled.dead),
        *(() if filled.is_first_release else ("keys list",)),
    ]
    reads = [f"{line} --json" for line in reads]
    before = both.old.call(workload.commands, *reads, **filling.NEXT_DEPLOY)
    printed = both.new.call(workload.commands, "migrate", *reads, "contracts check", **filling.NEXT_DEPLOY)

    assert both.schema_version() == schema_scripts.latest_version()
    states = {task["state"] for task in printed["tasks list --json"]["tasks"]}
    assert states >= {"ready", "scheduled", "claimed"}
    for line in reads:
        assert only_fields_of(before[line], printed[line]) == before[line], line
    assert printed[f"dead show {filled.dead[1]} --json"]["call"]["payload"] == {"key": "dead/fragile"}
    assert TOKEN not in str(printed)


def test_it_drains_with_nothing_lost_or_doubled(filled, both):
    both.migrate_by_command()
    # With no rights but those that it was granted under the release.
    url = both.new.url.replace("//postgres@", "//upgrade_app@")
    both.new.start_worker("celery", "held", "lost", broker_url=url, result_backend=url, **filling.NEXT_DEPLOY)
    both.wait_for_runs(filled.ready["runs"])
    assert "unfinished/held_member" not in both.runs(), "The queue should still be paused."
    Console(both.new.app(MODULE))("queues", "resume", "held")

    assert both.new.call(workload.outcomes, list(filled.results)) == filled.results
    dead = dict.fromkeys([*filled.dead, filled.failed_member], "failed")
    left = {filled.tomorrow: "scheduled"}
    if filled.is_first_release:
        left |= {filled.unroutable: "ready", filled.too_large: "ready"}
    else:
        # The rate's one slot is still taken.
        left[filled.over_rate] = "blocked"
        dead |= {filled.lost: "worker_lost", filled.started: "worker_lost"}
        dead |= {filled.unroutable: "unroutable", filled.too_large: "chord_too_large"}
    both.wait_for_tasks(len(left))
    assert dict(both.query("SELECT task_id, state FROM workhorse.tasks_view")) == left
    assert dict(both.query("SELECT task_id, reason FROM workhorse.dead_letters_view")) == dead
    assert filled.old_runs.keys() >= {"unfinished/member", "unfinished/step", "started"}
    assert both.runs() == {
        **{key: ["new"] for key in filled.runs},
        **{key: ["old"] for key in filled.old_runs},
        **{key: ["old", "new"] for key in filled.again},
    }


def test_results_errors_and_saved_groups_read_back(filled, both):
    expected = filled.finished["results"] | filled.errors

    assert both.new.call(workload.outcomes, list(expected)) == expected
    assert [error.partition(":")[0] for error in filled.errors.values()] == [
        "builtins.OSError",
        "celery_workhorse.contracts.errors.RedactedTaskError",
        "celery.exceptions.ChordError",
    ]
    assert both.new.call(workload.restore_group, filled.group) == ["group/1", "group/2"]


def test_dead_letters_are_redriven_and_a_failed_chord_is_resumed(filled, both):
    (both.folder / "mended").touch()
    expected = dict(zip(filled.dead, ["dead/plain", {"sent": "dead/fragile en True"}], strict=True))
    # Release 0.1 kept nothing of a chord that had failed.
    if not filled.is_first_release:
        expected |= {filled.failed_member: "failed/fragile"}
    both.new.call(workload.commands, "migrate", f"dead redrive --resume-chord {' '.join(expected)}")
    both.new.start_worker()

    if not filled.is_first_release:
        expected[filled.failed_body] = [True, "failed/fragile", True]
    assert both.new.call(workload.outcomes, list(expected)) == expected
    assert both.runs("dead/") == {"dead/plain": ["old", "new"], "dead/fragile": ["old", "new"]}
    assert both.runs("failed/member") == {"failed/member": ["old"]}
    assert both.count("dead_letters_view WHERE task_id = ANY (%s)", list(expected)) == 0


def test_a_chords_stored_body_serves_a_damaged_member(both):
    member, body = both.old.call(workload.send_chord_with_secret_errback, "damaged")
    both.query("UPDATE workhorse.message SET body = 'damaged', queue = 'own' WHERE task_id = %s", member)
    both.migrate_by_command()
    both.new.start_worker("own", "celery")

    assert "ChordError" in both.new.call(workload.outcomes, [body])[body]
    both.wait_for_runs(["damaged/errback True"])


def test_stored_secrets_are_rotated_to_a_new_key(filled, both):
    new_key = "C" * 43
    ring = [new_key, *filling.NEXT_DEPLOY["workhorse_encryption_keys"]]
    lines = ("migrate", "keys rotate", "queues resume held")
    both.new.call(workload.commands, *lines, test_next_deploy=True, workhorse_encryption_keys=ring)
    both.new.start_worker(
        "celery", "held", "lost", test_next_deploy=True, workhorse_encryption_keys=[new_key]
    )

    assert both.new.call(workload.outcomes, list(filled.results)) == filled.results


def test_pins_unique_keys_and_ticks_hold(filled, both):
    contracts = (
        "SELECT task, version, selected, pinned, document::text FROM workhorse.contracts_view ORDER BY 1, 2"
    )
    before, app = both.query(contracts), both.new.app(MODULE, **filling.NEXT_DEPLOY)
    console = Console(app)
    console("migrate")
    console("contracts", "sync")
    ids = [app.tasks[task].delay("key", "de", TOKEN).id for task in ("pinned_mail", "mail")]

    assert len(before) > 5
    assert set(both.query(contracts)) >= {row for row in before if row[0] != "grown of late"}
    versions = dict(both.query("SELECT task_id, contract_version FROM workhorse.tasks_view"))
    assert [versions[task_id] for task_id in ids] == ["1", "2"]
    if filled.is_first_release:
        return

    for sent, key in ((filled.finished, "finished/unique"), (filled.ready, "ready/unique")):
        assert sent["results"][app.tasks["unique"].delay(key, "repeat").id] == [key, "first"]
    ticks = "SELECT name, last_tick FROM workhorse.beat_entry WHERE name LIKE '%due'"
    last_ticks = dict(both.query(ticks))
    both.new.beat(MODULE, **filling.BEAT)
    wait_until(lambda: both.count("tasks_view WHERE task = 'tick'"), what="the tick that was due")
    assert {name for name, tick in both.query(ticks) if tick != last_ticks[name]} == {"due"}
    listed = Console(app).json("schedules", "list", "--search=due")["schedules"]
    assert {one["name"] for one in listed if one["source"] == "code"} == last_ticks.keys()


def test_a_role_that_could_enqueue_by_sql_still_can_also_through_its_own_function(both):
    both.query("CREATE FUNCTION public.remind() RETURNS text RETURN workhorse.enqueue('remind', '{}')")
    console = Console(both.new.app(MODULE))
    console("migrate")
    both.query(A_WEEK_LATER.format("workhorse"))
    console("migrate")
    with psycopg.connect(libpq_url(both.new.url), user="upgrade_producer", autocommit=True) as connection:
        connection.execute("SELECT remind(), workhorse.enqueue('remind', '{}', unique_key => 'key')")
    with psycopg.connect(libpq_url(both.new.url), user="upgrade_reader", autocommit=True) as connection:
        assert connection.execute("SELECT FROM workhorse.tasks_view WHERE task = 'remind'").rowcount == 2
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("SELECT workhorse.enqueue('remind', '{}')")


@pytest.mark.parametrize(
    "migrate",
    [pytest.param(Releases.migrate_by_command, marks=pytest.mark.usual), Releases.migrate_by_script],
)
def test_a_schema_of_another_name_is_upgraded(any_release, postgres, site, tmp_path, migrate):
    options, name = {"broker_transport_options": {"schema": "My-Jobs"}}, f"named_{uuid.uuid4().hex}"
    options["result_backend_transport_options"] = options["broker_transport_options"]
    with contextlib.closing(Releases(any_release, postgres.create_database(name), tmp_path)) as both:
        for side in (both.old, both.new):
            side.settings.update(options)
        sent = both.old.call(workload.send_every_kind, "named")
        migrate(both)
        both.new.start_worker(pool="solo")
        assert both.old.call(workload.outcomes, list(sent["results"])) == sent["results"]

        both.query(A_WEEK_LATER.format('"My-Jobs"'))
        both.migrate_by_command()
        Console(site.app(**options))("migrate")
        assert 'CREATE SCHEMA "My-Jobs"' in dump_schema(site.url)
        assert dump_schema(both.new.url) == dump_schema(site.url)
    postgres.drop_database(name)
