"""Uses an app that has not opted in, by every route that has a patch, and prints what it saw as JSON.

With the argument ``patched``, all the patches are applied first, beside an app that has opted in.
"""

import collections
import dataclasses
import inspect
import json
import logging
import re
import sys
import tempfile
import threading
import types
from unittest import mock

import pydantic
from celery import Celery, beat, chain, chord, group, signals
from celery.app.task import Context
from celery.backends.base import Backend
from celery.contrib.testing.worker import start_worker
from celery.worker import state
from celery.worker.consumer import Connection
from kombu import Message

from tests.support import wait_until

# Flower need not be installed: its views only have to hold a factory of this name.
for module_name in ("flower", "flower.views", "flower.views.broker", "flower.api", "flower.api.tasks"):
    sys.modules[module_name] = types.ModuleType(module_name)
    sys.modules[module_name].Broker = lambda url: f"Flower's own broker for {url}"

seen = collections.defaultdict(list)
# For each target of each row that has a condition, the answers that the condition gave.
answers = {}


def takes_token(token): ...


def apply_patches():
    from celery_workhorse.patches.patching import Patch

    def recording(patch, target):
        given = answers[f"{target} {patch.reason}"] = []

        def when(*args, **kwargs):
            given.append(bool(patch.when(*args, **kwargs)))
            return given[-1]

        return dataclasses.replace(patch, targets=[target], when=when)

    def apply_with_recording(row, apply=Patch.apply):
        for patch in [row] if isinstance(row.when, str) else [recording(row, each) for each in row.targets]:
            apply(patch)

    Patch.apply = apply_with_recording

    import celery_workhorse.plugin  # noqa: F401
    from celery_workhorse import Contract, ContractTask, Version, publish_on

    # Its task has the name of one of the unrelated app's.
    other = Celery("other", broker="memory://", set_as_current=False)
    contract = Contract(Version(1, sensitive_payload_keys=["token"], sensitive_result_keys=["token"]))
    task = other.task(name="echo", base=ContractTask, contract=contract, shared=False)(takes_token)
    with publish_on(None):
        task.apply_async(["hidden"], queue="other")
    for given in answers.values():
        given.clear()


class Token(pydantic.BaseModel):
    token: pydantic.SecretStr


def build_app():
    app = Celery("unrelated", broker="memory://", backend="cache+memory://")
    app.conf.update(
        broker_transport_options={"polling_interval": 0.01}, result_extended=True, beat_schedule={}
    )
    app.conf.update(
        worker_hijack_root_logger=False, worker_prefetch_multiplier=0, result_chord_retry_interval=0
    )

    @app.task(name="echo", shared=False)
    def echo(token):
        return {"token": token}

    @app.task(name="model", shared=False, pydantic=True)
    def model() -> Token:
        return Token(token="in a model")

    @app.task(name="again", shared=False, bind=True)
    def again(self, token):
        if not self.request.retries:
            raise self.retry(countdown=0)
        return self.replace(echo.s(token))

    @app.task(name="inspect", shared=False)
    def inspect_self(token):
        return [request.info()["args"] for request in state.active_requests]

    return app


def use_without_a_worker(app):
    echo = app.tasks["echo"]

    def member(number):
        seen["order of a group"].append(f"made {number}")
        return echo.s(number)

    def published(body, **_):
        seen["order of a group"].append(f"sent {list(body[0])}")

    signals.after_task_publish.connect(published)
    group(member(number) for number in range(5)).delay()
    signals.after_task_publish.disconnect(published)

    seen["eager"] = [
        echo.s("called")(),
        app.tasks["model"].apply().get(),
        group(echo.s(1), echo.s(2)).apply().get(),
        chain(echo.s(1), echo.s()).apply().get(),
        chord([echo.s(1), echo.s(2)], echo.s()).apply().get(),
    ]
    # Only Celery 5.7 logs there that an errback has failed.
    logging.getLogger("celery.backends.base").error("As for an errback.")
    app.backend.mark_as_revoked("revoked", "as asked")
    app.backend.mark_as_failure("failed", ValueError("as asked"))
    body = echo.s().set(task_id="body")
    app.backend._call_task_errbacks(Context(id="failed", errbacks=[]), ValueError("as asked"), None)
    try:
        raise ValueError("in a chord")
    except ValueError as error:
        app.backend.chord_error_from_stack(body, error)
    seen["states"] = [app.AsyncResult(name).state for name in ("revoked", "failed", "body")]
    # This backend has an apply_chord of its own.
    Backend.apply_chord(app.backend, ("group", []), echo.s().set(queue="unconsumed"))
    seen["joined"] = app.ResultSet([]).join_native()
    seen["chunks"] = repr(echo.chunks([(1,), (2,)], 1).group())
    seen["reprs"] = [repr(echo.s("shown")), repr(echo.map([1])), repr(echo.starmap([(1,)]))]
    seen["flower"] = [
        sys.modules[name].Broker("redis://") for name in sys.modules if name.startswith("flower")
    ]

    seen["schedule"].append(app.add_periodic_task(60, app.signature("elsewhere", ["shown"])))
    seen["schedule"].append(app.conf.table()["beat_schedule"])
    with tempfile.TemporaryDirectory() as folder:
        service = beat.Service(app, schedule_filename=f"{folder}/schedule")
        signals.beat_init.send(sender=service)
        entry = service.scheduler.schedule[seen["schedule"][0]]
        seen["schedule"].append(repr(entry))
        service.scheduler.apply_async(entry)
        service.scheduler.close()
    app.conf.update(old_broker_url="redis://user:password@host")
    seen["urls"] = [app.conf.table()[name] for name in ("old_broker_url", "result_backend")]


