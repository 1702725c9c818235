"""Points that differ only in load: their knee, and the highest load that holds an SLO."""

from itertools import takewhile

from macbench.core.plan import Plan, Point
from macbench.core.summary import Capacity, Curve, PointSummary


def curves(plan: Plan, points: list[PointSummary]) -> list[Curve]:
    groups: dict[tuple[str, Point], list[int]] = {}
    for index, point in enumerate(points):
        if point.scenario != "single":
            groups.setdefault((point.label, point.params.shape), []).append(index)
    found = []
    for (label, _), indexes in groups.items():
        if len(indexes) > 1 or plan.kind == "sweep" or (plan.slo and points[indexes[0]].scenario == "server"):
            indexes.sort(key=lambda index: points[index].params.load)
            rising = [points[index] for index in indexes]
            found.append(Curve(label=label, points=indexes, knee=_knee(rising), capacity=_capacity(plan, rising)))
    return sorted(found, key=lambda curve: points[curve.points[0]].scenario != "server")


def _knee(rising: list[PointSummary]) -> float | None:
    """Where throughput over latency peaks. Past it, more load buys more waiting than work."""
    powers = {
        p.params.load: p.output_tps.value / p.latency_ms.mean
        for p in rising
        if p.valid and p.output_tps and p.latency_ms
    }
    best = max(powers, key=powers.__getitem__, default=None)
    # A peak at either end may really lie beyond it, except that there is nothing below one user.
    bracketed = best and best < max(powers) and (best > min(powers) or (best == 1 and not rising[0].params.rate))
    return best if bracketed else None


def _capacity(plan: Plan, rising: list[PointSummary]) -> Capacity | None:
    # A load whose figures are false has neither held nor failed, and nothing above it can be judged.
    rising = list(takewhile(lambda point: point.slo_met is not None, rising))
    if not rising:
        return None
    held = list(takewhile(lambda point: point.slo_met, rising))
    best, open_loop = held[-1] if held else None, bool(rising[0].params.rate)
    return Capacity(
        concurrency=None if open_loop else best.params.concurrency if best else 0,
        rate=None if not open_loop else best.params.rate if best else 0.0,
        slo_ms=plan.slo,
        output_tps=best.output_tps.value if best and best.output_tps else None,
        goodput_rps=best.goodput_rps if best else None,
        exceeded=len(held) < len(rising),
    )
