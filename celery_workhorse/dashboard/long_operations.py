"""Runs an operation that may take minutes, and sends its page line by line meanwhile."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import flask

from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.operations.errors import explained
from celery_workhorse.operations.verdict import Meter

logger = logging.getLogger(__name__)

# Between two lines. A proxy gives up on an answer that is silent for long.
_SECONDS = 2


class _Abandoned(Exception):
    """Nobody reads the page any more."""


class Operation(threading.Thread):
    def __init__(self, work: Callable[[Meter], Any]) -> None:
        super().__init__(name="workhorse-dashboard", daemon=True)
        self._work = work
        self._progress = "Working…"
        self.abandoned = threading.Event()
        self.result: Any = None
        self.failure: Exception | None = None

    def run(self) -> None:
        try:
            self.result = self._work(self._meter)
        except _Abandoned:
            pass
        except Exception as error:
            self.failure = error

    @contextlib.contextmanager
    def _meter(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        done = 0

        def advance(count: int) -> None:
            """Operations call this between two batches, where they can stop."""
            nonlocal done
            if self.abandoned.is_set():
                raise _Abandoned
            done += count
            self._progress = f"{label}: {done:,} of {max(done, total):,}"

        yield advance

    def progress(self) -> Iterator[str]:
        while self.is_alive():
            yield self._progress
            self.join(_SECONDS)

    def failure_in_words(self) -> str:
        if isinstance(self.failure, WorkhorseError):
            return str(explained(self.failure))
        logger.error("An operation of the dashboard failed.", exc_info=self.failure)
        return "It failed. The dashboard's log says why."


def page(
    template: str, work: Callable[[Meter], Any], *, stops_when_left: bool = True, **context: Any
) -> flask.Response:
    """The template extends ``operation.html``. ``work`` runs outside the request, so it cannot use ``g``."""
    operation = Operation(work)
    operation.start()
    operation.join(_SECONDS)
    if not operation.is_alive():
        if operation.failure:
            raise operation.failure
        return flask.make_response(flask.render_template(template, operation=operation, **context))
    # Without the header, nginx would hold the lines back.
    response = flask.Response(
        flask.stream_template(template, operation=operation, **context), headers={"X-Accel-Buffering": "no"}
    )
    if stops_when_left:
        response.call_on_close(operation.abandoned.set)
    return response
