"""Which charts a run gets."""

from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from macbench.analysis.run import Analysis
from macbench.base.units import figure, millis, slo_name
from macbench.core.metrics import DECODE, ENERGY, METRICS, OUTPUT, PREFILL, TTFT, Metric
from macbench.core.summary import PointSummary, Summary
from macbench.report import names, sides, soak_charts, views
from macbench.report.chart import Band, Chart, Dot, Rule, Series

Figure = Callable[[PointSummary], float | None]


def charts(analysis: Analysis) -> list[Chart]:
    summary = analysis.summary
    if summary.soaks:
        found = list(soak_charts.charts(analysis))
    else:
        found = [
            *_ratios(summary),
            *_curves(summary),
            *_axes(summary),
            *_throughput(summary),
            *_power(analysis),
            *_latencies(analysis),
        ]
    for chart in found:
        chart.series = [series for series in chart.series if any(dot.y is not None for dot in series.dots)]
    return [chart for chart in found if chart.series]


def _ratios(summary: Summary) -> Iterator[Chart]:
    for label in dict.fromkeys(comparison.b for comparison in summary.comparisons):
        dots = [
            Dot(
                ratio.ratio,
                f"{metric.title}, {c.params.describe()}",
                f"{sides.ratio_text(ratio)}: {metric.show(ratio.b)} against {metric.show(ratio.a)}",
                True,
                ratio.low,
                ratio.high,
            )
            for name, metric in METRICS.items()
            for c in summary.comparisons
            if c.b == label and (ratio := c.metrics.get(name)) and ratio.ratio
        ]
        title = f"{label} over {summary.targets[0].label}, with 95% intervals (more is better only for tok/s)"
        yield Chart(
            title=title,
            x="Ratio",
            series=[Series(label, label, dots, False)],
            rows=True,
            log_x=True,
            rules=[Rule("equal", 1)],
        )


def _request_joules(point: PointSummary) -> float | None:
    return point.energy.j_per_request if point.energy else None


def _score(point: PointSummary) -> float | None:
    return 100 * point.quality.scores[point.quality.metric].value if point.quality else None


def _series(name: str, points: list[PointSummary], x: Figure, y: Figure, dashed: bool = False) -> Series:
    dots = [
        Dot(across, up, f"{point.params.describe()}: {figure(up)}{'' if point.valid else ' (invalid)'}", point.valid)
        for point in points
        if (across := x(point)) is not None and (up := y(point)) is not None
    ]
    return Series(name, points[0].label, dots, dashed=dashed)


def _curves(summary: Summary) -> Iterator[Chart]:
    groups = [
        [summary.points[index] for index in curve.points]
        for curve in summary.curves
        if len(curve.points) > 2 or "curve" in summary.questions
    ]
    if not groups:
        return
    slo = summary.capacity.slo_ms if summary.capacity else {}
    loads = "Requests a second" if groups[0][0].params.rate else "Requests at once"

    def each(x: Figure, y: Figure) -> list[Series]:
        return [_series(named(group[0]), group, x, y, dashed=group[0].scenario == "batch") for group in groups]

    def named(point: PointSummary) -> str:
        several = len({names.sizes(group[0].params) for group in groups}) > 1
        return f"{point.label}, {names.sizes(point.params)}" if several else point.label

    def load(point: PointSummary) -> float:
        return point.params.load

    rules = [
        Rule(f"SLO: {slo_name(name)} {millis(limit)}", 1e3 / limit)
        for name, limit in slo.items()
        if name.startswith("tpot")
    ]
    rules += [
        Rule("most within the SLO", tps, False)
        for curve in summary.curves
        if curve.capacity and (tps := curve.capacity.output_tps)
    ]
    yield Chart(
        title="Total against per-user throughput",
        x="Tokens/s for each user",
        y="Tokens/s in all",
        series=each(DECODE.value, OUTPUT.value),
        rules=rules,
    )
    knees = [Rule("knee", curve.knee) for curve in summary.curves if curve.knee and len(groups) == 1]
    yield Chart(
        title="Throughput against load",
        x=loads,
        y="Tokens/s in all",
        series=each(load, OUTPUT.value),
        log_x=True,
        rules=knees,
    )
    for metric, title in (("ttft", "TTFT"), ("latency", "Latency")):
        name = next((name for name in slo if name.startswith(metric)), None)
        statistic = name.split("_")[1] if name else "p50"
        if name or metric == "ttft":
            series = each(load, lambda point: getattr(getattr(point, f"{metric}_ms"), statistic, None))  # noqa: B023
            yield Chart(
                title=f"{title} against load",
                x=loads,
                y=f"{title} {statistic}, ms",
                series=series,
                log_x=True,
                rules=[Rule("SLO", slo[name], False)] if name else [],
            )
    yield Chart(title="Energy against load", x=loads, y="J/token", series=each(load, ENERGY.value), log_x=True)


def _along(points: list[PointSummary], axis: str, y: Figure) -> list[Series]:
    """A line for each set of points that differ only in `axis`."""
    groups: dict[object, list[PointSummary]] = {}
    for point in (point for point in points if getattr(point.params, axis) is not None):
        groups.setdefault((point.label, replace(point.params.work, **{axis: None})), []).append(point)
    found = []
    for group in (
        sorted(group, key=lambda point: getattr(point.params, axis)) for group in groups.values() if len(group) > 1
    ):
        hit = group[0].params.cache_hit if axis != "cache_hit" else 0
        found.append(
            _series(
                f"{group[0].label}, hit {hit:g}" if hit else group[0].label,
                group,
                lambda point: getattr(point.params, axis),
                y,
                dashed=bool(hit),
            )
        )
    return found


