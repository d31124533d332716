"""The tasks that every peer runs."""

import os
import struct
import time

MODULE = __name__

STAMP = struct.Struct("d")

RATE = 100

# Eight fields, and about 300 bytes as JSON. None is secret by its name.
ARGUMENTS = {
    "order_id": 123456,
    "customer": "customer-0000000042",
    "email": "someone@example.com",
    "amount": 19.99,
    "currency": "EUR",
    "express": False,
    "note": "n" * 90,
    "account": "t" * 40,
}

_TYPES = {int: "integer", str: "string", float: "number", bool: "boolean"}
_PAYLOAD = {
    "type": "object",
    "properties": {name: {"type": _TYPES[type(value)]} for name, value in ARGUMENTS.items()},
    "required": list(ARGUMENTS),
    "additionalProperties": False,
}
_RESULT = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def _contract_options(release):
    """Producers run release 1 and workers release 2, so every message is migrated."""
    # Imported here, so that the other peers run without any of this package's hooks.
    from celery_workhorse import Contract, ContractTask, Version

    shared = {"payload": _PAYLOAD, "result": _RESULT, "sensitive_payload_keys": ["account"]}
    versions = [
        Version(1, **shared),
        Version(2, migrate=lambda payload: {**payload, "currency": payload["currency"].lower()}, **shared),
    ]
    return {"base": ContractTask, "contract": Contract(*versions[:release])}


def _one_version(**options):
    from celery_workhorse import Contract, ContractTask, Version

    return {"base": ContractTask, "contract": Contract(Version(1, **options))}


def register(app):
    stamps = os.open(f"{app.conf.test_folder}/stamps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    if app.conf.get("bench_profile"):
        from benchmarks import calls

        calls.profile_on_signal(app.conf.test_folder)

    if mechanism := app.conf.get("bench_without"):
        from benchmarks import switches

        switches.switch_off(mechanism)

    if app.conf.get("bench_checkpoints"):
        from benchmarks import checkpoints

        checkpoints.register(app, lambda: os.write(stamps, STAMP.pack(time.monotonic())))

    @app.task(name="anything", ignore_result=True)
    def anything(**arguments): ...

    def work(order_id, customer, email, amount, currency, express, note, account):
        os.write(stamps, STAMP.pack(time.monotonic()))
        return {"ok": True}

    @app.task(name="awaited", ignore_result=True)
    async def awaited(**arguments):
        return work(**arguments)

    def length(value):
        return len(value)

    app.task(length, name="length")
    app.task(work, name="work", ignore_result=True)
    if app.conf.get("bench_tags"):
        app.task(work, name="tagged", ignore_result=True, tags=["order_id", "customer"])
    if release := app.conf.get("bench_release"):
        app.task(work, name="checked", ignore_result=True, **_contract_options(release))
        version = {"sensitive_payload_keys": ["value"], "max_payload_bytes": 32 * 2**20}
        app.task(length, name="secret_length", **_one_version(**version))

    if app.conf.get("bench_flow"):
        from celery_workhorse import Concurrency, ContractTask, Ordered, Rate, Unique

        def hold(seconds, **_):
            os.write(stamps, STAMP.pack(time.monotonic()))
            time.sleep(seconds)

        shared = {"base": ContractTask, "ignore_result": True}
        app.task(work, name="unique", unique=Unique(by=["order_id"]), **shared)
        app.task(work, name="limited", limits=[Concurrency(1000, by=["order_id"])], **shared)
        app.task(work, name="ordered", limits=[Ordered(by=["order_id"])], **shared)
        app.task(work, name="rated", limits=[Rate(RATE)], **shared)
        app.task(hold, name="one_at_a_time", limits=[Concurrency(1, by=["tenant"])], **shared)

    @app.task(name="slow")
    def slow(**arguments):
        time.sleep(0.01)
        return stored.run(**arguments)

    @app.task(name="stored")
    def stored(**arguments):
        os.write(stamps, STAMP.pack(time.monotonic()))
        return {"ok": True}
