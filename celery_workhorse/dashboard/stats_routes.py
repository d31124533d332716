"""The route that draws the totals."""

from typing import Any

from flask import g, render_template

from celery_workhorse.dashboard import charts
from celery_workhorse.dashboard.blueprints import pages
from celery_workhorse.dashboard.forms import query_values
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.stats import stats as api

_PERCENTILES = ("p50", "p95", "p99")
_SPANS = ("15m", "1h", "6h", "24h", "7d", "30d")

# More lines than this cannot be told apart.
_LINES = 6
_ROWS = 100


@pages.get("/stats")
def stats() -> tuple[str, int]:
    filters = query_values(*api.FIELDS, "since", "until", "by", "percentile")
    form = {"filters": filters, "fields": api.FIELDS, "percentiles": _PERCENTILES, "spans": _SPANS}
    # The versions of one task are what a rollout is judged by.
    by = filters.get("by", "version" if "task" in filters else "task")
    percentile = filters.get("percentile", "p95")
    form.update(by=by, percentile=percentile, since=filters.get("since", api.DEFAULT_SINCE))
    try:
        shown = _figures(filters, api.grouping([by]), percentile)
    except BadRequest as error:
        if error.field is None:
            raise
        return render_template("stats.html", **form, problem=error, summary=None), 400
    return render_template("stats.html", **form, problem=None, **shown), 200


def _figures(filters: dict[str, str], grouping: list[str], percentile: str) -> dict[str, Any]:
    if percentile not in _PERCENTILES:
        raise BadRequest(f"The percentile can be {', '.join(_PERCENTILES)}.", field="percentile")
    since, until = api.parse_span(filters.get("since", api.DEFAULT_SINCE), filters.get("until"))
    selected = api.Filter(since, until, *(filters.get(field) for field in api.FIELDS))
    summary = api.summary(g.admin, selected, grouping)
    drawn = summary.groups[:_LINES]
    steps = api.over_time(g.admin, selected, grouping, drawn)
    return {
        "summary": summary,
        "listed": summary.groups[:_ROWS],
        "drawn": drawn,
        "steps": steps,
        "charts": charts.charts(steps, percentile),
    }
