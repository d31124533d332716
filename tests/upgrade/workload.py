"""What a client process does, on any release. ``Deployment.call`` runs these by name.

Each takes the app first, and otherwise takes and returns only JSON.
"""

import json
import shlex
import time
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psycopg
from celery import chord, group
from celery.result import GroupResult
from click.testing import CliRunner

from celery_workhorse import publish_on
from tests.support import libpq_url
from tests.upgrade.tasks import IS_FIRST_RELEASE, TOKEN


class Sent:
    """Sends calls, and notes what must come of them. Each run has a key, which begins with ``name``."""

    def __init__(self, app, name):
        self._app, self._name = app, name
        self._results, self._runs = {}, []

    def key(self, word):
        return f"{self._name}/{word}"

    def call(self, task, word, *args):
        return self._app.tasks[task].s(self.key(word), *args)

    def add(self, signature, result, *words):
        """``words`` name the runs that the call causes."""
        return self.expect(signature.delay().id, result, *words)

    def expect(self, task_id, result, *words):
        self._results[task_id] = result
        self._runs += map(self.key, words)
        return task_id

    def as_json(self):
        return {"results": self._results, "runs": self._runs}


def send_every_kind(app, name):
    """A new kind of task or canvas goes here. Every upgrade test then covers it."""
    sent = Sent(app, name)
    key, call, add = sent.key, sent.call, sent.add

    add(call("early", "early"), key("early"), "early")
    add(call("late", "late").set(priority=3), key("late"), "late")
    add(call("late", "delayed").set(countdown=0.2), key("delayed"), "delayed")
    add(call("early", "packed").set(serializer="msgpack", compression="gzip"), key("packed"), "packed")
    for task in ("retry_early", "retry_late"):
        add(call(task, task, "celery"), key(task), f"{task}/0", f"{task}/1")

    add(call("mail", "v1", TOKEN).set(contract_version=1), {"sent": f"{key('v1')} en True"}, "v1")
    add(call("mail", "v2", "de", TOKEN), {"sent": f"{key('v2')} de True"}, "v2")
    add(call("login", "typed", TOKEN), True, "typed")
    add(call("mail", "secret", "de", TOKEN) | call("use_receipt", "receipt"), True, "secret", "receipt")

    steps = call("early", "step1") | call("follow", "step2") | call("follow", "step3")
    add(steps, [[key("step1"), key("step2")], key("step3")], "step1", "step2", "step3")
    members = [call("early", "member1"), call("late", "member2")]
    joined = [[key("member1"), key("member2")], key("body")]
    add(chord(members, call("follow", "body")), joined, "member1", "member2", "body")
    add(call("late", "linked").set(link=call("follow", "callback")), key("linked"), "linked", "callback")

    if not IS_FIRST_RELEASE:
        add(call("limited", "limited"), [key("limited"), None], "limited")
        first = add(call("unique", "unique", "first"), [key("unique"), "first"], "unique")
        assert call("unique", "unique", "repeat").delay().id == first

    schema = app.conf.broker_transport_options.get("schema", "workhorse")
    with psycopg.connect(libpq_url(app.conf.broker_url)) as connection:
        with publish_on(connection):
            call("late", "rolled back").delay()
        connection.rollback()
        with publish_on(connection):
            add(call("late", "committed"), key("committed"), "committed")
            if not IS_FIRST_RELEASE:
                # In one transaction, so that no worker can start the first before the second is sent.
                call("debounced", "debounced", "draft").delay()
                add(call("debounced", "debounced", "final"), [key("debounced"), "final"], "debounced")
        statement = f"""SELECT "{schema}".enqueue('late', %s::jsonb)"""
        (task_id,) = connection.execute(statement, [json.dumps({"key": key("sql")})]).fetchone()
        sent.expect(task_id, key("sql"), "sql")
    return sent.as_json()


