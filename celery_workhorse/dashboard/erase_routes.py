"""The routes that erase the tasks with one tag. No notice is used, since its cookie would hold the value."""

from flask import g, render_template, url_for
from werkzeug import Response

from celery_workhorse.dashboard import list_filters, long_operations
from celery_workhorse.dashboard.blueprints import actions, pages
from celery_workhorse.operations import filters
from celery_workhorse.operations.erasure.erasure import Erasure
from celery_workhorse.operations.operator import Operator
from celery_workhorse.operations.tasks import task_states
from celery_workhorse.operations.verdict import Meter

_NAMED_TASKS = 10


def _tags() -> dict[str, str]:
    return filters.parse_tags(list_filters.tags_of(list_filters.read()))


def _addresses() -> dict[str, str]:
    """With the tag alone: a list's other filters do not narrow an erasure."""
    query = list_filters.with_tags({}, list_filters.tags_of(list_filters.read()))
    return {
        "address": url_for("actions.erase", **query),
        "list_url": url_for("pages.tasks", state=task_states.ANY, **query),
    }


@pages.get("/erase", endpoint="erase")
def confirm() -> str:
    operator, tags = Operator(g.admin), _tags()
    found = operator.erase(tags, dry_run=True)
    named = operator.tasks(tags=tags, state=task_states.ANY, limit=_NAMED_TASKS)
    return render_template("confirm_erase.html", tags=tags, found=found, named=named, **_addresses())


@actions.post("/erase")
def erase() -> Response:
    operator, tags = Operator(g.admin), _tags()

    def work(meter: Meter) -> Erasure:
        found = operator.erase(tags, dry_run=True)
        with meter("Erasing", sum(found) - found.running) as advance:
            return operator.erase(tags, progress=advance)

    # Half an erasure would look like a whole one to whoever has closed the page.
    return long_operations.page("erase.html", work, stops_when_left=False, tags=tags, **_addresses())
