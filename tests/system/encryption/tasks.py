"""An app whose handlers note the secrets that they get. Each route has a secret of its own."""

import datetime
import decimal
from pathlib import Path

import psycopg
from celery import group
from pydantic import BaseModel, SecretStr

from celery_workhorse import Contract, ContractTask, Version, finish_on
from tests.support import libpq_url, wait_until
from tests.system.contracts.journal import note, noted

MODULE = __name__

# Fixed, so that a failure can be repeated.
OLD_KEY = "b2xkLWtleS1vbGQta2V5LW9sZC1rZXktb2xkLWtleS0="
NEW_KEY = "bmV3LWtleS1uZXcta2V5LW5ldy1rZXktbmV3LWtleS0="

TYPED = {
    "when": datetime.datetime(2030, 1, 2, tzinfo=datetime.timezone.utc),
    "amount": decimal.Decimal("1.10"),
    "raw": b"\xff\x00",
}


def keys(*given):
    return {"workhorse_encryption_keys": list(given)}


def secret(route):
    return f"canary.{route}.7f3a9c"


def received(site):
    """What each route's handlers got, in order."""
    found = {}
    for route, value in noted(site, "got"):
        found.setdefault(route, []).append(value)
    return found


def wait_for_routes(site, routes):
    def missing():
        return set(routes) - received(site).keys()

    try:
        wait_until(lambda: not missing(), 40)
    except AssertionError:
        raise AssertionError(f"No handler got {sorted(missing())}") from None


class Card(BaseModel):
    holder: str
    number: SecretStr


def _has(*names):
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": names}


def register(app):
    folder = Path(app.conf.test_folder)

    def got(route, value):
        note(app, "got", (route, value))

    def task(name, payload=("token",), result=(), **options):
        version = Version(1, sensitive_payload_keys=payload, sensitive_result_keys=result)
        return app.task(name=name, base=ContractTask, contract=Contract(version), **{"bind": True, **options})

    @task("use")
    def use(self, route, token):
        got(route, token)
        return route

    @task("nested", payload=["/cards/*/number"])
    def nested(self, route, cards):
        got(route, cards[0]["number"])

    @app.task(name="typed", base=ContractTask, contract=Contract(Version(1, payload=Card)))
    def typed(holder, number):
        got(holder, number)

    @task("step")
    def step(self, earlier, route, token):
        got(route, token)
        return route

    @task("errback", bind=False)
    def errback(request, error, traceback, route, token):
        got(route, token)

    @task("sent_errback", bind=False)
    def sent_errback(failed_id, *, token):
        got(token.split(".")[1], token)

    @task("retries", max_retries=1)
    def retries(self, route, token, anew=False):
        if not self.request.retries:
            raise self.retry(args=(route, secret(route)) if anew else None, countdown=0)
        got(route, token)

    @task("replaces")
    def replaces(self, route, many=False):
        replacement = use.s(route, secret(route))
        return self.replace(group(replacement, replacement.clone()) if many else replacement)

    @task("fragile")
    def fragile(self, route, token):
        if not (folder / "mended").exists():
            raise ValueError(token)
        got(route, token)

    @task("gated")
    def gated(self, route, token):
        wait_until((folder / "open").exists, 120)
        got(route, token)
        return route

    @task("issue", payload=(), result=["token"])
    def issue(self, route):
        return {"route": route, "token": secret(route)}

    @task("finishes", payload=(), result=["token"], acks_late=True)
    def finishes(self, route, then_wait=False):
        with psycopg.connect(libpq_url(app.conf.broker_url)) as connection:
            result = finish_on(connection, {"route": route, "token": secret(route)})
        note(app, "finished", route)
        if then_wait:
            wait_until((folder / "open").exists, 120)
        return result

    @app.task(name="becomes_issue", bind=True)
    def becomes_issue(self, route):
        return self.replace(issue.s(route))

    @app.task(name="receive", bind=True)
    def receive(self, results, retry=False):
        """Has no contract."""
        if retry and not self.request.retries:
            raise self.retry(countdown=0)
        for result in results if isinstance(results, list) else [results]:
            if isinstance(result, dict):
                got(result["route"], result["token"])

    @app.task(name="after")
    def after(route):
        """Ends after the result of that route's task has been stored."""
        app.AsyncResult(route).get(timeout=60, disable_sync_subtasks=False)

    @app.task(name="plain")
    def plain(*_):
        return "plain"

    @app.task(name="fails")
    def fails(*_):
        raise ValueError

    renamed = Contract(
        Version(1, payload=_has("route", "pin"), sensitive_payload_keys=["pin"]),
        Version(
            2,
            payload=_has("route", "token"),
            sensitive_payload_keys=["token"],
            migrate=lambda payload: {"route": payload["route"], "token": payload["pin"].removesuffix("!")},
            downgrade=lambda payload: {"route": payload["route"], "pin": payload["token"] + "!"},
        ),
        current=app.conf.get("test_current", 1),
    )

    @app.task(name="versioned", base=ContractTask, contract=renamed)
    def versioned(route, token):
        got(route, token)
