from celery_workhorse.db import schema
from tests.support.operating import Console


def test_the_printed_sql_installs_what_migrate_would(site, sql):
    options = {"broker_transport_options": {"schema": "jobs"}}
    script = site.celery(None, "workhorse", "migrate", "--sql", **options).stdout
    assert sql.execute("SELECT to_regnamespace('jobs')").fetchone() == (None,)
    sql.execute(script)
    again = site.celery(None, "workhorse", "migrate", **options)
    assert again.stdout == f'The schema "jobs" was already at version {schema.latest_version()}.\n'


def test_with_no_url_of_ours_it_says_what_to_give(site):
    done = site.celery(None, "workhorse", "migrate", broker_url="memory://", result_backend=None)
    assert done.returncode != 0
    assert "`-A APP` or `-b URL`" in done.stderr
    assert "Traceback" not in done.stderr


def test_forgetting_sql_beside_after_applies_nothing(site):
    assert "goes with --sql" in Console(site.app())("migrate", "--after", 0, code=2)
    assert site.query("SELECT to_regnamespace('workhorse')") == [(None,)]
