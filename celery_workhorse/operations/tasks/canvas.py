"""A canvas as steps that follow each other, and as the nested chains and groups that a picture shows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from celery_workhorse.operations.tasks import task_states
from celery_workhorse.operations.tasks.sql import LIVE_STATES


class Step(NamedTuple):
    # None for a signature that gets its id only when it is sent.
    id: str | None
    task: str | None
    state: str
    # The positions, among the canvas's steps, of those that it comes directly after.
    after: list[int]
    # Whether it was sent because the step before it failed.
    is_errback: bool = False


class Part(NamedTuple):
    """A "chain" of parts that run one after another, or a "group" of parts that run side by side.

    Or "errbacks": a step, and then the parts that its failure has sent.
    """

    kind: str
    parts: Sequence["Part | Step"]


class Canvas(NamedTuple):
    steps: list[Step]
    # False if it has more steps than are shown.
    is_whole: bool
    # False if only a part of the queue was searched for its steps.
    searched_all: bool

    @property
    def carrier(self) -> str | None:
        """A step that has a message or a dead letter, which holds those that are not sent yet."""
        with_message = (*LIVE_STATES, "cancelled", "dead")
        return next((step.id for step in self.steps if step.state in with_message), None)

    def unfinished_before(self, task_id: str) -> list[Step]:
        """The steps before this one that have been sent and have not succeeded, the earliest first."""
        own = next(position for position, step in enumerate(self.steps) if step.id == task_id)
        ancestors = self._ancestors()
        order = sorted(ancestors[own], key=lambda position: (len(ancestors[position]), position))
        earlier = [self.steps[position] for position in order]
        return [step for step in earlier if step.state not in ("succeeded", task_states.PENDING)]

    def arranged(self) -> Part | Step:
        ancestors = self._ancestors()
        # By the position of a step that has failed: its errbacks, with all that comes after them.
        aside: dict[int, list[int]] = {}

        def arrange(positions: list[int]) -> Part | Step:
            for own in sorted(positions, key=lambda position: len(ancestors[position])):
                failed = next((one for one in self.steps[own].after if one in positions), None)
                if self.steps[own].is_errback and own in positions and failed is not None:
                    # Of a circle, the failed step stays.
                    moved = [one for one in positions if own in {one, *ancestors[one]} and one != failed]
                    aside.setdefault(failed, []).extend(moved)
                    positions = [one for one in positions if one not in moved]
            if len(positions) == 1:
                step, errbacks = self.steps[positions[0]], aside.pop(positions[0], None)
                if errbacks:
                    return Part("errbacks", [step, *map(arrange, _branches(errbacks, ancestors))])
                return step
            if len(branches := _branches(positions, ancestors)) > 1:
                return Part("group", [arrange(branch) for branch in branches])
            return Part("chain", [arrange(stage) for stage in _stages(positions, ancestors)])

        return arrange(list(range(len(self.steps))))

    def _ancestors(self) -> dict[int, set[int]]:
        """A task id that was used twice can make a circle, so no step counts as its own ancestor."""
        ancestors = {}
        for own in range(len(self.steps)):
            found: set[int] = set()
            waiting = [own]
            while waiting:
                new = set(self.steps[waiting.pop()].after) - found
                found |= new
                waiting += new
            ancestors[own] = found - {own}
        return ancestors


def _branches(positions: list[int], ancestors: Mapping[int, set[int]]) -> list[list[int]]:
    """The sets of steps that do not wait for each other."""
    branches: list[set[int]] = []
    for position in positions:
        related = ancestors[position].intersection(positions) | {position}
        joined = related.union(*(branch for branch in branches if branch & related))
        branches = [branch for branch in branches if not branch & related] + [joined]
    return sorted(sorted(branch) for branch in branches)


def _stages(positions: list[int], ancestors: Mapping[int, set[int]]) -> list[list[int]]:
    """Cuts wherever all later steps wait for all earlier ones."""
    order = sorted(positions, key=lambda position: len(ancestors[position]))
    cuts = [
        cut
        for cut in range(1, len(order))
        if all(ancestors[later].issuperset(order[:cut]) for later in order[cut:])
    ]
    if not cuts:
        # As when a chord's member also sends a task of its own. The steps that wait for none go first.
        cuts = [max(1, sum(ancestors[position].isdisjoint(positions) for position in positions))]
    return [sorted(order[start:end]) for start, end in zip([0, *cuts], [*cuts, len(order)], strict=True)]


def tree(part: Part | Step, own: str = "", below: str = "") -> Iterator[tuple[str, Part | Step]]:
    """Each line of a text tree: the branches that lead to it, and what it shows."""
    if isinstance(part, Part) and part.kind == "errbacks":
        yield own, part.parts[0]
        yield from tree(Part("on failure", part.parts[1:]), below + "`- ", below + "   ")
        return
    yield own, part
    if isinstance(part, Part):
        for inner in part.parts[:-1]:
            yield from tree(inner, below + "|- ", below + "|  ")
        yield from tree(part.parts[-1], below + "`- ", below + "   ")
