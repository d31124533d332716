"""Follows those parts of the manual that are not Python blocks, with the text that the pages have."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import yaml

from celery_workhorse import Contract, ContractTask, Version
from celery_workhorse.db.database import Database
from tests.support import libpq_url
from tests.support.getting_started import follow_getting_started
from tests.support.operating import Console
from tests.support.site import ROOT


def text_of(page):
    return (ROOT / "docs" / page).read_text()


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text_of(page))


def rows(page, heading):
    """The cells of the table whose first line starts with this heading."""
    table = text_of(page).partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_the_glossarys_example_of_two_releases_is_what_happens(site):
    def release(last, current=None):
        versions = [Version(1), Version(2, migrate=dict, downgrade=dict)]
        app = site.app()
        contract = Contract(*versions[:last], current=current)

        @app.task(name="charge", base=ContractTask, contract=contract, shared=False)
        def charge(cents): ...

        return charge

    seen, expected = [], []
    for event, *cells in rows("glossary.md", "What happens, in order"):
        if started := re.match(r"Release (\d) starts", event):
            task = release(int(started[1]), 1 if "`current=1`" in event else None)
        else:
            Console(task.app)(*event.split("`")[1].split())
        sent = task.delay(5)
        stored = [
            site.query(f"SELECT version FROM workhorse.contracts_view WHERE {word}") or [("none",)]
            for word in ("deployed", "pinned", "selected")
        ]
        written = site.query("SELECT contract_version FROM workhorse.tasks_view WHERE task_id = %s", sent.id)
        in_code = [str(task.contract.versions[-1].name), str(task.contract.current)]
        seen.append([event, *in_code, *(version for ((version,),) in [*stored, written])])
        expected.append([event, *cells])
    assert len(seen) > 1
    assert seen == expected


@pytest.fixture
def mail(site):
    """A task with a stored contract, and so an installed schema."""
    app = site.app()

    @app.task(name="mail.send", base=ContractTask, contract=Contract(Version(1)), shared=False)
    def send(to): ...

    Console(app)("migrate")
    Console(app)("contracts", "sync")
    return send


def test_the_sql_pages_statements_run_with_the_rights_that_it_grants(mail, sql):
    report, reporting, checkout, enqueue = blocks("sql.md", "sql")
    views = [view.strip("`") for view, *_ in rows("sql.md", "View")]
    # Roles belong to the whole server, so they are rolled back.
    with sql.transaction(force_rollback=True):
        sql.execute(reporting + checkout)
        sql.execute("SET LOCAL ROLE checkout")
        sql.execute(enqueue)
        sql.execute("SET LOCAL ROLE reporting")
        assert sql.execute(report).fetchall() == []
        counts = {view: len(sql.execute(f"SELECT * FROM workhorse.{view}").fetchall()) for view in views}
        assert counts["tasks_view"] == 2
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            sql.execute("SELECT FROM workhorse.message")


def test_the_sql_page_lists_every_table_and_every_column_of_a_view(mail, site):
    tables = site.query("SELECT tablename FROM pg_tables WHERE schemaname = 'workhorse'")
    listed = [name for names, *_ in rows("sql.md", "Table") for name in re.findall(r"`(\w+)`", names)]
    assert sorted(listed) == sorted(name for (name,) in tables)

    columns = site.query(
        "SELECT table_name, column_name FROM information_schema.columns "
        "WHERE table_schema = 'workhorse' AND table_name ~ '_view$'"
    )
    assert set(columns) == {
        (view.strip("`"), column)
        for view, _, names in rows("sql.md", "View")
        for column in re.findall(r"`(\w+)`", names)
    }


def test_the_production_pages_grants_let_the_app_enqueue(mail, site, sql):
    (grants,) = blocks("production.md", "sql")
    sql.execute("CREATE ROLE app LOGIN")
    try:
        sql.execute(grants)
        url = site.url.replace("//postgres@", "//app@")
        site.app(broker_url=url, result_backend=url).send_task("mail.send", ["ann@example.com"])
        with psycopg.connect(libpq_url(url)) as connection:
            found = connection.execute("SELECT current_user, task FROM workhorse.tasks_view").fetchall()
        assert found == [("app", "mail.send")]
    finally:
        Database.close_all()
        sql.execute("DROP OWNED BY app; DROP ROLE app")


@pytest.mark.faults
def test_getting_started_works_word_for_word(site):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    follow_getting_started(site.folder, {**os.environ, "PATH": path, "WORKHORSE_URL": site.url})


@pytest.mark.faults
def test_the_pre_commit_hook_records_a_compatible_change_and_refuses_a_breaking_one(tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}

    def run(line, source):
        (tmp_path / "shop.py").write_text(source.replace("app@db/shop", f"/shop?host={tmp_path}"))
        return subprocess.run(
            shlex.split(line), cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    source = blocks("adopting.md", "python")[0]
    record = blocks("adopting.md", "sh")[0].splitlines()[0]
    hook = yaml.safe_load(blocks("adopting.md", "yaml")[0])["repos"][0]["hooks"][0]["entry"]
    assert run(record, source).returncode == 0

    refused = run(hook, source.replace("int = 1", "int"))
    assert refused.returncode == 1
    assert blocks("adopting.md", "text")[0] in refused.stdout

    assert run(hook, source.replace("int = 1", "int = 1, urgent=False")).returncode == 0
    assert "urgent" in (tmp_path / "contracts.lock").read_text()
