"""What a client process does, on either release. ``Deployment.call`` runs these by name.

Each takes the app first, and otherwise takes and returns only JSON.
"""

import collections
import json
import shlex
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

from celery import chord, group
from celery.result import GroupResult
from click.testing import CliRunner

from tests.upgrade.tasks import TOKEN


class Sent:
    """Sends calls, and notes what must come of them."""

    def __init__(self):
        self.results = {}
        self.runs = {}

    def add(self, signature, result, runs):
        """``runs`` has the key of each run that the call causes, with its queue."""
        self.results[signature.delay().id] = result
        self.runs.update(runs)


def send_every_kind(app, name, here="celery", there="celery"):
    """Each call starts on the queue ``here``, and what follows it moves between that and ``there``.

    A new kind of task or canvas goes here. Every upgrade test then covers it.
    """
    sent = Sent()

    def key(word):
        return f"{name}/{word}"

    def call(task, word, *args, queue=here):
        return app.tasks[task].s(key(word), *args).set(queue=queue)

    def add(signature, result, **queues):
        sent.add(signature, result, {key(word): queue for word, queue in queues.items()})

    add(call("early", "early"), key("early"), early=here)
    add(call("late", "late").set(priority=3), key("late"), late=here)
    add(call("late", "delayed").set(countdown=0.2), key("delayed"), delayed=here)
    add(call("early", "packed").set(serializer="msgpack", compression="gzip"), key("packed"), packed=here)
    for task in ("retry_early", "retry_late"):
        add(call(task, task, there), key(task), **{f"{task}/0": here, f"{task}/1": there})

    add(call("mail", "v1", TOKEN).set(contract_version=1), {"sent": f"{key('v1')} en True"}, v1=here)
    add(call("mail", "v2", "de", TOKEN), {"sent": f"{key('v2')} de True"}, v2=here)
    add(call("login", "typed", TOKEN), True, typed=here)
    secret = call("mail", "secret", "de", TOKEN) | call("use_receipt", "receipt", queue=there)
    add(secret, True, secret=here, receipt=there)

    for task in ("early", "late"):
        first, second, third = (f"{task}_step{number}" for number in (1, 2, 3))
        steps = call(task, first) | call("follow", second, queue=there) | call("follow", third)
        add(steps, [[key(first), key(second)], key(third)], **{first: here, second: there, third: here})

    members = [call("early", "member1"), call("late", "member2", queue=there), call("late", "member3")]
    add(
        chord(members, call("follow", "body", queue=there)),
        [[key("member1"), key("member2"), key("member3")], key("body")],
        member1=here,
        member2=there,
        member3=here,
        body=there,
    )
    linked = call("late", "linked").set(link=call("follow", "callback", queue=there))
    add(linked, key("linked"), linked=here, callback=there)
    return vars(sent)


def send_rounds(app, name, count):
    rounds = [send_every_kind(app, f"{name}/{number}") for number in range(count)]
    return {part: dict(collections.ChainMap(*(sent[part] for sent in rounds))) for part in rounds[0]}


def send_gated_chord(app, name, here, there):
    """Its member on the queue ``there`` waits for the gate ``NAME gated``. Returns the body's id."""
    members = [
        app.tasks["late"].s(f"{name} member").set(queue=here),
        app.tasks["gated_late"].s(f"{name} gated").set(queue=there),
    ]
    return chord(members, app.tasks["follow"].s(f"{name} body").set(queue=here)).delay().id


def send_unfinished(app, name):
    """A chord and a chain that stop halfway, until a worker takes the queue ``held``."""
    sent, tasks = Sent(), app.tasks
    member, held_member, body, step, held_step, last_step = (
        f"{name}/{word}" for word in ("member", "held_member", "body", "step", "held_step", "last_step")
    )
    members = [tasks["late"].s(member), tasks["late"].s(held_member).set(queue="held")]
    sent.add(
        chord(members, tasks["follow"].s(body)),
        [[member, held_member], body],
        {member: "celery", held_member: "held", body: "celery"},
    )
    sent.add(
        tasks["mail"].s(step, "de", TOKEN)
        | tasks["use_receipt"].s(held_step).set(queue="held")
        | tasks["follow"].s(last_step),
        [True, last_step],
        {step: "celery", held_step: "held", last_step: "celery"},
    )
    return vars(sent)


def send_until_stopped(app):
    """Keeps two rounds in flight until the file ``stop`` appears. A wrong result ends it."""
    runs, waiting = {}, {}
    while not Path(app.conf.test_folder, "stop").exists():
        sent = send_every_kind(app, f"from run {len(runs)}")
        assert outcomes(app, list(waiting)) == waiting
        waiting = sent["results"]
        runs.update(sent["runs"])
    assert outcomes(app, list(waiting)) == waiting
    return runs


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
    found = {task_id: app.AsyncResult(task_id).get(timeout=60, propagate=False) for task_id in ids}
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


def send_secrets(app, here, there):
    """Each begins on the queue ``here``, and has its secret used on ``there``. Returns the last ids."""
    lax, early, use_receipts = (app.tasks[name] for name in ("lax", "early", "use_receipts"))
    errback = app.tasks["lax_errback"].s("errback", TOKEN)
    signatures = [
        lax.s("own", TOKEN).set(queue=there),
        lax.s("packed", TOKEN).set(queue=there, serializer="msgpack", compression="gzip"),
        lax.starmap([("mapped", TOKEN)]).set(queue=there),
        early.s("first").set(queue=here) | lax.si("step", TOKEN).set(queue=there),
        chord([lax.s("member", TOKEN).set(queue=here)], use_receipts.s("body").set(queue=there)),
        chord([early.s("undecodable").set(queue=there)], early.si("never").on_error(errback)),
    ]
    return [signature.delay().id for signature in signatures]


def send_chord_with_secret_result(app, first, last):
    members = [
        app.tasks["lax"].s("member", TOKEN).set(queue=first),
        app.tasks["gated_late"].s("gated").set(queue=last),
    ]
    return chord(members, app.tasks["use_receipts"].s("body").set(queue=last)).delay().id
