"""One app in three releases, chosen by the setting ``test_release``."""

from celery_workhorse import Contract, ContractTask, Version, unchanged
from tests.system.contracts.journal import note

MODULE = __name__

STRING, BOOLEAN, INTEGER = ({"type": name} for name in ("string", "boolean", "integer"))


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def add_site(payload):
    # In place, and not idempotent: a second migration of the same payload would show.
    payload["user"] += "@2"
    payload["site"] = "main"
    return payload


def drop_site(payload):
    del payload["site"]
    return {**payload, "user": payload["user"].removesuffix("@2")}


def rename_email(payload):
    return {"address": payload.pop("email"), **payload}


def restore_email(payload):
    return {"email": payload.pop("address"), **payload}


def signup_versions(shuffled):
    first = record(user=STRING, email=STRING, is_new=BOOLEAN)
    if shuffled:
        first["properties"] = dict(sorted(first["properties"].items()))
    return [
        Version(1, payload=first, result=STRING),
        Version(
            2,
            payload=record(user=STRING, email=STRING, site=STRING, is_new=BOOLEAN),
            result=STRING,
            migrate=add_site,
            downgrade=drop_site,
        ),
        Version(
            3,
            payload=record(user=STRING, address=STRING, site=STRING, is_new=BOOLEAN),
            result=record(welcomed=STRING),
            migrate=rename_email,
            downgrade=restore_email,
            downgrade_result=lambda result: result["welcomed"],
        ),
    ]


def register(app):
    release = app.conf.test_release
    options = {"shared": False, "default_retry_delay": 0}

    def contracted(name, versions, bind=True):
        kept = versions[app.conf.get("test_oldest", 1) - 1 : release]
        contract = Contract(*kept, **app.conf.get("test_contract", {}))
        return app.task(name=name, base=ContractTask, contract=contract, bind=bind, **options)

    def welcome(task, **payload):
        note(app, task.name, {**payload, "release": release, "retries": task.request.retries})
        if payload["user"].startswith("flaky") and not task.request.retries:
            task.retry()
        return payload["user"]

    def signup_1(self, user, email, is_new):
        return welcome(self, user=user, email=email, is_new=is_new)

    def signup_2(self, user, email, site, is_new):
        return welcome(self, user=user, email=email, site=site, is_new=is_new)

    def signup_3(self, user, address, site, is_new):
        return {"welcomed": welcome(self, user=user, email=address, site=site, is_new=is_new)}

    versions = signup_versions(app.conf.get("test_shuffled"))
    contracted("signup", versions)([signup_1, signup_2, signup_3][release - 1])

    # Every integer fits both versions, and means something else in each.
    charge = contracted(
        "charge",
        [
            Version(1, payload=record(amount=INTEGER)),
            Version(
                2, payload=record(amount=INTEGER), migrate=lambda euros: {"amount": euros["amount"] * 100}
            ),
            Version(3, payload=record(amount=INTEGER), migrate=unchanged),
        ],
    )

    @charge
    def charge_cents(self, amount):
        note(app, "charge", amount)
        return amount

    from_celery = {"request": True, "exc": True, "traceback": True}
    alarm = contracted(
        "alarm",
        [
            Version(1, payload=record(**from_celery, team=STRING)),
            Version(
                2, payload=record(**from_celery, teams=True), migrate=lambda old: {"teams": [old["team"]]}
            ),
        ],
        bind=False,
    )

    def alarm_1(request, exc, traceback, team):
        note(app, "alarm", (repr(exc), team))

    def alarm_2(request, exc, traceback, teams):
        note(app, "alarm", (repr(exc), teams))

    alarm(alarm_1 if release == 1 else alarm_2)

    @app.task(name="echo", shared=False)
    def echo(value):
        return value

    @app.task(name="join", shared=False)
    def join(values):
        return "+".join(values)

    @app.task(name="fail", shared=False)
    def fail():
        raise KeyError("gone")

    @app.task(name=f"only_in_release_{release}", shared=False)
    def only_here(number):
        note(app, "only", (release, number))
