"""A summary as rows of plain text, shared by the terminal, Markdown and the page so that they always agree."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from macbench.analysis.figures.points import SAMPLES_NEEDED
from macbench.base import units
from macbench.base.units import figure, millis, size
from macbench.core.findings import Finding
from macbench.core.summary import Comparison, Interval, PointSummary, Ratio, Summary, TargetSummary
from macbench.models.names import short


@dataclass
class Table:
    title: str
    header: list[str]  # a line break sets the unit below the name
    rows: list[list[str]] = field(default_factory=list)
    caption: str = ""

    def trimmed(self) -> "Table":
        """Without columns in which nothing was measured."""
        keep = [i for i in range(len(self.header)) if not i or any(row[i] not in ("-", "") for row in self.rows)]
        return Table(
            self.title, [self.header[i] for i in keep], [[row[i] for i in keep] for row in self.rows], self.caption
        )


def with_spread(interval: Interval | None, estimated: bool = False) -> str:
    if not interval:
        return "-"
    text = "~" * estimated + figure(interval.value)
    if interval.low is None or interval.high is None:
        return text
    spread = (interval.high - interval.low) / 2 / interval.value
    return f"{text} ±{spread:.0%}" if spread < 0.995 else f"{text} ±>99%"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def memory_bytes(point: PointSummary) -> int | None:
    return max(point.memory.peak_rss_bytes or 0, point.memory.peak_footprint_bytes or 0) or None


def _name(point: PointSummary, text: str | None = None) -> str:
    return (text or point.params.describe()) + " ✗" * (not point.valid)


def row_name(summary: Summary, point: PointSummary) -> str:
    return f"{point.label}, " * (len(summary.targets) > 1) + point.params.describe()


def cautions(summary: Summary) -> list[str]:
    """What must stand beside any figure of this run."""
    marks = {
        "cpu_run": "CPU run",
        "custom_power": "custom power source",
        "stand_in": "stand-in sensors",
        "partial": "partial",
    }
    marks |= {"non_standard": "non-standard", "another_run": "shared machine"}
    codes = {finding.code for finding in summary.findings}
    estimated = any(point.token_counts == "estimated" for point in summary.points)
    return [text for code, text in marks.items() if code in codes] + ["estimated token counts"] * estimated


def machine_line(summary: Summary) -> str:
    machine = summary.machine
    cores = (
        f"{machine.gpu_cores} GPU cores" if machine.gpu_cores else units.plural(sum(machine.cpu_cores.values()), "core")
    )
    return f"{machine.chip}, {cores}, {machine.memory_bytes / 2**30:.0f} GB, {machine.os}"


def target_line(target: TargetSummary) -> str:
    engine = target.engine.engine if target.engine and target.url else target.backend
    parts = [short(target.model), f"{target.label} ({engine})" if engine not in target.label else target.label]
    if weights := target.weights:
        parts.append(f"{weights.bits_per_weight:.3g} bits/weight")
        if weights.experts:
            parts.append(f"{weights.active_parameters / 1e9:.2f}B of {weights.parameters / 1e9:.2f}B active")
    return " · ".join(dict.fromkeys(parts))


def findings(summary: Summary) -> list[tuple[Finding, str]]:
    """Each kind of finding once, the gravest first, with where it applies."""
    found = [(finding, "") for finding in summary.findings]
    places: dict[tuple[str, str, str], list[tuple[Finding, PointSummary]]] = {}
    for point in summary.points:
        for finding in point.findings:
            places.setdefault(
                (finding.code, finding.level, finding.message * (finding.code == "trial_failed")), []
            ).append((finding, point))
    for entries in places.values():
        finding, first = entries[0]
        where = row_name(summary, first)
        found.append(
            (finding, "" if len(summary.points) == 1 else where + f" and {len(entries) - 1} more" * (len(entries) > 1))
        )
    return sorted(found, key=lambda entry: entry[0].rank)


def tables(summary: Summary) -> list[Table]:
    found: list[Table] = []
    if summary.comparisons:
        found += _comparisons(summary)
    elif summary.soak:
        found.append(_soak(summary))
    else:
        for target in summary.targets:
            found += _target(summary, target, [point for point in summary.points if point.label == target.label])
    if len(summary.targets) > 1 and summary.kind != "compare":
        rows = [[c.label, c.kind, figure(c.bits_per_weight), f"{c.measured} of {c.planned}"] for c in summary.coverage]
        found.append(Table("Coverage", ["", "Kind", "Bits/weight", "Valid points"], rows))
    return [table.trimmed() for table in found if table.rows]


def skipped_lines(summary: Summary) -> Iterator[str]:
    reasons: dict[tuple[str, int | None], str] = {}
    for entry in summary.skipped:
        reasons.setdefault((entry.label, entry.params.prompt_tokens), entry.reason)
    for (label, tokens), reason in reasons.items():
        yield f"Skipped {label}{f' at {tokens:,} tokens' if tokens else ''}: {reason}"


def _table(
    title: str, points: list[PointSummary], columns: dict[str, Callable[[PointSummary], str]], caption: str = ""
) -> Table:
    return Table(title, list(columns), [[cell(point) for cell in columns.values()] for point in points], caption)


def _tail_ms(point: PointSummary, name: str) -> str:
    spread = getattr(point, name)
    return millis(spread.p95) if spread and spread.n >= SAMPLES_NEEDED["p95"] else "-"


def _target(summary: Summary, target: TargetSummary, points: list[PointSummary]) -> Iterator[Table]:
    def rate(name: str) -> Callable[[PointSummary], str]:
        return lambda point: with_spread(getattr(point, name), point.token_counts == "estimated")

    ttft = {"TTFT\np50": lambda p: millis(p.ttft_ms.p50 if p.ttft_ms else None)}
    joules = {"Energy\nJ/tok": lambda p: figure(p.energy.j_per_token if p.energy else None)}
    cold = [
        f"loaded in {figure(target.load_s)} s" * bool(target.load_s),
        f"first token cold in {millis(target.first_request_ms)}" * bool(target.first_request_ms),
    ]
    cold += [
        f"decode at {share:.0%} of the memory bandwidth limit"
        for point in points[:1]
        if (share := point.bandwidth_share)
    ]
    caption = "; ".join(filter(None, cold)).capitalize()
    if summary.kind == "sweep":
        several = len({point.params.shape for point in points}) > 1
        load = {"Load": lambda p: _name(p, None if several else f"{p.params.load:g}{'/s' if p.params.rate else ''}")}
        columns = {"Total\ntok/s": rate("output_tps"), "Per user\ntok/s": rate("decode_tps")} | ttft
        columns |= {
            "TTFT\np95": lambda p: _tail_ms(p, "ttft_ms"),
            "Latency\np50": lambda p: millis(p.latency_ms.p50 if p.latency_ms else None),
        }
        columns |= {"Queue": lambda p: "-" if p.queue_depth is None else f"{p.queue_depth:.1f}"} | joules
        columns |= {
            "Good\nreq/s": lambda p: figure(p.goodput_rps),
            "SLO": lambda p: {True: "held", False: "missed", None: "-"}[p.slo_met],
        }
        yield _table(target_line(target), points, load | columns, caption)
    else:
        columns = {
            "Prefill\ntok/s": rate("prefill_tps"),
            "Decode\ntok/s": rate("decode_tps"),
            "Total\ntok/s": rate("output_tps"),
        }
        yield _table(
            target_line(target),
            points,
            {"": _name} | ttft | columns | joules | {"Memory": lambda p: size(memory_bytes(p))},
            caption,
        )
    yield from _details(target, points)


def _details(target: TargetSummary, points: list[PointSummary]) -> Iterator[Table]:
    metered = Table(
        "",
        [
            "",
            "Mean\nW",
            "Idle\nW",
            "Net\nJ/tok",
            "Prefill\nJ/tok",
            "Decode\nJ/tok",
            "Tokens\nper Wh",
            "Cost per\n1M tok",
        ],
    )
    cached = Table("Prompt cache", ["", "Planned hit", "Achieved hit"])
    scored = Table("Quality", ["", "Metric", "Score", "95% interval", "n", "J/correct"])
    drafted = Table("Speculative decoding", ["", "Drafts accepted"])
    for point in points:
        name = _name(point)
        if energy := point.energy:
            metered.title = f"Energy of CPU + GPU + ANE (source: {energy.source})"
            values = [
                energy.mean_w,
                energy.idle_w,
                energy.net_j_per_token,
                energy.prefill_j_per_token,
                energy.decode_j_per_token,
            ]
            metered.rows.append([name, *map(figure, [*values, energy.tokens_per_wh, energy.cost_per_million_tokens])])
        if point.cache and point.params.cache_hit:
            cached.rows.append(
                [
                    name,
                    f"{point.cache.planned_share:.1%}",
                    "unreported" if point.cache.achieved_share is None else f"{point.cache.achieved_share:.1%}",
                ]
            )
        if quality := point.quality:
            for metric, score in quality.scores.items():
                spent = figure(quality.j_per_correct) if metric == quality.metric else ""
                scored.rows.append(
                    [
                        name,
                        metric,
                        percent(score.value),
                        f"{percent(score.low)} to {percent(score.high)}",
                        str(quality.n),
                        spent,
                    ]
                )
        if point.draft_acceptance is not None:
            drafted.rows.append([name, percent(point.draft_acceptance)])
        rows = [
            [
                str(t.turn),
                f"{t.prompt_tokens:,.0f}",
                "-" if t.cached_tokens is None else f"{t.cached_tokens:,.0f}",
                millis(t.ttft_ms),
            ]
            for t in point.turns
        ]
        yield Table("Conversation", ["Turn", "Prompt tokens", "Cached", "TTFT"], rows)
    yield from (metered, cached, scored, drafted)
    if experts := target.experts:
        rows = [
            [str(batch), f"{distinct:.1f} of {experts.total}"] for batch, distinct in experts.distinct_per_step.items()
        ]
        caption = f"A token reuses {experts.reuse_share:.0%} of the {experts.per_token} experts of the token before it"
        yield Table("Experts that one step touches in a layer", ["Batch", "Distinct experts"], rows, caption)


def _soak(summary: Summary) -> Table:
    soak = summary.soak
    assert soak
    pairs = {
        "Decode, tokens/s": (soak.burst_tps, soak.sustained_tps),
        "J/token": (soak.burst_j_per_token, soak.sustained_j_per_token),
        "GPU clock, MHz": (soak.burst_gpu_mhz, soak.sustained_gpu_mhz),
    }
    rows = [
        [name, figure(a), figure(b), f"{b / a:.2f}" if a and b else "-"] for name, (a, b) in pairs.items() if a or b
    ]
    facts = [", ".join(f"{level} for {units.clock(seconds)}" for level, seconds in soak.thermal_seconds.items())]
    facts += [{True: "Steady at the end", False: "Not steady at the end", None: ""}[soak.steady]]
    facts += (
        [f"Memory growth: {round(soak.memory_growth_bytes / 1e6):,} MB"] if soak.memory_growth_bytes is not None else []
    )
    return Table(
        target_line(summary.targets[0]),
        [_name(summary.points[0]), "Burst", "Sustained", "Ratio"],
        rows,
        ". ".join(filter(None, facts)),
    )


METRIC_NAMES: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "decode_tps": ("decode tok/s", figure),
    "prefill_tps": ("prefill tok/s", figure),
    "output_tps": ("total tok/s", figure),
    "ttft_ms": ("TTFT", millis),
    "j_per_token": ("J/token", figure),
    "memory_bytes": ("memory", size),
}


RATIO_CAPTION = "Each figure is the geometric mean of the trials' means"


def ratio_text(ratio: Ratio) -> str:
    if ratio.ratio is None:
        return "-"
    digits = 0 if ratio.ratio >= 100 else 1 if ratio.ratio >= 10 else 2 if ratio.ratio >= 0.1 else 3
    bounds = ""
    if ratio.low and ratio.high:
        bounds = (
            " (very wide)" if ratio.high > 100 * ratio.low else f" ({ratio.low:.{digits}f}-{ratio.high:.{digits}f})"
        )
    return f"{ratio.ratio:.{digits}f}{bounds}"


def ratio_rows(comparison: Comparison, a: str, b: str, heading: str = "") -> Iterator[list[str]]:
    yield [heading or comparison.params.describe(), "", "", "", "not ranked" * bool(comparison.refused)]
    for name, (title, show) in METRIC_NAMES.items():
        if (ratio := comparison.metrics.get(name)) and not (
            name == "output_tps" and "prefill_tps" in comparison.metrics
        ):
            verdict = "" if comparison.refused else {"a": a, "b": b}.get(ratio.verdict, ratio.verdict)
            yield [f"  {title}", show(ratio.a), show(ratio.b), ratio_text(ratio), verdict]


def _comparisons(summary: Summary) -> Iterator[Table]:
    builds = Table(
        short(summary.targets[0].model), ["", "Bits per\nweight", "In\nmemory", "KL", "Top-1\nagreement", "Perplexity"]
    )
    for target in summary.targets:
        own = target.fidelity
        loaded = size(
            (target.engine.weight_bytes if target.engine else None)
            or (target.weights.size_bytes if target.weights else None)
        )
        kl = "-" if not own or own.kl is None else f"{own.kl:.4f}"
        builds.rows.append(
            [
                target.label,
                figure(target.weights.bits_per_weight if target.weights else None),
                loaded,
                kl,
                percent(own.top1 if own else None),
                figure(own.perplexity if own else None),
            ]
        )
        if own and own.against:
            builds.caption = "KL (0 is identical) and top-1 (same next token) are against " + (
                f"the source (perplexity {figure(own.source_perplexity)})" if own.source_perplexity else own.against
            )
    if any(target.weights for target in summary.targets):
        yield builds
    for label in dict.fromkeys(comparison.b for comparison in summary.comparisons):
        first = summary.targets[0].label
        rows = [
            row
            for comparison in summary.comparisons
            if comparison.b == label
            for row in ratio_rows(comparison, first, label)
        ]
        yield Table("", ["", f"A\n{first}", f"B\n{label}", "B/A\n(95% interval)", "Better"], rows, RATIO_CAPTION)


def _listed(*records: Mapping[str, object]) -> str:
    """Each key once, with every value that it had: slots and context, for one, are sized point by point."""
    seen: dict[str, dict[str, None]] = {}
    for key, value in (item for record in records for item in record.items()):
        if value is not None:
            seen.setdefault(key, {})[json.dumps(value) if isinstance(value, dict) else str(value)] = None
    return ", ".join(f"{key.replace('_', ' ')} {' or '.join(values)}" for key, values in seen.items())


def provenance(summary: Summary) -> Iterator[tuple[str, str]]:
    yield "Machine", machine_line(summary) + f" ({summary.machine.os_build})" * bool(summary.machine.os_build)
    yield "Conditions", _listed(summary.conditions) or "not known"
    for target in summary.targets:
        if weights := target.weights:
            origin = f"{weights.repo} at {weights.revision}" if weights.repo else weights.name
            yield (
                f"{target.label}: weights",
                f"{origin}, {weights.bits_per_weight:.2f} bits per weight, SHA-256 {weights.sha256}",
            )
        if engine := target.engine:
            yield f"{target.label}: engine", _listed(engine.versions) or engine.engine
            own = [point.settings for point in summary.points if point.label == target.label]
            yield f"{target.label}: settings", _listed(engine.settings, *own)
    yield "Run", f"{summary.created_utc}, {_listed(summary.versions)}, seed {summary.seeds.prompts}"
