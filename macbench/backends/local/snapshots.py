"""Copies of the part of a cache that cannot be wound back: its sliding windows and recurrent state."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from macbench.core.backend import Request

State = TypeVar("State")


@dataclass
class Snapshots(Generic[State]):
    """Of one sequence, by the number of tokens that it held."""

    taken: dict[int, State] = field(default_factory=dict)

    def latest(self, tokens: int) -> int:
        """The furthest point within the first `tokens` that the sequence can go back to."""
        return max((held for held in self.taken if held <= tokens), default=0)

    def kept_for(self, request: Request, cached: int) -> "Snapshots[State]":
        """Those still of use once a request has started from `cached` tokens. The rest would only swell the memory."""
        wanted = {self.latest(cached), *(self.latest(min(point, cached)) for point in request.checkpoints)}
        return Snapshots({held: state for held, state in self.taken.items() if held in wanted})
