"""A queue is often empty when it is analyzed. The plans that are made then must not read a later backlog."""

import pytest
from celery import chord

from tests.support import wait_until
from tests.system.endings.tasks import MODULE

ROWS = 20_000

# Rows that no worker here has a reason to read.
FILLERS = {
    "message": "(queue, task, task_id, envelope, body) SELECT 'other', 'other', n, '{}', ''",
    "result": "(task_id, state) SELECT n, 'SUCCESS'",
    "chord": "(group_id, expires_at) SELECT n, 'infinity'",
}


def test_no_ending_reads_the_rows_of_other_tasks(site):
    app = site.app(MODULE)
    step, echo = app.tasks["step"], app.tasks["echo"]
    echo.delay()
    for table, rows in FILLERS.items():
        fill = f"INSERT INTO workhorse.{table} {rows} FROM generate_series(1, {ROWS}) n"
        site.query(f"ALTER TABLE workhorse.{table} SET (autovacuum_enabled = false); {fill}")
        site.query(f"DELETE FROM workhorse.{table}")
        site.query(f"VACUUM (ANALYZE, TRUNCATE false) workhorse.{table}")
        site.query(fill)

    worker = site.worker(MODULE)
    results = [
        *(echo.delay(number) for number in range(20)),
        echo.apply_async([1], countdown=0.1),
        step.delay("fail"),
        (step.si("retry") | step.si()).delay(),
        chord([step.si(), step.si()], step.si()).delay(),
        chord([step.si("fail"), step.si()], step.si()).delay(),
    ]
    wait_until(lambda: all(result.ready() for result in results))
    worker.stop()

    def rows_read():
        return dict(
            site.query(
                "SELECT relname, seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables "
                "WHERE relname = ANY (%s) AND n_tup_upd + n_tup_del > %s",
                list(FILLERS),
                ROWS,
            )
        )

    # A session reports its counts by the time it has ended.
    wait_until(lambda: rows_read().keys() >= {"message", "chord"})
    # The DELETE above has read each table once.
    assert {table: count - ROWS for table, count in rows_read().items() if count >= 2 * ROWS} == {}


@pytest.mark.parametrize("earlier_chords", [0, 2000])
def test_a_chords_member_does_not_read_the_parts_of_the_other_members(site, earlier_chords):
    app, size = site.app(MODULE), 400
    echo = app.tasks["echo"]
    result = chord([echo.si(number) for number in range(size)], echo.s()).delay()
    site.query("ALTER TABLE workhorse.chord_part SET (autovacuum_enabled = false)")
    if earlier_chords:
        # The planner then takes it that a chord has one part.
        site.query(
            "INSERT INTO workhorse.chord_part (group_id, task_id, arrival, state, value) "
            f"SELECT n, n, 1, 'SUCCESS', '' FROM generate_series(1, {earlier_chords}) n"
        )
        site.query("ANALYZE workhorse.chord_part")

    worker = site.worker(MODULE)
    assert len(result.get(timeout=120)) == size
    worker.stop()

    counts = (
        "SELECT seq_tup_read + idx_tup_read FROM pg_stat_user_tables JOIN pg_stat_user_indexes USING (relid) "
        "WHERE indexrelname = 'chord_part_pkey' AND n_tup_del > 0"
    )
    ((entries_read,),) = wait_until(lambda: site.query(counts))
    assert entries_read < 10 * size
