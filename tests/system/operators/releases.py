"""A mail service in the release that the setting ``release`` names: "one", "two", or a faulty "two"."""

import json
from pathlib import Path

from celery_workhorse import Contract, ContractTask, Version, unchanged

MODULE = __name__

TEXT = {"type": "string"}


def received(site):
    """The arguments of each call that a handler got."""
    path = site.folder / "received"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def mend(site):
    (site.folder / "mended").touch()


def _object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def _renaming(old, new):
    return lambda payload: {new if name == old else name: value for name, value in payload.items()}


def _needs_a_note(payload):
    return _renaming("to", "recipient")({**payload, "note": payload["note"]})


def _reads_its_parent(payload):
    return {"parent": payload["parent"] or None, "tag": payload["label"]}


def register(app):
    release = app.conf.get("release", "two")
    folder = Path(app.conf.test_folder)
    marked = app.conf.get("marked", True)
    secrets = {"sensitive_payload_keys": ["token", "/note/pin"], "sensitive_result_keys": ["receipt"]}
    secrets = secrets if marked else {}

    def deliver(**arguments):
        with (folder / "received").open("a") as file:
            file.write(json.dumps(arguments) + "\n")

    address = {"type": "string", "maxLength": 9} if release == "edited" else TEXT
    first = Version(
        1, payload=_object("to", to=address, token=TEXT, note=True), max_payload_bytes=2000, **secrets
    )
    second = Version(
        2,
        payload=_object("recipient", recipient=TEXT, token=TEXT, note=True),
        migrate=_needs_a_note if release == "bad_migration" else _renaming("to", "recipient"),
        downgrade=None if release == "no_downgrade" else _renaming("recipient", "to"),
        **secrets,
    )
    first_log = Version(1, payload=_object("tag", parent=True, tag=TEXT))
    second_log = Version(
        2,
        payload=_object("label", parent=True, label=TEXT),
        migrate=_renaming("tag", "label"),
        downgrade=_reads_its_parent if release == "curious" else _renaming("label", "tag"),
        downgrade_result=unchanged,
    )

    if release == "one":

        @app.task(name="mail.send", base=ContractTask, contract=Contract(first))
        def send_one(to, token="", note=None):
            deliver(to=to, token=token, note=note)
            return {"sent": to, "receipt": token}

        @app.task(name="mail.log", base=ContractTask, contract=Contract(first_log))
        def log_one(parent, tag):
            deliver(parent=parent, tag=tag)
            return tag

    else:
        skipped = 1 if release == "dropped" else 0

        @app.task(name="mail.send", base=ContractTask, contract=Contract(*[first, second][skipped:]))
        def send_two(recipient, token="", note=None):
            deliver(recipient=recipient, token=token, note=note)
            if release == "broken" or note == "fail":
                raise ValueError(f"Cannot sign in with {token}")
            return {"sent": recipient, "receipt": token}

        @app.task(name="mail.log", base=ContractTask, contract=Contract(*[first_log, second_log][skipped:]))
        def log_two(parent, label):
            deliver(parent=parent, label=label)
            return label

    @app.task(name="echo")
    def echo(value=None):
        return value

    @app.task(name="total")
    def total(values):
        return sum(values)

    @app.task(name="fragile")
    def fragile(value):
        if not (folder / "mended").exists():
            raise OSError("not mended yet")
        return value

    @app.task(name="stubborn", bind=True, max_retries=1)
    def stubborn(self):
        deliver(retries=self.request.retries)
        raise self.retry(exc=OSError("again"), countdown=0)
