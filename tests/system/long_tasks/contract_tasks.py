"""An export in the release that the setting test_release names, and tasks that fail on cue."""

import time
from pathlib import Path

from celery_workhorse import Contract, Version, contract_task
from tests.system.broker import tasks as broker_tasks

MODULE = __name__


def _schema(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _migrate(payload):
    return {"name": payload["name"], "pin": payload["pin"], "cursor": {"after": payload.get("after", 0)}}


def _careless(payload):
    """It is right for every call that a producer sends."""
    return {**payload, "cursor": {"after": 0}}


def _downgrade(payload):
    return {"name": payload["name"], "pin": payload["pin"], **payload["cursor"]}


_FIRST = Version(
    1,
    payload=_schema(name={}, pin={}, after={"type": "integer"}),
    parameters=["name", "pin", "after"],
    sensitive_payload_keys=["pin"],
    result={"type": "object"},
)


def register(app):
    broker_tasks.register(app)
    folder, note = Path(app.conf.test_folder), app.tasks["note"].run
    release = app.conf.get("test_release", "first")

    def work(name, after, save):
        while not (folder / f"{name}.open").exists():
            after += 1
            note(name, after)
            time.sleep(0.02)
            save(after)
        return after

    if release == "first":

        @contract_task(app, name="report", bind=True, contract=Contract(_FIRST))
        def report(self, name, pin, after=0):
            return {"last": work(name, after, lambda after: self.checkpoint(after=after)), "same": pin[::-1]}

    else:
        second = Version(
            2,
            payload=_schema(name={}, pin={}, cursor={"type": "object"}),
            migrate=_careless if release == "careless" else _migrate,
            downgrade=_downgrade,
            result={"type": "array"},
            downgrade_result=lambda result: dict(zip(["last", "same"], result, strict=True)),
        )

        @contract_task(app, name="report", bind=True, contract=Contract(_FIRST, second))
        def report(self, name, pin, cursor):
            return [
                work(name, cursor["after"], lambda after: self.checkpoint(cursor={"after": after})),
                pin[::-1],
            ]

    def steps(self, name, items, plan, after=0, extra=None):
        """Each attempt saves the checkpoints of one step of its plan, and then ends as that says."""
        attempt = (
            len((folder / f"{name}.runs").read_text().splitlines())
            if (folder / f"{name}.runs").exists()
            else 0
        )
        note(name, after)
        if attempt == len(plan):
            return {"items": items, "after": after, "extra": extra}
        items.clear()
        *checkpoints, end = plan[attempt]
        for arguments in checkpoints:
            if arguments.get("extra") == "large":
                arguments = {"extra": "x" * 70 * 1024 * 1024}
            elif arguments.get("extra") == "object":
                arguments = {"extra": object()}
            try:
                self.checkpoint(**arguments)
            except Exception as error:
                note(f"{name}-errors", type(error).__name__)
        if end == "fail":
            raise ValueError(name)
        if end == "autoretry":
            raise KeyError(name)
        raise self.retry(countdown=0, **({} if end == "retry" else end))

    options = {"bind": True, "autoretry_for": (KeyError,), "default_retry_delay": 0}
    checked = Contract(Version(1, payload={"type": "object", "properties": {"after": {"type": "integer"}}}))
    app.task(name="plain_steps", **options)(steps)
    contract_task(app, name="checked_steps", contract=checked, **options)(steps)

    @app.task(name="pages", bind=True)
    def pages(self, api_key, page_token=None):
        if page_token is None:
            self.checkpoint(page_token="second-secret"[::-1])
            raise ValueError("no page")
        return [api_key[::-1], page_token[::-1]]