def send_unfinished(app, name):
    """Chords and a chain that stop halfway, until a worker takes the queue ``held``."""
    sent = Sent(app, name)
    key, call = sent.key, sent.call

    def held(task, word):
        return call(task, word).set(queue="held")

    members = [call("late", "member"), held("late", "held_member")]
    joined = [[key("member"), key("held_member")], key("body")]
    sent.add(chord(members, call("follow", "body")), joined, "member", "held_member", "body")
    members = [call("mail", "secret", "de", TOKEN), held("late", "held_plain")]
    secret_chord = chord(members, call("use_secrets", "secret_body", TOKEN))
    sent.add(secret_chord, [True, key("held_plain"), True], "secret", "held_plain", "secret_body")
    steps = call("mail", "step", "de", TOKEN) | held("use_receipt", "held_step") | call("follow", "last_step")
    sent.add(steps, [True, key("last_step")], "step", "held_step", "last_step")
    return sent.as_json()


def send_failing_chord(app, name):
    """Its body has a secret. Returns the ids of the member that fails and of the body."""
    call = Sent(app, name).call
    members = [call("mail", "member", "de", TOKEN), call("fragile", "fragile")]
    return [members[1].freeze().id, chord(members, call("use_secrets", "body", TOKEN)).delay().id]


def send_chord_with_secret_errback(app, name):
    """Returns the ids of its one member, which waits on the queue ``held``, and of its body."""
    call = Sent(app, name).call
    member = call("late", "member").set(queue="held")
    body = call("follow", "body").on_error(call("lax_errback", "errback", TOKEN))
    return [member.freeze().id, chord([member], body).delay().id]


def send_until_stopped(app, name, waits):
    """Sends rounds until the file ``stop`` appears. With ``waits`` it gets each round's results first."""
    folder, rounds = Path(app.conf.test_folder), []
    while not (folder / "stop").exists():
        rounds.append(send_every_kind(app, f"{name}/{len(rounds)}"))
        (folder / f"{name}.{len(rounds)}.sent").touch()
        if waits:
            assert outcomes(app, list(rounds[-1]["results"])) == rounds[-1]["results"]
        else:
            time.sleep(1)
    for sent in rounds:
        assert outcomes(app, list(sent["results"])) == sent["results"]
    return [key for sent in rounds for key in sent["runs"]]


def connect(app):
    """Returns the error of the first call, if it has one."""
    try:
        app.AsyncResult("nothing").ready()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def ping(app):
    return list(app.control.inspect(timeout=30, limit=1).ping())


def send(app, *calls):
    """Each call is ``[task, args, options]``. Returns their ids."""
    return [app.tasks[task].apply_async(args, **options).id for task, args, options in calls]


def save_group(app, *keys):
    result = group(app.tasks["early"].s(key) for key in keys).delay()
    result.save()
    result.get(timeout=60)
    return result.id


def restore_group(app, group_id):
    return GroupResult.restore(group_id, app=app).get(timeout=60)


def outcomes(app, ids):
    """Waits for each result. An error is given as its class's full name and its text."""
    found = {task_id: app.AsyncResult(task_id).get(timeout=120, propagate=False) for task_id in ids}
    return {
        task_id: f"{type(value).__module__}.{type(value).__name__}: {value}"
        if isinstance(value, Exception)
        else value
        for task_id, value in found.items()
    }


def commands(app, *lines):
    """Runs each ``celery workhorse`` line, which must succeed. Returns the output, parsed if it is JSON."""
    (entry_point,) = metadata.entry_points(group="celery.commands", name="workhorse")
    printed = {}
    for line in lines:
        done = CliRunner().invoke(
            entry_point.load(), shlex.split(line), obj=SimpleNamespace(app=app), catch_exceptions=False
        )
        assert done.exit_code == 0, f"{line}: {done.output}"
        printed[line] = json.loads(done.stdout) if "--json" in line else done.stdout
    return printed
