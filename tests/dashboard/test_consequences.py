"""Pages say what an action will do and has done, and offer their own buttons where a command names a flag."""

import html
import re

import pytest
from celery import chain, chord, group

from celery_workhorse.dashboard import create_app
from tests.dashboard.serving import follow, press, text_of
from tests.support import wait_until
from tests.support.operating import copy_messages, dead_letter, pretend_worker, url_only
from tests.system.operators.releases import MODULE

FLAG = re.compile(r" \(?--[a-z]|`celery ")


def client_of(source, **options):
    return create_app(source, password=None, **options).test_client()


def part(page, name):
    return text_of(page.partition(f'id="{name}"')[2].partition(">")[2].partition("</section>")[0])


@pytest.fixture(scope="module")
def working(shared_site):
    shared_site.worker(MODULE, "--pool=solo")
    return shared_site


@pytest.fixture
def tasks(working):
    return working.app(MODULE).tasks


@pytest.fixture
def client(working):
    return client_of(working.url)


def failed_chord(site, tasks, failing=3):
    members = [tasks["fragile"].s(n) for n in range(failing)]
    body = chord([*members, tasks["echo"].s(1)], tasks["total"].s()).delay()
    wait_until(body.ready)
    return [member.id for member in body.parent.results[:failing]]


def test_a_chords_member_that_is_left_gets_buttons_on_a_page_and_flags_from_a_command(working, tasks, client):
    first, *_ = failed_chord(working, tasks)
    printed = url_only(working)("dead", "redrive", first, code=1)
    assert ("--resume-chord" in printed, "--detached" in printed) == (True, True)
    left = press(client, client.get("/dead?task=fragile").text, "Redrive").text
    assert "Its chord has already failed. Resume its chord… Redrive detached" in text_of(left)
    assert (bool(FLAG.search(text_of(left))), 'class="id" href="/tasks/' in left) == (False, True)
    assert "Redrove 1 dead letter." in press(client, left, "Redrive detached").text


def test_resuming_a_chord_names_the_other_members_before_and_counts_them_after(working, tasks, client):
    first, *others = failed_chord(working, tasks)
    question = follow(client, client.get(f"/tasks/{first}").text, "Resume its chord…")
    assert f"fragile OSError {first}" in part(question, "named")
    assert "this redrives 3 dead letters" in text_of(question)
    assert all(f'href="/tasks/{other}"' in question for other in others)
    done = press(client, question, "Redrive as chosen", chords="resume")
    assert "Redrove 3 dead letters: 1 as chosen, and 2 more of the same chord." in done.text
    assert done.request.path == f"/tasks/{first}"


def test_discarding_a_chords_member_says_that_the_chord_can_never_resume(working, tasks, client):
    first, second = failed_chord(working, tasks, 2)
    question = follow(client, client.get(f"/tasks/{first}").text, "Discard…")
    assert "It is a member of a chord, which can then never be resumed" in part(question, "chords")
    assert second in part(question, "chords")
    press(client, question, "Discard 1 dead letter")
    question = follow(client, client.get(f"/tasks/{second}").text, "Resume its chord…")
    left = press(client, question, "Redrive as chosen", chords="resume").text
    assert f'the member <a class="id" href="/tasks/{first}">' in left

    alone = tasks["fragile"].delay(1)
    wait_until(alone.ready)
    question = follow(client, client.get(f"/tasks/{alone.id}").text, "Discard…")
    assert (alone.id in part(question, "named"), "chord" in text_of(question)) == (True, False)


