"""What the lock file guards of a task without a contract, and the contract that a break gets."""

import json
import re
import shlex
import sys
from typing import Annotated, Literal

import pytest
from celery import Task
from pydantic import Field

from celery_workhorse import contract_task
from celery_workhorse.contracts.scaffold import UNFINISHED
from tests.support.operating import Console


@pytest.fixture
def lock(site):
    return site.folder / "contracts.lock"


def release(site, function, settings=(), **options):
    app = site.app(**dict(settings))
    (
        contract_task(app, name="mail", **options)
        if "contract" in options
        else app.task(name="mail", **options)
    )(function)
    return app


def check(app, lock, *options, code=0):
    return Console(app)("contracts", "check", "--lock", lock, *options, code=code)


def wide(to: str, format: Literal["html", "text"] = "html"): ...


def narrow(to: str, format: Literal["html"] = "html"): ...


def test_a_hint_may_widen_and_not_narrow(site, lock):
    check(release(site, narrow), lock, "--update")
    assert "Could not try" not in check(release(site, narrow), lock)
    assert "Add --update" in check(release(site, wide), lock)
    check(release(site, wide), lock, "--update")
    said = check(release(site, narrow), lock, code=1)
    assert said.startswith("signature: The parameters of mail change, so")
    assert "the type hint of 'format' no longer admits \"text\"" in said


def test_what_cannot_be_decided_is_listed_and_passes(site, lock):
    def mail(pattern):
        def function(user: "User", code: Annotated[str, Field(json_schema_extra={"pattern": pattern})]): ...  # noqa: F821

        return release(site, function, {"task_routes": [lambda name, args, *_, **__: args[0]]})

    check(mail("^(?=a)a+$"), lock, "--update")
    said = check(mail("^(?!b)a+$"), lock)
    assert "The type hint of 'user' in mail is not guarded: name 'User' is not defined." in said
    assert "Whether the type hint of 'code' in mail still admits all that it did." in said
    assert "The queue of mail is not guarded: routing a call without arguments raised IndexError." in said


@pytest.mark.parametrize(
    "settings",
    [
        {"task_routes": {"m*": {"queue": "slow"}}},
        {"task_routes": [lambda name, *_, **__: "slow"]},
        {"task_default_queue": "slow"},
    ],
)
def test_a_changed_queue_is_reported(site, lock, settings):
    check(release(site, wide), lock, "--update")
    said = check(release(site, wide, settings), lock, code=1)
    assert (
        "queue: mail moves from the queue celery to slow. Keep a worker on celery until it is drained" in said
    )
    assert "queue: mail" in check(release(site, wide, settings), lock, "--update")
    check(release(site, wide, settings), lock)


def test_an_older_file_opens_and_gains_hints_and_queues(site, lock):
    lock.write_text(json.dumps({"format": 1, "tasks": {}, "signatures": {"mail": "(to, format=...)"}}))
    assert "Add --update" in check(release(site, narrow), lock)
    check(release(site, wide), lock, "--update")
    check(release(site, narrow), lock, code=1)
    lock.write_text(lock.read_text().replace('"enum"', '"emun"'))
    assert "not a lock file" in check(release(site, wide), lock, code=2)


class Tenanted(Task):
    def __call__(self, *args, **kwargs):
        return ["tenant", super().__call__(*args, **kwargs)]


def contract_in(site, source, monkeypatch):
    (site.folder / "pasted.py").write_text(source)
    monkeypatch.syspath_prepend(site.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sys.modules.pop("pasted", None)
    return __import__("pasted").CONTRACT


def test_the_command_that_a_break_names_prints_a_contract_to_complete(site, lock, monkeypatch):
    def old(to: str, euros: int, urgent: bool = False, copies: int = 1): ...

    def new(to: list[str], cents: int, currency: str, *, copies: int):
        return [to, cents, currency, copies]

    check(release(site, old, base=Tenanted), lock, "--update")
    app = release(site, new, base=Tenanted)
    (words,) = re.findall("`celery -A APP workhorse (.*?)`", check(app, lock, code=1))
    source = Console(app)(*shlex.split(words))
    assert ("@contract_task(app, contract=CONTRACT)" in source, "base= too" in source) == (True, True)
    pasted = release(site, new, base=Tenanted, contract=contract_in(site, source, monkeypatch))
    assert "fails: The migrate of version 2 of mail still raises" in check(pasted, lock, code=1)

    for blank, filled in [
        (f"    {UNFINISHED}\n", ""),
        ('payload.pop("euros")', 'payload.pop("euros") * 100'),
        (
            'if "urgent" in payload:\n        payload["currency"] = payload.pop("urgent")',
            'payload.pop("urgent", 0)',
        ),
        ('setdefault("currency", ...)', 'setdefault("currency", "EUR")'),
        ('setdefault("copies", ...)', 'setdefault("copies", 1)'),
        ('payload["to"] = ...', 'payload["to"] = [payload["to"]]'),
    ]:
        assert blank in source
        source = source.replace(blank, filled)
    done = release(site, new, base=Tenanted, contract=contract_in(site, source, monkeypatch))
    assert "fails" not in check(done, lock, "--update")
    check(done, lock)
    ran = done.tasks["mail"].apply(["ann", 5, True], contract_version=1)
    assert ran.get() == ["tenant", [["ann"], 500, "EUR", 1]]
    assert "already has a contract" in Console(done)(*shlex.split(words), code=2)


def test_a_change_of_order_needs_nothing_completed(site, lock, monkeypatch):
    def old(to, subject): ...

    def new(subject, to):
        return f"{subject} for {to}"

    check(release(site, old), lock, "--update")
    source = Console(release(site, new))("contracts", "scaffold", "mail", "--lock", lock)
    done = release(site, new, contract=contract_in(site, source, monkeypatch))
    assert done.tasks["mail"].apply(["ann", "hello"], contract_version=1).get() == "hello for ann"
