"""A run's result in plain sentences."""

from collections.abc import Iterator

from macbench.analysis.questions import soak
from macbench.base import units
from macbench.base.stats import geometric_mean
from macbench.base.units import figure
from macbench.core.summary import Comparison, Curve, PointSummary, Summary, TargetSummary

_QUESTIONS = {
    "same": (
        "Both sides hold numerically identical {} weights, so this compares the engines alone. "
        "Each stores them and rounds in its own way, so bits and KL differ a little."
    ),
    "native": "Each side runs its own ecosystem's build, so this compares what you would really use.",
}
_ASPECTS = {
    "decode_tps": ("decodes {} as fast as", "decode speed"),
    "prefill_tps": ("reads prompts {} as fast as", "prompt speed"),
    "output_tps": ("has {} the throughput of", "throughput"),
    "j_per_token": ("spends {} less energy a token than", "energy"),
}


def sentences(summary: Summary) -> list[str]:
    if summary.soak:
        return [soak.sentence(summary.soak)]
    if summary.comparisons:
        first, *rest = list(_comparisons(summary)) or ["No verdict. Neither speed could be measured."]
        on_cpu = any(finding.code == "cpu_run" for finding in summary.findings) and not first.startswith("No verdict")
        return ["On this CPU, " * on_cpu + first, *rest]
    said = [
        sentence
        for curve in summary.curves
        if summary.kind == "sweep" or curve.capacity
        for sentence in _curve(curve, summary)
    ]
    return said or [sentence for target in summary.targets[:8] for sentence in _target(target, summary)]


def _load(point: PointSummary, load: float) -> str:
    return f"{load:g} requests a second" if point.params.rate else units.plural(int(load), "user")


def _curve(curve: Curve, summary: Summary) -> Iterator[str]:
    points = [summary.points[index] for index in curve.points]
    who = curve.label
    if capacity := curve.capacity:
        slo = " and ".join(
            f"{units.slo_name(name)} within {units.millis(limit)}" for name, limit in capacity.slo_ms.items()
        )
        if load := capacity.rate or capacity.concurrency:
            ceiling = "" if capacity.exceeded else ", the highest load tried"
            yield (
                f"{who} holds {slo} up to {_load(points[0], load)}{ceiling}, "
                f"at {figure(capacity.output_tps)} tokens/s in all."
            )
        else:
            yield f"{who} does not hold {slo} even at {_load(points[0], points[0].params.load)}."
    if rated := [(point.output_tps.value, point.params.load) for point in points if point.valid and point.output_tps]:
        knee = f"the knee is at {_load(points[0], curve.knee)}" if curve.knee else "the loads tried show no knee"
        yield f"{who} peaks at {figure(max(rated)[0])} tokens/s with {_load(points[0], max(rated)[1])}; {knee}."


def _target(target: TargetSummary, summary: Summary) -> Iterator[str]:
    points = [point for point in summary.points if point.label == target.label and point.valid]
    if summary.suite and target.geomean_decode_tps:
        means = f"TTFT {units.millis(target.geomean_ttft_ms)} and {figure(target.geomean_decode_tps)} tokens/s"
        yield f"{target.label} scores {means} on {summary.suite} (geometric means)."
    elif single := next((p for p in points if p.params.concurrency == 1 and p.decode_tps and not p.params.task), None):
        assert single.decode_tps
        prefill = f" and reads prompts at {figure(single.prefill_tps.value)}" if single.prefill_tps else ""
        energy = f", for {figure(single.energy.j_per_token)} J a token" if single.energy else ""
        about = "about " * (single.token_counts == "estimated")
        yield f"{target.label} writes {about}{figure(single.decode_tps.value)} tokens/s{prefill}{energy}."
    if rated := [(p.output_tps.value, p.params.describe()) for p in points if p.output_tps and p.scenario != "single"]:
        yield f"{target.label} reaches {figure(max(rated)[0])} tokens/s in all, at {max(rated)[1]}."
    if any(point.params.is_ruler for point in points):
        if tokens := target.effective_context_tokens:
            yield f"{target.label} keeps a RULER-style score above 85.6% up to {tokens:,} tokens."
        else:
            yield f"{target.label} is below RULER's bar of 85.6% even at the shortest length tried."
    for point in points:
        if (quality := point.quality) and not point.params.is_ruler:
            score = quality.scores[quality.metric]
            yield (
                f"{target.label} scores {score.value:.0%} ({score.low:.0%} "
                f"to {score.high:.0%}) on {quality.task.rsplit('/', 1)[-1]}."
            )


