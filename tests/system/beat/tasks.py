import os
import signal
from pathlib import Path

from celery import signals
from celery.schedules import BaseSchedule

from celery_workhorse import Contract, ContractTask, Version
from tests.system.contracts import journal

MODULE = __name__

SCHEDULER = "celery_workhorse.beat:Scheduler"


def schedule_of(entries):
    return {
        name: entry if isinstance(entry, dict) else {"task": "note", "schedule": entry, "args": [name]}
        for name, entry in entries.items()
    }


class OncePerHour(BaseSchedule):
    """Due when the hour is no longer that of the last run."""

    def is_due(self, last_run_at):
        now = self.now()
        return f"{now:%F %H}" != f"{last_run_at:%F %H}", 3600 - 60 * now.minute - now.second


class Always(BaseSchedule):
    """Ignores the last run, and counts on beat to wait."""

    def is_due(self, last_run_at):
        return True, 600


class WhileThereIsWork(BaseSchedule):
    """Due when work has come since the last run, which it does all the time. It asks for 8 seconds' rest."""

    def is_due(self, last_run_at):
        return self.now() > last_run_at, 8


def _report_to_sentry(app):
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration

    class Journal(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                if item.type == "check_in":
                    fields = ("monitor_slug", "status", "check_in_id")
                    journal.note(app, "monitor", item.payload.json.get("monitor_config"))
                    journal.note(app, "check-in", [item.payload.json[field] for field in fields])

    sentry_sdk.init(
        "http://key@127.0.0.1/1",
        transport=Journal,
        auto_enabling_integrations=False,
        integrations=[CeleryIntegration(monitor_beat_tasks=True)],
    )


def register(app):
    if app.conf.get("test_sentry"):
        _report_to_sentry(app)
    app.main = app.conf.get("test_app_name", app.main)

    @app.task(name="note")
    def note(value=None):
        journal.note(app, "note", value)

    payload = {"type": "object", "properties": {"user": {"type": "string"}, "token": {"type": "string"}}}

    contract = Contract(Version(1, payload=payload, sensitive_payload_keys=["token"]))

    @app.task(name="log_in", base=ContractTask, contract=contract)
    def log_in(user, token):
        journal.note(app, "log_in", token)

    @app.task(name="fail")
    def fail(value=None):
        raise KeyError

    @app.task(name="connect")
    def connect(host, password):
        journal.note(app, "connect", password)

    if os.environ.get("TEST_APP_DESCRIPTION"):
        signals.after_task_publish.connect(lambda **_: _take_signal(app), weak=False)


def _take_signal(app):
    """The file ``signal`` asks the next beat that is between its enqueue and its commit to signal itself."""
    folder = Path(app.conf.test_folder)
    try:
        taken = (folder / "signal").rename(folder / f"signal-{os.getpid()}")
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.Signals[taken.read_text()])
