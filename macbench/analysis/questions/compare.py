"""Which side is better at what, and whether the sides may be ranked at all."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from macbench.analysis import ratios
from macbench.base import stats
from macbench.core import codes
from macbench.core.conclusions import Conclusion, Crossover, Scope, State, Winner
from macbench.core.findings import Finding
from macbench.core.metrics import DECODE, ENERGY, OUTPUT, PREFILL, TTFT, Metric
from macbench.core.plan import Plan
from macbench.core.records import FidelityRecord
from macbench.core.summary import Comparison, Fidelity, PointSummary, Ratio, Summary, TargetSummary, Verdict

if TYPE_CHECKING:
    from macbench.analysis.run import Analysis

_DRIFT = 0.05
_STATES: dict[Verdict, State] = {"a": "found", "b": "found", "tie": "absent", "inconclusive": "undetermined"}


def ask(run: "Analysis") -> Iterator[Conclusion]:
    summary, first = run.summary, run.summary.targets[0].label
    pairs = list(_pairs(summary, run.stored.quality))
    summary.comparisons, findings = ratios.ratios(pairs, ratios.interleaved, run.stored.record.plan.margin)
    summary.findings += [*findings, *(finding for pair in pairs for finding in drift(pair.a, pair.b))]
    for other in summary.targets[1:]:
        own = [comparison for comparison in summary.comparisons if comparison.b == other.label]
        ranked = [comparison for comparison in own if not comparison.refused]
        winners = [winner for metric in (DECODE, PREFILL, OUTPUT, ENERGY) for winner in _winners(metric, ranked)]
        yield from winners
        if not winners:
            scope = Scope(first, [comparison.params for comparison in own], other.label)
            yield Winner(state="undetermined", scope=scope, refused=next((c.refused for c in own if c.refused), None))
        yield from crossovers(ranked)


def _pairs(summary: Summary, quality: FidelityRecord | None) -> Iterator[ratios.Sides]:
    """The first side's points with each other side's. What qualifies a verdict goes into the summary's findings."""
    first = summary.targets[0]
    for index, other in enumerate(summary.targets[1:], 1):
        divergence = quality.from_first.get(index) if quality else None
        kl = fmean(divergence.kl) if divergence else None
        refused, findings = equivalence(first, other, kl, bool(quality and index in quality.other_vocabulary))
        summary.findings += findings
        if refused:
            summary.findings.append(codes.NOT_SAME_MODEL.of(refused))
        theirs = {point.params: point for point in summary.points if point.label == other.label}
        for point in summary.points:
            if point.label == first.label and point.params in theirs:
                yield ratios.Sides(point, theirs[point.params], refused, kl)


def _scope(comparisons: list[Comparison]) -> Scope:
    return Scope(comparisons[0].a, [comparison.params for comparison in comparisons], comparisons[0].b)


def _winners(metric: Metric, ranked: list[Comparison]) -> Iterator[Winner]:
    """One for each verdict, since the winner can change with the workload. One user's figures come before a crowd's."""
    measuring = [c for c in ranked if metric.name in c.metrics and metric.suits(c.params)]
    singles = [comparison for comparison in measuring if comparison.params.concurrency == 1]
    by_verdict: dict[Verdict, list[Comparison]] = {}
    for comparison in singles if singles and metric is not OUTPUT else measuring:
        by_verdict.setdefault(comparison.metrics[metric.name].verdict, []).append(comparison)
    for verdict, own in by_verdict.items():
        cells = [comparison.metrics[metric.name] for comparison in own]
        needed = [cell.trials_needed or 0 for cell in cells]
        yield Winner(
            state=_STATES[verdict],
            scope=_scope(own),
            metric=metric.name,
            winner={"a": own[0].a, "b": own[0].b}.get(verdict),
            values=[(cell.a, cell.b) for cell in cells if cell.a and cell.b],
            trials_needed=max(needed) if all(needed) else None,
        )


def _higher(ratio: Ratio) -> str | None:
    """The side with the higher figure, by however little: over a long answer even a tie adds up."""
    if ratio.verdict == "inconclusive" or not ratio.low or not ratio.high or ratio.low <= 1 <= ratio.high:
        return None
    return "b" if ratio.low > 1 else "a"


def crossovers(ranked: list[Comparison]) -> Iterator[Crossover]:
    """The whole wait is TTFT + (tokens - 1) / decode speed, so a late start can be made up by a long answer."""
    outright: dict[str, list[Comparison]] = {}
    for comparison in (c for c in ranked if c.params.concurrency == 1 and c.params.prompt_tokens):
        start, speed = comparison.metrics.get(TTFT.name), comparison.metrics.get(DECODE.name)
        if not (start and speed and start.a and start.b and speed.a and speed.b):
            continue
        late, fast = _higher(start), _higher(speed)
        first = comparison.a if late == "b" else comparison.b
        if not late or not fast or start.verdict == speed.verdict == "tie":
            yield Crossover(state="undetermined", scope=_scope([comparison]))
        elif late == fast:
            tokens = 1 + abs(start.a - start.b) / abs(1e3 / speed.a - 1e3 / speed.b)
            yield Crossover(state="found", scope=_scope([comparison]), first=first, tokens=tokens)
        else:
            outright.setdefault(first, []).append(comparison)
    yield from (Crossover(state="absent", scope=_scope(own), first=first) for first, own in outright.items())


