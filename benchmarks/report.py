"""Samples, their ratios, and how they are shown."""

import statistics
from collections import defaultdict

from matplotlib.figure import Figure


class Samples:
    """One value for each measure, peer and round."""

    def __init__(self):
        self._values = defaultdict(lambda: defaultdict(list))

    def add(self, measure, peer, value):
        self._values[measure][peer].append(value)

    def ratio(self, measure, peer, other, other_measure=None):
        """Round by round, so that a slow spell of the machine hits both sides."""
        pairs = zip(self._values[measure][peer], self._values[other_measure or measure][other], strict=True)
        return [ours / theirs for ours, theirs in pairs]

    def print_medians(self):
        peers = dict.fromkeys(peer for by_peer in self._values.values() for peer in by_peer)
        rows = [
            [
                peer,
                *(
                    number(statistics.median(row[peer])) if peer in row else ""
                    for row in self._values.values()
                ),
            ]
            for peer in peers
        ]
        print_table(["", *self._values], rows)

    def plot(self, path, panels, highlight):
        figure = Figure(figsize=(11, 2.6 * len(panels) / 2), layout="constrained")
        for axes, (measure, title) in zip(
            figure.subplots(len(panels) // 2, 2).flat, panels.items(), strict=True
        ):
            by_peer = self._values[measure]
            for row, (peer, values) in enumerate(by_peer.items()):
                middle = statistics.median(values)
                spread = [[middle - min(values)], [max(values) - middle]]
                colour = "#1f6feb" if peer.startswith(highlight) else "#b1b8c0"
                axes.barh(row, middle, xerr=spread, color=colour, ecolor="#444", capsize=2)
                axes.annotate(
                    number(middle), (max(values), row), (5, 0), textcoords="offset points", va="center"
                )
            axes.set_yticks(range(len(by_peer)), list(by_peer))
            axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
            axes.set_xticks([])
            axes.margins(x=0.15)
            axes.invert_yaxis()
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, dpi=110)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_ratios(rows):
    """Each row is a name, the ratio in each round, and the goal: ``(">=", 2)``, ``("<=", 1.1)`` or None."""
    table = []
    for name, ratios, goal in rows:
        middle = statistics.median(ratios)
        verdict = ["", ""]
        if goal:
            sign, bound = goal
            verdict = [
                f"{sign} {bound}",
                "met" if (middle >= bound if sign == ">=" else middle <= bound) else "missed",
            ]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
        table.append([name, f"{middle:.2f}", spread, *verdict])
    print_table(["Ratio", "Median", "Range", "Goal", ""], table)
