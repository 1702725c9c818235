"""Ratios between sides, and verdicts that may be `tie` or `inconclusive`."""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from macbench.base import stats
from macbench.base.stats import LogMean
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.plan import Plan
from macbench.core.records import FidelityRecord
from macbench.core.summary import Comparison, Fidelity, PointSummary, Ratio, TargetSummary

# Whether more is better.
METRICS = {
    "prefill_tps": True,
    "decode_tps": True,
    "output_tps": True,
    "ttft_ms": False,
    "j_per_token": False,
    "memory_bytes": False,
}
_MOST_TRIALS = 200
_DRIFT = 0.05


def judge(estimate: LogMean, more_is_better: bool, margin: float, trials: int) -> Ratio:
    """A winner needs its whole interval beyond the margin, and a tie its whole interval inside it."""
    bounds, edge = estimate.bounds(), 1 + margin
    if not bounds:
        return Ratio(math.exp(estimate.log), None, None, "inconclusive")
    ratio = Ratio(math.exp(estimate.log), *bounds, "inconclusive")
    if bounds[0] > edge or bounds[1] < 1 / edge:
        ratio.verdict = "b" if (estimate.log > 0) == more_is_better else "a"
    elif bounds[0] >= 1 / edge and bounds[1] <= edge:
        ratio.verdict = "tie"
    else:
        room, spread = abs(abs(estimate.log) - math.log(edge)), estimate.error * math.sqrt(trials)
        enough = (
            n
            for n in range(max(trials + 1, 4), _MOST_TRIALS)
            if n % 2 == 0 and stats.t_95(n - 2) * spread / math.sqrt(n) < room
        )
        ratio.trials_needed = next(enough, None)
    return ratio


def unlike_energy(a: PointSummary, b: PointSummary) -> bool:
    def kind(point: PointSummary) -> tuple[list[str], bool] | None:
        return (point.energy.rails, point.energy.source.startswith("custom")) if point.energy else None

    return kind(a) != kind(b)


def paired(a: PointSummary, b: PointSummary, margin: float, kl: float | None, refused: str | None) -> Comparison:
    """Round n of one side is set against round n of the other; the sides swap places every round."""
    if not refused and not (a.valid and b.valid):
        refused = f"The trials of {(b if a.valid else a).label} are invalid."
    metrics = {}
    for name, more_is_better in METRICS.items():
        pairs = [
            (x, y, n % 2 == 1)
            for n, (one, other) in enumerate(zip(a.trials, b.trials, strict=False))
            if (x := one[name]) and (y := other[name])
        ]
        if pairs and not (name == "j_per_token" and unlike_energy(a, b)):
            firsts, seconds, swapped = zip(*pairs, strict=True)
            ratio = judge(stats.paired_ratio(firsts, seconds, swapped), more_is_better, margin, len(pairs))
            metrics[name] = Ratio(None, None, None, "inconclusive") if refused else ratio
            metrics[name].a, metrics[name].b = stats.geometric_mean(firsts), stats.geometric_mean(seconds)
    return Comparison(
        a=a.label,
        b=b.label,
        params=a.params,
        kl=kl,
        pairs=min(len(a.trials), len(b.trials)),
        metrics=metrics,
        refused=refused,
    )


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
        yield codes.PRECISION_DIFFERS.of(f"{message}, so speed is not down to the engine alone.")
    if kl is not None and a.fidelity and b.fidelity:
        message = f"The two predict differently (KL {kl:.3f})"
        if a.fidelity.against == b.fidelity.against == "source":
            message += f"; {(a if (a.fidelity.kl or 0) < (b.fidelity.kl or 0) else b).label} is closer to the source"
        yield codes.QUALITY_DIFFERS.of(f"{message}.")
