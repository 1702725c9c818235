"""What is made ready before the first trial."""

from dataclasses import dataclass, field

from macbench.base.errors import MacbenchError
from macbench.core.plan import Plan, Point
from macbench.core.records import Machine
from macbench.planning.secrets import Private
from macbench.runner.provision import Provision, tokens_of
from macbench.workloads.sources.items import Item


@dataclass
class Supplies:
    plan: Plan
    machine: Machine
    private: Private
    provisions: dict[int, Provision] = field(default_factory=dict)
    failures: dict[int, MacbenchError] = field(default_factory=dict)
    items: dict[tuple[str | None, ...], list[Item]] = field(default_factory=dict)  # by Point.source

    @property
    def skips_misfits(self) -> bool:
        return self.plan.walk or self.plan.is_matrix

    def items_for(self, point: Point) -> list[Item]:
        return self.items.get(point.source, [])

    def room_for(self, provision: Provision) -> tuple[int, int]:
        """The slots, and the tokens of context in each, that the largest of a target's points needs."""
        points = [p for p in provision.target.points if not (self.skips_misfits and provision.misfit(p, self.machine))]
        context = max(map(self._context_for, points))
        return max(map(provision.target.engine.slots_for, points)), min(context, provision.context_tokens or context)

    def _context_for(self, point: Point) -> int:
        sizes = (
            min(item.most_tokens, point.prompt_tokens or 2**30) + (point.output_tokens or item.max_tokens)
            for item in self.items_for(point)
        )
        return tokens_of(point) or max(sizes, default=512 + (point.output_tokens or 0))
