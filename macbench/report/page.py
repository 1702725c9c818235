"""One HTML file that opens offline."""

from pathlib import Path

import jinja2
import msgspec
from bokeh.resources import Resources

from macbench.analysis.run import Analysis
from macbench.base.text import printable
from macbench.core.summary import Summary
from macbench.report import charts, ranking, views, wording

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


def _library() -> str:
    return "\n".join(Resources(mode="inline", minified=True, components=["bokeh", "bokeh-api"]).js_raw)


def render(analyses: list[Analysis]) -> str:
    summaries = [analysis.summary for analysis in analyses]
    runs = [
        {
            "summary": summary,
            "machine": views.machine_line(summary),
            "cautions": views.cautions(summary),
            "headlines": wording.tiles(summary),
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
