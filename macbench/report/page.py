"""One HTML file that opens offline."""

from collections.abc import Iterator
from pathlib import Path

import jinja2
import msgspec
from bokeh.resources import Resources

from macbench.analysis.run import Analysis
from macbench.base import units
from macbench.base.text import printable
from macbench.base.units import figure
from macbench.core.summary import Summary
from macbench.report import charts, ranking, views

# Okabe and Ito's colours, which stay apart under colour blindness, less the two that fail on white or on black.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999"]
_OWN_COLOUR = {"mlx": 0, "llama.cpp": 1, "llama-server": 2, "ollama": 3, "mlx-server": 4, "llama-cpp-server": 5}
_HERE = Path(__file__).parent


def _colours(summaries: list[Summary]) -> list[dict[str, str]]:
    """For each run, by label. A backend keeps its colour throughout, unless one run has it twice."""
    owners = [
        {
            t.label: t.backend if sum(other.backend == t.backend for other in summary.targets) == 1 else t.label
            for t in summary.targets
        }
        for summary in summaries
    ]
    names = list(dict.fromkeys(name for run in owners for name in run.values()))
    taken = {name: _OWN_COLOUR[name] for name in names if name in _OWN_COLOUR}
    for number, name in enumerate(name for name in names if name not in _OWN_COLOUR):
        taken[name] = next(
            (index for index in range(len(_COLOURS)) if index not in taken.values()), number % len(_COLOURS)
        )
    return [{label: _COLOURS[taken[name]] for label, name in run.items()} for run in owners]


def _headlines(summary: Summary) -> Iterator[tuple[str, str]]:
    valid = [point for point in summary.points if point.valid]
    if soak := summary.soak:
        yield from ((figure(soak.burst_tps), "tokens/s, burst"), (figure(soak.sustained_tps), "tokens/s, sustained"))
        yield views.percent(soak.ratio), "of burst speed kept"
        yield figure(soak.sustained_j_per_token), "J/token, sustained"
    elif summary.comparisons:
        first = summary.comparisons[0]
        for name in ("decode_tps", "prefill_tps", "j_per_token", "memory_bytes"):
            if (ratio := first.metrics.get(name)) and ratio.ratio:
                what = f"{views.METRIC_NAMES[name][0]}, {first.b} over {first.a} at {first.params.describe()}"
                yield f"{figure(ratio.ratio)}×", what + " (inconclusive)" * (ratio.verdict == "inconclusive")
    elif valid and len(summary.targets) == 1:
        point, about = valid[0], "~" * (valid[0].token_counts == "estimated")
        if capacity := summary.capacity:
            yield (
                f"{capacity.rate or capacity.concurrency or 0:g}",
                f"{'users' if capacity.rate is None else 'requests/s'} within the SLO",
            )
        if point.decode_tps:
            yield about + figure(point.decode_tps.value), f"tokens/s decoding, {point.params.describe()}"
        yield units.millis(point.ttft_ms.p50 if point.ttft_ms else None), "to the first token"
        if len(rates := [p.output_tps.value for p in valid if p.output_tps]) > 1:
            yield about + figure(max(rates)), "tokens/s in all, at best"
        yield figure(point.energy.j_per_token if point.energy else None), f"J/token, {point.params.describe()}"


def _library() -> str:
    return "\n".join(Resources(mode="inline", minified=True, components=["bokeh", "bokeh-api"]).js_raw)


def render(analyses: list[Analysis]) -> str:
    summaries = [analysis.summary for analysis in analyses]
    runs = [
        {
            "summary": summary,
            "machine": views.machine_line(summary),
            "cautions": views.cautions(summary),
            "headlines": [headline for headline in _headlines(summary) if headline[0] != "-"],
            "findings": views.findings(summary),
            "skipped": list(views.skipped_lines(summary)),
            "tables": views.tables(summary),
            "charts": msgspec.to_builtins(charts.charts(analysis)),
            "colours": colours,
            "provenance": list(views.provenance(summary)),
            "tags": [ranking.tags_of(summary, point) for point in summary.points],
        }
        for analysis, summary, colours in zip(analyses, summaries, _colours(summaries), strict=True)
    ]
    tags = [ranking.tags_of(summary, point) for summary in summaries for point in summary.points]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html").render(
        runs=runs,
        groups=ranking.groups(summaries) if len(runs) > 1 else [],
        filters={name: sorted({entry[name] for entry in tags}) for name in ("model", "chip", "engine")},
        style=(_HERE / "page.css").read_text("utf-8"),
        script=(_HERE / "page.js").read_text("utf-8"),
        library=_library(),
    )
