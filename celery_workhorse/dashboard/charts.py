"""Line charts, as the paths and labels that a template draws."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from celery_workhorse.operations.stats import stats

# The drawing's own units. It is stretched to its card. The labels are outside it, and keep their size.
_WIDTH, _HEIGHT = 600, 200

# Over a shorter step, one task would look like a high rate.
_SHORTEST_STEP_SECONDS = 30


class Chart(NamedTuple):
    name: str
    title: str
    # From the top of the scale to its foot.
    scale: list[str]
    # For each group, the SVG paths of its line and of its dots.
    paths: list[tuple[str, str]]
    # For each step, the value of each group in words.
    rows: list[list[str]]
    width: int = _WIDTH
    height: int = _HEIGHT


def charts(steps: Sequence[stats.Step], percentile: str) -> list[Chart]:
    def per_minute(step: stats.Step, one: stats.Figures) -> float:
        return 60 * one.attempts / max(step.seconds, _SHORTEST_STEP_SECONDS)

    return [
        _chart("throughput", "Attempts a minute", steps, per_minute, _number),
        _chart("failures", "Failure rate", steps, lambda _, one: one.failure_rate, stats.rate_in_words),
        _chart(
            "run",
            f"Run time, {percentile}",
            steps,
            lambda _, one: getattr(one.run_seconds, percentile),
            stats.seconds_in_words,
        ),
        _chart(
            "wait",
            f"Wait, {percentile}",
            steps,
            lambda _, one: getattr(one.wait_seconds, percentile),
            stats.seconds_in_words,
        ),
    ]


def _chart(
    name: str,
    title: str,
    steps: Sequence[stats.Step],
    value_of: Callable[[stats.Step, stats.Figures], float | None],
    in_words: Callable[[float | None], str],
) -> Chart:
    rows = [[value_of(step, one) for one in step.figures] for step in steps]
    top = _round_up(max((value or 0 for row in rows for value in row), default=0))
    return Chart(
        name,
        title,
        [in_words(value) for value in (top, top / 2)] + ["0"],
        [_paths(line, top) for line in zip(*rows, strict=True)],
        [[in_words(value) for value in row] for row in rows],
    )


def _round_up(value: float) -> float:
    if not value:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 3, 4, 6, 8, 10) if unit * factor >= value * (1 - 1e-9))


def _paths(values: Sequence[float | None], top: float) -> tuple[str, str]:
    """A step with no value leaves a gap, and a value between two gaps is a dot."""
    points = [
        ""
        if value is None
        else f"{_WIDTH * place / max(1, len(values) - 1):.0f} {_HEIGHT * (1 - value / top):.1f}"
        for place, value in enumerate(values)
    ]
    runs = [list(run) for is_drawn, run in itertools.groupby(points, bool) if is_drawn]
    return (
        "".join(f"M{'L'.join(run)}" for run in runs if run[1:]),
        "".join(f"M{run[0]}h0" for run in runs if not run[1:]),
    )


def _number(value: float | None) -> str:
    return f"{value or 0:,.0f}" if (value or 0) >= 100 else f"{value or 0:.3g}"
