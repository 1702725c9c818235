"""What the wording of one conclusion gives."""

from collections.abc import Callable
from typing import NamedTuple


class Tile(NamedTuple):
    value: str
    what: str
    interval: str = ""  # at 95%
    settled: bool = True  # false for a tie, a miss or an open question, which must never look like a win


class Said(NamedTuple):
    sentence: str | None
    tiles: tuple[Tile, ...] = ()


def between(low: float | None, high: float | None, show: Callable[[float], str]) -> str:
    return "" if low is None or high is None else f"{show(low)} to {show(high)}"
