import concurrent.futures

import pytest

from celery_workhorse.db.database import Database
from celery_workhorse.operations import selections
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import dead_letters
from celery_workhorse.operations.dead_letters.redrive import redrive
from tests.support import wait_until
from tests.support.operating import dead_letter


def multiply(site, times):
    site.query(
        """
        INSERT INTO workhorse.dead_letter
            (enqueued_at, priority, queue, task, task_id, reason, envelope, body)
        SELECT enqueued_at, priority, queue, task, task_id || n, reason, envelope, body
        FROM workhorse.dead_letter, generate_series(2, %s) n
        """,
        times,
    )


def test_dead_letters_are_filtered_and_paged_newest_first(site, app, old, console):
    ancient, first = app.tasks["echo"].apply_async(queue="other"), old.tasks["mail.send"].delay("ann")
    second = app.tasks["mail.send"].delay("bob")
    dead_letter(site, ancient, reason="rejected")
    site.query("UPDATE workhorse.dead_letter SET died_at = '2020-01-01Z'")
    dead_letter(site, first, second)

    def listed(*options):
        return [letter["id"] for letter in console.json("dead", "list", *options)["dead_letters"]]

    assert listed("--task", "mail.send") == listed("--since", "2h") == [second.id, first.id]
    assert listed("--since", "2020-01-01T00:00Z") == [second.id, first.id, ancient.id]
    assert listed("--version", 1) == [first.id]
    assert listed("--queue", "other") == listed("--reason", "rejected") == [ancient.id]
    assert listed("--after", console.json("dead", "list", "--limit", 2)["next"]) == [ancient.id]
    for ambiguous in ("2020-01-01 10:00", "yesterday", "9" * 30 + "d"):
        assert "neither an age" in console("dead", "list", "--since", ambiguous, code=2)


def test_a_redrive_keeps_the_body_the_version_the_queue_and_the_priority(site, old, console):
    result = old.tasks["mail.send"].apply_async(["ann", "hunter2"], queue="mail", priority=4)
    statement = (
        "SELECT queue, priority, task, task_id, contract_version, envelope, body FROM workhorse.message"
    )
    sent = site.query(statement)
    dead_letter(site, result)
    console("dead", "redrive", result.id)
    assert (site.query(statement), site.count("dead_letter")) == (sent, 0)


def test_a_letter_that_no_worker_would_run_is_kept(site, app, console):
    expired, damaged, sound = (app.tasks["echo"].apply_async(expires=when) for when in (0.001, None, 3600))
    dead_letter(site, expired, damaged, sound)
    site.query("UPDATE workhorse.dead_letter SET envelope = '[' WHERE task_id = %s", damaged.id)
    report = console.json("dead", "redrive", "--all", code=1)
    assert (report["redriven"], site.count("dead_letter")) == (1, 2)
    assert [(left["id"], left["reason"][:10]) for left in report["reasons"]] == [
        (expired.id, "It expired"),
        (damaged.id, "Its envelo"),
    ]


def test_two_operators_who_redrive_at_once_send_each_letter_once(site, app):
    dead_letter(site, app.tasks["echo"].delay())
    multiply(site, 2500)
    admin = Admin.of(app)
    choice, steps = dead_letters.choose(admin, dead_letters.Filter()), []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reports = list(
            pool.map(lambda progress: redrive(admin, choice, progress=progress), [steps.append] * 2)
        )
    assert sum(report.redriven for report in reports) == site.count("message") == 2500
    assert max(steps) <= 1000 < 2500 <= sum(steps)
    assert site.query("SELECT sum(json_array_length(detail -> 'ids')) FROM workhorse.audit") == [(2500,)]


def test_a_bulk_action_reads_each_letter_a_few_times_however_many_there_are(site, app, console):
    dead_letter(site, app.tasks["echo"].delay())
    # As in an incident: the statistics are from before it.
    site.query("ALTER TABLE workhorse.dead_letter SET (autovacuum_enabled = off)")
    multiply(site, 30_000)
    assert (
        console.json("dead", "discard", "--reason", "failed", "--task", "echo", "--yes")["discarded"]
        == 30_000
    )
    # A session reports its counts as it ends.
    Database.close_all()
    counts = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'dead_letter'"
    ((read,),) = wait_until(lambda: site.query(f"{counts} AND n_tup_del = 30000"))
    assert 30_000 <= read <= 4 * 30_000


def test_a_letter_that_dies_again_during_a_bulk_redrive_is_not_sent_twice(site, app):
    result = app.tasks["echo"].delay()
    dead_letter(site, result)
    admin = Admin.of(app)
    report = redrive(
        admin, dead_letters.choose(admin, dead_letters.Filter()), progress=lambda _: dead_letter(site, result)
    )
    assert (report.redriven, site.count("dead_letter")) == (1, 1)


@pytest.mark.parametrize("action", ["redrive", "discard"])
def test_an_unclear_or_mistyped_choice_changes_nothing(site, app, console, action):
    result = app.tasks["echo"].delay()
    dead_letter(site, result)
    for words in ([], ["--all", "--task", "echo"], [result.id, "--all"]):
        assert "in one way" in console("dead", action, *words, code=2)
    assert "'typo'" in console("dead", action, result.id, "typo", code=4)
    # As from a shell variable that was never set.
    assert " 0 dead letters" in console("dead", action, "--task", "")
    assert " 1 dead letter." in console("dead", action, "--all", "--dry-run")
    assert site.count("dead_letter") == 1