def drift(a: PointSummary, b: PointSummary) -> Iterator[Finding]:
    rows = [
        (1.0, side, 2 * n + (side != n % 2), math.log(value))
        for side, point in enumerate((a, b))
        for n, trial in enumerate(point.trials)
        if (value := trial["output_tps"])
    ]
    if len(rows) >= 6:
        table = np.array(rows, np.float64)
        (_, _, slope), (_, _, error), df = stats.least_squares(table[:, :3], table[:, 3])
        if abs(change := math.expm1(slope * table[:, 2].max())) > _DRIFT and abs(slope) > stats.t_95(df) * error:
            message = f"Speed drifted by {change:+.0%} over the trials of {a.params.describe()}."
            yield codes.DRIFT.of(f"{message} Alternating the order cancels a steady drift.")


def fidelity(index: int, plan: Plan, quality: FidelityRecord | None) -> Fidelity | None:
    if not quality or not quality.nll.get(index):
        return None

    def perplexity(nll: list[float]) -> float:
        return math.exp(min(fmean(nll), 50))

    from_source = index in quality.from_source
    divergence = quality.from_source.get(index) or quality.from_first.get(index)
    return Fidelity(
        against="source" if from_source else plan.targets[0].label if divergence else None,
        kl=fmean(divergence.kl) if divergence else None,
        top1=fmean(divergence.same_top) if divergence else None,
        perplexity=perplexity(quality.nll[index]),
        source_perplexity=perplexity(quality.source_nll) if quality.source_nll and from_source else None,
    )


def most_kl(bits_per_weight: float) -> float:
    """Beyond what quantizing explains. A 135M model, which suffers most, gives 0.005 at 8 bits and 0.5 at 4."""
    return 0.25 if bits_per_weight >= 8 else 1.2 if bits_per_weight >= 4 else math.inf


def equivalence(
    a: TargetSummary, b: TargetSummary, kl: float | None, other_vocabulary: bool
) -> tuple[str | None, list[Finding]]:
    """Why the two must not be ranked, if so, and how a verdict on them is qualified."""
    if not a.weights or not b.weights:
        message = f"Whether {a.label} and {b.label} hold the same weights cannot be seen through a server."
        return None, [codes.WEIGHTS_UNKNOWN.of(message)]
    sizes = sorted(side.weights.parameters for side in (a, b) if side.weights)
    bits = sorted(side.weights.bits_per_weight for side in (a, b) if side.weights)
    # An output head that one format stores twice is up to a quarter of a small model.
    alike = not other_vocabulary and sizes[1] <= 1.3 * sizes[0]
    if not alike and a.backend == b.backend:
        return None, [
            codes.DIFFERENT_MODELS.of(
                f"{a.label} and {b.label} are different models, so speed says nothing about which is better."
            )
        ]
    for side in (a, b):
        if (
            side.weights
            and side.fidelity
            and side.fidelity.against == "source"
            and (side.fidelity.kl or 0) > most_kl(side.weights.bits_per_weight)
        ):
            return f"The build for {side.label} is not the model it was made from (KL {side.fidelity.kl:.2f}).", []
    if not alike or (kl or 0) > most_kl(bits[0]):
        evidence = f"KL {kl:.2f} between them" if kl and alike else "their size or vocabulary differs"
        return f"{a.label} and {b.label} are not running the same model ({evidence}).", []
    return None, list(_qualifications(a, b, kl))


def _qualifications(a: TargetSummary, b: TargetSummary, kl: float | None) -> Iterator[Finding]:
    assert a.weights and b.weights
    if kl is None:
        yield codes.QUALITY_UNKNOWN.of(
            f"The quality of {a.label} against {b.label} was not measured, so the faster may be the worse."
        )
    elif kl < 0.02:
        return
    lighter, heavier = sorted((a, b), key=lambda side: side.weights.bits_per_weight if side.weights else 0)
    assert lighter.weights and heavier.weights
    low, high = lighter.weights.bits_per_weight, heavier.weights.bits_per_weight
    if high > 1.05 * low:
        message = f"{lighter.label} has {low:.2f} bits per weight and {heavier.label} {high:.2f}"
        caveat = "" if a.backend == b.backend else ", so speed is not down to the engine alone"
        yield codes.PRECISION_DIFFERS.of(f"{message}{caveat}.")
    if kl is not None and a.fidelity and b.fidelity:
        message = f"{a.label} and {b.label} predict differently (KL {kl:.3f})"
        if a.fidelity.against == b.fidelity.against == "source":
            message += f"; {(a if (a.fidelity.kl or 0) < (b.fidelity.kl or 0) else b).label} is closer to the source"
        yield codes.QUALITY_DIFFERS.of(f"{message}.")