def test_a_groups_id_shows_its_members_in_every_state(working, tasks, client):
    echo = tasks["echo"]
    later = echo.s().set(countdown=3600)
    members = [echo.s(1), tasks["fragile"].s(1), later, chain(later.clone(), echo.s())]
    result = group(members).delay()
    done, dead, waiting, last = result.results
    wait_until(lambda: done.ready() and dead.ready())
    page = client.get(f"/tasks/{result.id}").text
    rows = part(page, "rows")
    for words in (f"{done.id} echo succeeded", f"{dead.id} fragile dead", f"{waiting.id} echo scheduled"):
        assert words in rows
    assert ("4 members" in page, last.parent.id in rows) == (True, True)
    assert f'href="/tasks/{result.id}"' in client.get(f"/tasks/{dead.id}").text
    assert f"{dead.id} fragile dead" in " ".join(url_only(working)("tasks", "show", result.id).split())


def test_a_large_group_that_has_ended_without_results_is_found_and_paged(working, tasks, client):
    result = group(tasks["echo"].s(n).set(ignore_result=True) for n in range(52)).delay()
    wait_until(lambda: "succeeded 52" in text_of(client.get(f"/tasks/{result.id}").text))
    first = client.get(f"/tasks/{result.id}").text
    both = first + follow(client, first, "Next page")
    assert sorted(re.findall('<tr data-key="(.*?)"', both)) == sorted(one.id for one in result.results)


def test_without_the_history_a_group_and_a_chord_are_found_by_their_results(site):
    site.worker(MODULE, "--pool=solo", workhorse_history="off")
    tasks = site.app(MODULE).tasks
    plain = group(tasks["echo"].s(n) for n in range(2)).delay()
    body = chord([tasks["echo"].s(n) for n in range(2)], tasks["total"].s()).delay()
    assert (plain.get(timeout=30), body.get(timeout=30), site.count("attempt")) == ([0, 1], 1, 0)
    for result in (plain, body.parent):
        assert "succeeded 2" in text_of(client_of(site.url).get(f"/tasks/{result.id}").text)


def test_an_errback_is_drawn_beside_its_step_also_once_the_dead_letter_is_gone(working, tasks, client):
    failing = tasks["fragile"].s().on_error(tasks["total"].si([1]))
    last = chain(tasks["echo"].s(1), failing, tasks["echo"].s()).delay()
    failed = last.parent.id
    wait_until(lambda: working.count("attempt WHERE parent_id = %s", failed))
    console = url_only(working)
    for _ in range(2):
        page = client.get(f"/tasks/{failed}").text
        assert re.search(r"echo succeeded fragile \w+ on failure total succeeded", part(page, "canvas"))
        assert re.search(r"fragile.*\n.*`- on failure\n.*`- total", console("tasks", "show", failed))
        console("dead", "discard", "--all", "--yes")


def test_the_errback_of_a_chords_body_is_told_apart(working, tasks, client):
    body = tasks["total"].s().on_error(tasks["total"].si([1]))
    result = chord([tasks["fragile"].s(1), tasks["echo"].s(1)], body).delay()
    wait_until(lambda: "on failure total" in part(client.get(f"/tasks/{result.id}").text, "canvas"))


def test_a_step_that_is_not_sent_links_to_the_one_that_it_waits_for(site, app):
    last = chain(app.tasks["echo"].s(), app.tasks["echo"].s()).delay()
    page = client_of(site.url).get(f"/tasks/{last.id}").text
    assert f'It waits for echo[<a class="id" href="/tasks/{last.parent.id}">' in page


def test_the_doctor_the_gate_and_refusals_offer_buttons_and_name_no_flag(site, app):
    client, console = client_of(app), url_only(site)
    app.send_task("gone")
    app.tasks["echo"].apply_async(queue="held")
    console("queues", "pause", "held")
    pretend_worker(site, "old", ["celery"], {"mail.send": [1, 2]})
    site.query("UPDATE workhorse.message SET due_at = now() + interval '1 h' WHERE task = 'gone'")
    doctor, gate = (
        client.get(f"{path}?run=1", buffered=True).text for path in ("/doctor", "/contracts/check")
    )
    question = press(client, client.get("/contracts/version?task=mail.send&version=2").text, "Forget…").text
    refusal = press(client, question, "Forget version 2").text
    missing = client.get("/contracts?task=typo").text
    assert not FLAG.search(text_of(doctor + gate + refusal + missing))
    assert "--task=gone" in console("doctor", code=1)

    assert "No problem." in follow(client, gate, "Ignore it")
    assert "Cancel 1 task?" in follow(client, doctor, "Cancel them…")
    assert "Resumed held." in press(client, doctor, "Resume held").text
    assert "mail.send" in follow(client, missing, "All contracts")
    assert "is forgotten" in press(client, refusal, "Forget it all the same").text
    looking = client_of(app, read_only=True).get("/doctor?run=1", buffered=True).text
    assert ("knows the task gone" in looking, "Cancel them" in looking) == (True, False)


