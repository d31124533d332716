import os
import pty
import shlex
import subprocess
import sys

from celery import Celery

from tests.support.operating import Console, dead_letter, new_role, pretend_worker, url_only
from tests.system.operators.releases import MODULE

HOSTILE = "a'; DROP TABLE workhorse.queue; -- $1 ? %s {} $(id) \x1b[2J\x9b\u202e\r\nforged"


def test_users_text_stays_text_in_sql_and_on_the_terminal(site):
    app = site.app()
    queued, dead = (
        app.send_task(HOSTILE, [HOSTILE], {HOSTILE: HOSTILE}, task_id=f"{n}{HOSTILE}", queue=HOSTILE)
        for n in (1, 2)
    )
    dead_letter(site, dead, error=f"ValueError({HOSTILE})")
    pretend_worker(site, HOSTILE, [HOSTILE], {})
    console = url_only(site)

    console("queues", "pause", HOSTILE)
    assert console.json("tasks", "list", "--task", HOSTILE, "--queue", HOSTILE)["tasks"][0]["id"] == queued.id
    cures = {finding["check"]: finding["cure"] for finding in console.json("doctor", code=1)["findings"]}
    assert shlex.split(cures["paused"].split("`")[1]) == ["celery", "workhorse", "queues", "resume", HOSTILE]
    console("doctor", code=1)
    console("contracts", "list", HOSTILE, code=4)
    for words in (["status"], ["tasks", "list"], ["dead", "list"], ["dead", "show", dead.id]):
        assert r"\x1b[2J\x9b\u202e\r" in console(*words)
    console("tasks", "cancel", queued.id)
    console("dead", "redrive", dead.id)

    assert console.transcript.replace("\n", "").isprintable()
    assert "\nforged" not in console.transcript


def test_the_schema_option_names_the_schema_also_in_a_namespace(site):
    app = site.app(MODULE, broker_transport_options={"schema": "jobs"})
    app.tasks["echo"].delay()
    assert "not installed" in url_only(site)("status", code=3)
    django = Celery(set_as_current=False)
    settings = {"CELERY_BROKER_URL": site.url, "CELERY_BROKER_TRANSPORT_OPTIONS": {"schema": "other"}}
    django.config_from_object(settings, namespace="CELERY")
    for console in (url_only(site), Console(django)):
        assert console.json("--schema", "jobs", "queues", "list")["queues"][0]["ready"] == 1
    assert site.query("SELECT FROM pg_namespace WHERE nspname = 'workhorse'") == []


def test_exit_codes_tell_the_kinds_of_failure_apart(site, tmp_path):
    site.app(MODULE).tasks["echo"].delay()
    console = url_only(site)
    assert "no queue 'typo'" in console("queues", "pause", "typo", code=4)
    assert "no message" in console("tasks", "show", "typo", code=4)
    assert "cannot be stored as text" in console("tasks", "show", "\udcff", code=2)
    assert "Nothing was cancelled" in console("tasks", "cancel", "typo", code=4)
    assert "-b URL" in Console(site.app(broker_url="memory://"))("status", code=2)
    down = site.app(broker_url=f"workhorse://ann:hunter2@/db?host={tmp_path}")
    said = Console(down)("status", code=3)
    assert ("Cannot connect" in said, "hunter2" in said) == (True, False)


def test_a_role_that_lacks_a_right_is_told_which_it_needs(site):
    site.app(MODULE).tasks["echo"].delay()

    def console(grant):
        return Console(site.app(broker_url=new_role(site, grant), result_backend=None))

    views_only, reader = (
        console("SELECT ON workhorse.queues_view"),
        console("SELECT ON ALL TABLES IN SCHEMA workhorse"),
    )
    for command in ("status", "doctor", "migrate"):
        assert "SELECT on its tables, not only on the views" in views_only(command, code=3)
    assert reader.json("status")["queues"][0]["ready"] == 1
    assert "to act, also INSERT, UPDATE and DELETE" in reader("queues", "pause", "celery", code=3)


def test_a_bulk_redrive_shows_a_progress_bar_on_a_terminal(site):
    dead_letter(site, *(site.app().send_task("echo") for _ in range(2)))
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "celery", "-b", site.url, "workhorse", "dead", "redrive", "--all"]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, text=True, check=True)
        assert b"2/2" in os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)
    assert done.stdout == "Redrove 2 dead letters.\n"


def test_other_celery_commands_do_not_pay_for_these():
    script = "import sys, celery_workhorse.cli; print({'psycopg', 'flask', 'jsonschema'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_one_long_name_does_not_widen_the_other_rows(site):
    for name in ("short", "n" * 300):
        site.app().send_task(name)
    heading, short, long = url_only(site)("tasks", "list").splitlines()[:3]
    assert (len(heading) < 120, len(short) < 120, "n" * 300 in long) == (True, True, True)