def use_with_a_worker(app):
    tasks = app.tasks
    with start_worker(app, perform_ping_check=False, loglevel="DEBUG") as worker:
        consumer = worker.consumer
        # Celery's worker for tests leaves this signal out.
        signals.worker_ready.send(sender=consumer)
        connection_step = next(step for step in consumer.steps if isinstance(step, Connection))
        seen["worker"] = [
            [cls.__module__ for cls in type(consumer).__mro__],
            connection_step.info(consumer)["broker"]["transport"],
            sorted(thread.name for thread in threading.enumerate() if "workhorse" in thread.name),
        ]
        for signature in (
            tasks["again"].s("retried"),
            tasks["inspect"].s("inspected"),
            tasks["echo"].map(["mapped"]),
            # A header of the app's own, and a later step that only another program knows.
            tasks["echo"].s("headed").set(headers={"contract_version": "not ours!"}),
            tasks["echo"].s("linked").set(link=app.signature("elsewhere")),
        ):
            result = signature.delay()
            seen["results"].append([result.get(timeout=30, interval=0.01), result.args])
        header = [tasks["echo"].s(1), tasks["echo"].s(2)]
        seen["results"].append(chord(header, tasks["echo"].s()).delay().get(timeout=30, interval=0.01))
        seen["revoked"] = app.control.revoke("unsent", reply=True, limit=1, timeout=30)[0].popitem()[1]
        body = {"task": "echo"}
        for method in (consumer.on_decode_error, consumer.on_unknown_message, consumer.on_invalid_task):
            message = Message(json.dumps(body), headers={}, channel=mock.Mock(no_ack_consumers=None))
            given = {"body": body, "message": message, "exc": ValueError("as asked")}
            method(**{name: given[name] for name in list(inspect.signature(method).parameters)})
        wait_until(lambda: sum("unregistered" in line for line in seen["log"]) == 2)


class Log(logging.Handler):
    def emit(self, record):
        text = record.getMessage()
        if "TaskPool: Apply" in text:
            seen["log"].append(f"pool line with a request: {'{' in text}")
        elif "unregistered" in text:
            seen["log"].append(text.partition("The full contents of the message headers")[0])
        elif '{"task": "echo"}' in text or "{'task': 'echo'}" in text:
            seen["log"].append(f"a dump of a message: {text[:25]}")
        elif "succeeded in" in text:
            seen["log"].append(re.sub(r"in \S+s:", "", text))


@signals.before_task_publish.connect
def note_message(body, headers, **_):
    if headers["task"] != "celery.chord_unlock":
        seen["messages"].append([sorted(headers), headers["argsrepr"], headers["kwargsrepr"], body])


def main():
    if sys.argv[1:] == ["patched"]:
        apply_patches()
    seen.clear()
    signals.setup_logging.connect(lambda **_: None, weak=False)
    logging.basicConfig(level=logging.DEBUG, handlers=[Log()])
    app = build_app()
    app.set_default()
    use_without_a_worker(app)
    use_with_a_worker(app)
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "ID", json.dumps(seen, default=repr))
    observed = json.loads(text)
    for unordered in ("log", "messages"):
        observed[unordered].sort(key=str)
    loaded = "celery_workhorse.patches" in sys.modules
    print(json.dumps({"seen": observed, "answers": answers, "loaded": loaded}), file=sys.__stdout__)


if __name__ == "__main__":
    main()