def _by_context(point: PointSummary, metric: Metric) -> Series:
    known = [(turn, value) for turn in point.turns if (value := getattr(turn, metric.name))]
    dots = [
        Dot(turn.prompt_tokens, value, f"Turn {turn.turn}: {metric.spelt(value)}", point.valid) for turn, value in known
    ]
    return Series(point.label, point.label, dots, line=False)


def _axes(summary: Summary) -> Iterator[Chart]:
    plain = [point for point in summary.points if not point.params.task]
    yield Chart(
        title="TTFT against cache hit",
        x="Planned share of the prompt in the cache",
        y="TTFT p50, ms",
        series=_along(plain, "cache_hit", TTFT.value),
    )
    yield Chart(
        title="Energy against cache hit",
        x="Planned share of the prompt in the cache",
        y="J/request",
        series=_along(plain, "cache_hit", _request_joules),
    )
    for title, unit, points, y in (
        ("Prefill speed", "Tokens/s", [point for point in plain if not point.params.cache_hit], PREFILL.value),
        ("Decode speed", "Tokens/s", plain, DECODE.value),
        ("Accuracy", "Score, %", summary.points, _score),
    ):
        yield Chart(
            title=f"{title} against context",
            x="Prompt tokens",
            y=unit,
            series=_along(points, "prompt_tokens", y),
            log_x=True,
        )
    turns = [
        Series(
            p.label,
            p.label,
            [Dot(t.turn, t.ttft_ms, f"{t.prompt_tokens:,.0f} tokens: {millis(t.ttft_ms)}", p.valid) for t in p.turns],
        )
        for p in plain
    ]
    yield Chart(title="TTFT turn by turn", x="Turn", y="TTFT, ms", series=turns)
    for title, unit, metric in (("TTFT", "TTFT, ms", TTFT), ("Decode speed", "Tokens/s", DECODE)):
        series = [_by_context(point, metric) for point in plain]
        yield Chart(title=f"{title} of each turn against context", x="Prompt tokens", y=unit, series=series)
    for title, y in (("Prefill speed", PREFILL.value), ("Decode speed", DECODE.value)):
        series = _along(plain, "depth", y)
        yield Chart(title=f"{title} against depth", x="Tokens already in the context", y="Tokens/s", series=series)
    scored = [_series(point.label, [point], _request_joules, _score) for point in summary.points]
    yield Chart(title="Quality against energy", x="J/request", y="Score, %", series=scored)


def _throughput(summary: Summary) -> Iterator[Chart]:
    series = [Series(target.label, target.label, [], line=False) for target in summary.targets]
    for point in summary.points:
        if rate := point.output_tps:
            dot = Dot(
                rate.value, views.row_name(summary, point), views.with_spread(rate), point.valid, rate.low, rate.high
            )
            next(own for own in series if own.owner == point.label).dots.append(dot)
    if "speed" in summary.questions and 1 < len(summary.points) <= 40:
        yield Chart(title="Total throughput, with 95% intervals", x="Tokens/s in all", series=series, rows=True)


def _power(analysis: Analysis) -> Iterator[Chart]:
    shown: set[str] = set()
    for point, (measured, *_) in zip(analysis.summary.points, analysis.trials, strict=True):
        if point.energy and point.label not in shown and len(shown) < 4:
            shown.add(point.label)
            power, end = measured.power, min(measured.seconds, 60) + 0.3
            samples = zip(
                power.starts.tolist(), power.ends.tolist(), (power.joules() / power.seconds).tolist(), strict=True
            )
            dots = [
                Dot(t, watts, f"{figure(watts)} W", point.valid)
                for start, stop, watts in samples
                if stop > -1 and start < end
                for t in (start, stop)
            ]
            bands = [
                Band(name, name, [span for span in spans.pairs if span[0] < end][:200])
                for name, spans in (("decode", measured.decode), ("prefill", measured.prefill))
            ]
            yield Chart(
                title=f"Power in a trial of {point.params.describe()}",
                x="Seconds",
                y="Watts, CPU + GPU + ANE",
                series=[Series(point.label, point.label, dots)],
                bands=bands,
            )


def _latencies(analysis: Analysis) -> Iterator[Chart]:
    for name, title in (("ttft_ms", "TTFT"), ("tpot_ms", "Time per output token")):
        series: dict[str, list[Dot]] = {}
        for point, trials in list(zip(analysis.summary.points, analysis.trials, strict=True))[:24]:
            values = [
                value for measured in trials for exchange in measured.completed if (value := getattr(exchange, name))
            ]
            if values:
                low, middle, high = np.percentile(values, [5, 50, 95]).tolist()
                row = views.row_name(analysis.summary, point)
                hover = f"p5 {millis(low)}, p50 {millis(middle)}, p95 {millis(high)}, n = {len(values)}"
                series.setdefault(point.label, []).append(Dot(middle, row, hover, point.valid, low, high))
        yield Chart(
            title=f"{title}: median, and p5 to p95",
            x="Milliseconds",
            series=[Series(label, label, dots, False) for label, dots in series.items()],
            rows=True,
            log_x=True,
        )
