"""The order of trials."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from macbench.core.plan import Plan, Point


class Step(NamedTuple):
    target: int
    point: Point
    round: int


def fixed(plan: Plan) -> Iterator[Step]:
    if plan.order != "interleaved":
        # Each round covers every point, so a drift is spread over all of them and an early stop leaves some of each.
        for index, target in enumerate(plan.targets):
            for round_index in range(plan.trials):
                yield from (Step(index, point, round_index) for point in target.points)
        return
    for point in dict.fromkeys(point for target in plan.targets for point in target.points):
        sides = [index for index, target in enumerate(plan.targets) if point in target.points]
        for round_index in range(plan.trials):
            # ABBA: heat that builds up over the run falls on both sides alike.
            yield from (Step(index, point, round_index) for index in (sides[::-1] if round_index % 2 else sides))


def searching(plan: Plan, holds: Callable[[int, Point], bool]) -> Iterator[Step]:
    """Climb each curve's loads until the SLO fails, then bisect. `holds` is asked only once a point has run."""
    for index, target in enumerate(plan.targets):
        ladders: dict[Point, list[Point]] = {}
        for point in target.points:
            ladders.setdefault(point.shape, []).append(point)
        for ladder in ladders.values():
            good, bad = 0, None
            for point in ladder:
                yield from (Step(index, point, round_index) for round_index in range(plan.trials))
                if not holds(index, point):
                    bad = point
                    break
                good = point.concurrency or 0
            while bad and good and (bad.concurrency or 0) - good > max(good // 16, 1):
                users = (good + (bad.concurrency or 0)) // 2
                point = replace(bad, concurrency=users)
                yield from (Step(index, point, round_index) for round_index in range(plan.trials))
                good, bad = (users, bad) if holds(index, point) else (good, point)
