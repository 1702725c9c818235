"""The order of trials."""

from collections.abc import Callable, Iterable, Iterator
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
        for round_index in range(plan.trials):
            yield from _turns(plan, range(len(plan.targets)), point, round_index)


def one_round(plan: Plan, sides: list[int], number: int) -> list[Step]:
    """Of every point, so that the run can stop after any round."""
    points = dict.fromkeys(point for index in sides for point in plan.targets[index].points)
    return [step for point in points for step in _turns(plan, sides, point, number)]


def _turns(plan: Plan, sides: Iterable[int], point: Point, number: int) -> list[Step]:
    steps = [Step(index, point, number) for index in sides if point in plan.targets[index].points]
    # ABBA: heat that builds up over the run falls on both sides alike.
    return steps[::-1] if number % 2 else steps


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