def _comparisons(summary: Summary) -> Iterator[str]:
    for label in dict.fromkeys(comparison.b for comparison in summary.comparisons):
        own = [comparison for comparison in summary.comparisons if comparison.b == label]
        ranked = [comparison for comparison in own if not comparison.refused]
        if not ranked:
            yield f"No verdict. {own[0].refused}"
            continue
        singles = sorted((c for c in ranked if c.params.concurrency == 1), key=lambda c: c.params.prompt_tokens or 0)
        loaded = [comparison for comparison in ranked if comparison.params.concurrency != 1]
        shown = {
            "decode_tps": singles or ranked,
            "prefill_tps": singles,
            "output_tps": loaded,
            "j_per_token": singles or ranked,
        }
        for name, comparisons in shown.items():
            yield from _aspect(name, [comparison for comparison in comparisons if name in comparison.metrics])
        yield from _crossover(singles)
        if any(finding.code in ("precision_differs", "quality_differs") for finding in summary.findings):
            yield "The builds differ in precision or quality, so the faster one is not simply the better one."
    if summary.weights_mode in _QUESTIONS:
        yield _QUESTIONS[summary.weights_mode].format(summary.targets[0].quant)


def _aspect(name: str, comparisons: list[Comparison]) -> Iterator[str]:
    """One sentence for each verdict, since the winner can change with the workload."""
    claim, noun = _ASPECTS[name]
    verdicts = dict.fromkeys(comparison.metrics[name].verdict for comparison in comparisons)
    for verdict in verdicts:
        own = [comparison for comparison in comparisons if comparison.metrics[name].verdict == verdict]
        first, ratios = own[0], [comparison.metrics[name] for comparison in own]
        where = (
            f" at {', '.join(c.params.describe() for c in own)}" if len(verdicts) > 1 or name == "output_tps" else ""
        )
        if verdict == "tie":
            yield f"{first.a} and {first.b} tie on {noun}{where}."
        elif verdict == "inconclusive":
            needed = [ratio.trials_needed for ratio in ratios]
            trials = max(filter(None, needed)) if all(needed) else None
            remedy = f"--trials {trials} should settle it" if trials else "more --trials may settle it"
            yield f"No winner yet on {noun}{where} between {first.a} and {first.b} (inconclusive); {remedy}."
        else:
            winner, loser = (first.a, first.b) if verdict == "a" else (first.b, first.a)
            factors = [max(ratio.ratio or 1, 1 / (ratio.ratio or 1)) for ratio in ratios]
            # A range is over the workloads, so it is kept for real differences, lest it be read as an interval.
            varies = max(factors) > 1.1 * min(factors)
            ends = (min(factors), max(factors)) if varies else (geometric_mean(factors),)
            amounts = [f"{1 - 1 / factor:.0%}" if name == "j_per_token" else f"{figure(factor)}×" for factor in ends]
            where = where or ", depending on the prompt" * varies
            yield f"{winner} {claim.format(' to '.join(amounts))} {loser}{where}."


def _crossover(singles: list[Comparison]) -> Iterator[str]:
    """The whole wait is TTFT + (tokens - 1) / decode speed, so a late start can be made up by a long answer."""
    outright: dict[str, list[str]] = {}
    for comparison in singles:
        start, speed = comparison.metrics.get("ttft_ms"), comparison.metrics.get("decode_tps")
        if not (start and speed and start.a and start.b and speed.a and speed.b and comparison.params.prompt_tokens):
            continue
        names, verdicts, prompt = (
            {"a": comparison.a, "b": comparison.b},
            {start.verdict, speed.verdict},
            comparison.params.prompt_tokens,
        )
        if verdicts == {"a", "b"}:
            tokens = 1 + abs(start.a - start.b) / abs(1e3 / speed.a - 1e3 / speed.b)
            yield (
                f"After a {prompt:,}-token prompt, {names[start.verdict]} finishes first for answers under about "
                f"{tokens:,.0f} tokens, and {names[speed.verdict]} for longer ones."
            )
        elif len(winners := verdicts - {"tie"}) == 1 and (winner := names.get(winners.pop())):
            outright.setdefault(winner, []).append(f"{prompt:,}")
    for winner, prompts in outright.items():
        yield (
            f"After prompts of {' and '.join(dict.fromkeys(prompts))} tokens, "
            f"{winner} finishes first however long the answer."
        )