def test_the_audit_links_to_tasks_and_a_tasks_page_says_who_acted(site, app):
    client = client_of(site.url)
    one, *several = (app.tasks["echo"].delay().id for _ in range(3))
    press(client, follow(client, client.get(f"/tasks/{one}").text, "Cancel…"), "Cancel 1 task")
    press(client, client.get("/tasks?task=echo&confirm=cancel").text, "Cancel 2 tasks")
    audit = follow(client, client.get("/").text, "Audit")
    assert f'href="/tasks/{one}"' in audit
    entry = follow(client, audit, "2 tasks")
    assert all(f'href="/tasks/{task_id}"' in entry for task_id in several)
    actor = "anonymous@127.0.0.1 (dashboard)"
    assert re.search(
        f"cancel 2 tasks .*{re.escape(actor)}", part(client.get(f"/tasks/{several[0]}").text, "actions")
    )
    site.query("TRUNCATE workhorse.message")
    assert actor in part(client.get(f"/tasks/{one}").text, "actions")


def test_an_entry_whose_detail_jsonb_refuses_is_written_and_hides_no_other(site, app):
    site.query(
        "INSERT INTO workhorse.audit (actor, action, subject, detail) VALUES ('ann', 'forget', 'x', %s)",
        r'{"document": "\u0000"}',
    )
    task_id = app.tasks["echo"].delay().id
    url_only(site)("tasks", "cancel", task_id)
    assert "cancel" in part(client_of(site.url).get(f"/tasks/{task_id}").text, "actions")


@pytest.mark.parametrize(("path", "verb"), [("/dead", "redrive"), ("/dead", "discard"), ("/tasks", "cancel")])
def test_an_action_on_a_later_page_returns_to_that_page(site, app, path, verb):
    client = client_of(site.url)
    app.tasks["echo"].delay()
    copy_messages(site, 120)
    if path == "/dead":
        dead_letter(
            site, *(app.AsyncResult(row[0]) for row in site.query("SELECT task_id FROM workhorse.message"))
        )
    first = client.get(f"{path}?task=echo").text
    address = html.unescape(re.search('rel="next" href="(.*?)"', first)[1])
    second = client.get(address).text
    form = second.partition('id="selection"')[2].partition("</form>")[0]
    fields = dict(re.findall('type="hidden" name="(.*?)" value="(.*?)"', form))
    row = re.search('name="row" value="(.*?)"', second)[1]
    question = client.get(path, query_string={**fields, "confirm": verb, "row": row}).text
    label = re.search('<button class="(?:primary|danger)">(.*?)<', question)[1]
    expected = client.get(address).request.args
    assert press(client, question, label).request.args == expected
    assert f"after={expected['after']}" in re.search('href="([^"]*)">Go back', question)[1]


def test_a_long_value_is_folded_below_the_attempts(working, tasks, client):
    result = tasks["echo"].delay(list(range(20_000)))
    result.get(timeout=30)
    page = client.get(f"/tasks/{result.id}").text
    assert page.index('id="attempts"') < page.index('id="result"')
    unfolded = re.sub("(?s)<details>.*?</details>", "", page)
    assert ("19999" in page, "19999" in unfolded, "\n  20," in unfolded) == (True, False, True)
