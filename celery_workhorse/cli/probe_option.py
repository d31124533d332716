"""``--probe`` for Celery's own commands. Every ``celery`` command imports this, so it loads nothing else."""

import click
from celery.bin.base import CeleryOption
from celery.bin.beat import beat
from celery.bin.worker import worker


def _arrange(ctx: click.Context, _option: click.Parameter, address: str | None) -> None:
    if address is not None and not ctx.resilient_parsing:
        from celery_workhorse.probes import starting

        starting.arrange(ctx.command.name, address)


# Its name is not "probe", so that an app that has an option --probe of its own keeps it.
OPTION = CeleryOption(
    ["--probe", "probe_address"],
    metavar="HOST:PORT",
    callback=_arrange,
    expose_value=False,
    help_group="Workhorse Options",
    help="Serve /livez and /readyz at this address. Needs a workhorse:// broker.",
)


def add() -> None:
    """Celery's ``user_options`` would take a line in each app."""
    for command in (worker, beat):
        command.params.append(OPTION)