def test_discarding_by_filter_needs_consent(site, app, console):
    dead_letter(site, app.tasks["echo"].delay(), app.tasks["total"].delay([]))
    assert "Add --yes" in console("dead", "discard", "--task", "echo", code=2)
    assert console.json("dead", "discard", "--task", "echo", "--yes") == {"discarded": 1, "dry_run": False}
    assert site.query("SELECT task FROM workhorse.dead_letter") == [("total",)]
    assert site.count("audit WHERE action = 'discard'") == 1


def test_a_letter_that_is_no_task_has_an_id_of_its_own(site, app, console):
    dead_letter(site, app.tasks["echo"].delay("hunter2"), reason="undecodable")
    site.query("UPDATE workhorse.dead_letter SET task = NULL, task_id = NULL")
    (letter,) = console.json("dead", "list")["dead_letters"]
    assert "not a call" in console("dead", "show", letter["id"])
    console("dead", "discard", letter["id"])
    assert site.count("dead_letter") == 0


def test_dead_letters_are_grouped_and_redriven_by_error_type_and_text(site, app, console):
    errors = {
        "TimeoutError('SMTP is slow')": 3,
        "TimeoutError('DNS is slow')": 1,
        "RedactedTaskError('KeyError')": 1,
        # As workers of release 0.1 store those of jsonschema and pydantic.
        "<ValidationError: 'too long'>": 1,
        "1 validation error for Order\nid": 1,
    }
    for error, count in errors.items():
        dead_letter(site, *(app.tasks["echo"].delay() for _ in range(count)), error=error)
    dead_letter(site, app.tasks["total"].delay([]), error="TimeoutError('SMTP is slow')")

    groups = console.json("dead", "list", "--group")["groups"]
    assert [(group["task"], group["error_type"], group["dead_letters"]) for group in groups] == [
        ("echo", "TimeoutError", 4),
        ("echo", "ValidationError", 2),
        ("echo", "KeyError", 1),
        ("total", "TimeoutError", 1),
    ]
    by_type = [
        console.json("dead", "list", "--error", name)["total"] for name in ("ValidationError", "KeyError")
    ]
    assert by_type == [2, 1]
    assert "1 of 4 groups" in console("dead", "list", "--group", "--limit", 1)
    assert console.json("dead", "list", "--text", "%")["total"] == 0
    said = console("dead", "redrive", "--task", "echo", "--error", "TimeoutError", "--text", " smtp ")
    assert said.splitlines() == [
        "Redriving 3 dead letters with task 'echo', error 'TimeoutError', text 'smtp'.",
        "Redrove 3 dead letters.",
    ]
    assert site.count("dead_letter") == 5


def test_a_search_finds_exactly_the_errors_whose_text_is_shown(site, app, console):
    stranger, echo = site.app(), app.tasks["echo"]
    sent = [
        echo.delay(),
        echo.apply_async([{"sent": "ann"}], parent_id="parent"),
        echo.apply_async([{"receipt": "hunter2"}], parent_id="parent"),
        echo.apply_async([{"receipt": "hunter2"}], parent_id="parent", compression="gzip"),
        app.tasks["mail.send"].delay("ann", "hunter2"),
        stranger.send_task("mail.send", ["ann", "hunter2"]),
        app.tasks["mail.send"].delay("ann", "hunter2"),
        echo.map([1]).delay(),
    ]
    # Only its own label marks its keys now.
    site.query("UPDATE workhorse.message SET task = 'unsynced' WHERE task_id = %s", sent[6].id)
    dead_letter(site, *sent, error="ValueError('hunter2')")
    shown = {result.id for result in sent if "hunter2" in console("dead", "show", result.id)}
    found = {letter["id"] for letter in console.json("dead", "list", "--text", "hunter")["dead_letters"]}
    assert [(result.id in shown, result.id in found) for result in sent] == [(True, True)] * 2 + [
        (False, False)
    ] * 6


def test_an_interrupted_redrive_says_how_far_it_came_and_can_be_repeated(site, app, console, monkeypatch):
    dead_letter(site, app.tasks["echo"].delay())
    multiply(site, 1500)
    record = selections.record

    def interrupt_the_second_batch(admin, connection, action, ids, **detail):
        if len(ids) < 1000:
            raise KeyboardInterrupt
        record(admin, connection, action, ids, **detail)

    with monkeypatch.context() as patch:
        patch.setattr(selections, "record", interrupt_the_second_batch)
        assert "Interrupted after 1,000 of 1,500" in console("dead", "redrive", "--all", code=1)
    assert (site.count("message"), site.count("dead_letter")) == (1000, 500)
    console("dead", "redrive", "--all")
    assert site.count("message") == 1500


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("نامه\u200cنویس 👩\u200d👧", "نامه\u200cنویس 👩\u200d👧"),
        ("送信\u3000失敗", "送信\u3000失敗"),
        ("C:\\u200c", r"C:\\u200c"),
        ('can\'t open "a"', r"""can\'t open "a"""),
        ("a\u202eb\u200dc", r"a\u202eb\u200dc"),
    ],
)
def test_an_error_is_found_both_as_it_was_raised_and_as_it_is_shown(site, app, console, words, shown):
    result, other = (app.tasks["echo"].delay() for _ in range(2))
    dead_letter(site, result, error=repr(ValueError(words)))
    dead_letter(site, other)
    assert f"ValueError('{shown}" in console("dead", "show", result.id)
    for text in (words, shown):
        assert [one["id"] for one in console.json("dead", "list", "--text", text)["dead_letters"]] == [
            result.id
        ]
