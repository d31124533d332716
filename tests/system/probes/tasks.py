"""An app that knows nothing of this package, and ways to hold its worker or its beat still."""

import ctypes
from pathlib import Path

import click
from celery import bootsteps, signals


def hold(app, name):
    """Blocks the whole thread, also under gevent and eventlet, for as long as the test keeps the file."""
    path = Path(app.conf.test_folder, name)
    if path.exists():
        Path(f"{path}.reached").touch()
    while path.exists():
        ctypes.CDLL(None).usleep(50_000)


def register(app):
    @app.task(name="held")
    def held(name):
        hold(app, name)
        return name

    class HeldStart(bootsteps.StartStopStep):
        def start(self, consumer):
            hold(app, "start")

    app.steps["consumer"].add(HeldStart)

    @signals.task_received.connect(weak=False)
    def stall_worker(request, **_):
        hold(app, f"{request.args[0]}.loop")

    @signals.before_task_publish.connect(weak=False)
    def stall_beat(**_):
        if app.conf.beat_schedule:
            hold(app, "send")

    if app.conf.get("test_own_option"):
        option = click.Option(
            ["--probe"], callback=lambda _ctx, _option, value: print(f"own option: {value}")
        )
        app.user_options["worker"].add(option)
