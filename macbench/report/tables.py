"""Tidy rows, and the CSV and Markdown made from them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from macbench.analysis.run import Analysis
from macbench.base.text import printable
from macbench.core.records import Reading
from macbench.core.summary import Summary
from macbench.report import ranking, views

Row = dict[str, Any]
_NESTED = ("findings", "turns", "trials", "settings", "params")


def _flat(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        name = prefix.removesuffix("_") if key == "value" else f"{prefix}{key}"
        if isinstance(item, dict):
            yield from _flat(item, f"{name}_")
        else:
            yield name, "+".join(map(str, item)) if isinstance(item, list) else item


def point_rows(analysis: Analysis) -> Iterator[Row]:
    summary = analysis.summary
    targets = {target.label: target for target in summary.targets}
    for point in summary.points:
        fields, weights = msgspec.to_builtins(point), targets[point.label].weights
        row: Row = {
            "run": Path(summary.run_dir).name,
            "chip": summary.machine.chip,
            "label": point.label,
            "backend": point.backend,
        }
        row |= {"model": point.model, "bits_per_weight": weights and weights.bits_per_weight} | fields["params"]
        for name in ("prompt_tokens", "output_tokens"):
            fields[f"total_{name}"] = fields.pop(name)
        row |= dict(_flat({key: value for key, value in fields.items() if key not in _NESTED and value is not None}))
        yield row | {
            "trials": len(point.trials),
            "findings": " ".join(f.code for f in point.findings),
            "cautions": ", ".join(views.cautions(summary)),
        }


def request_rows(analysis: Analysis) -> Iterator[Row]:
    for index, trials in enumerate(analysis.trials):
        for measured in trials:
            for e in measured.requests:
                yield {
                    "point": index,
                    "trial": measured.trial.name,
                    "due_s": measured.at(e.sent.due_ns),
                    "completed": e.completed,
                    "error": e.done and e.done.error,
                    "prompt_tokens": e.prompt_tokens,
                    "cached_tokens": e.cached_tokens,
                    "output_tokens": e.output_tokens,
                    "counted_by": e.counted_by,
                    "ttft_ms": e.ttft_ms,
                    "tpot_ms": e.tpot_ms,
                    "latency_ms": e.latency_ms if e.completed else None,
                    "score": next(iter(e.reply.scores.values())) if e.reply and e.reply.scores else None,
                    "prompt_sha256": e.sent.sha256,
                }


def telemetry_rows(analysis: Analysis) -> Iterator[Row]:
    for index, trials in enumerate(analysis.trials):
        for measured in trials:
            place: Row = {"point": index, "trial": measured.trial.name}
            for name, source in measured.sources.items():
                for sample, end_s in zip(source.samples, source.ends.tolist(), strict=True):
                    watts = {
                        f"{rail}_w": joules * 1e9 / max(sample.elapsed_ns, 1) for rail, joules in sample.joules.items()
                    }
                    gauges = {
                        key: getattr(sample, key)
                        for key in ("gpu_mhz", "gpu_active", "thermal", "temperature_c", "fan_rpm")
                    }
                    yield place | {"t_s": end_s, "source": name} | watts | gauges
            for reading in measured.trial.all(Reading):
                keys = ("thermal", "rss_bytes", "footprint_bytes", "system_used_bytes", "swap_used_bytes")
                yield (
                    place
                    | {"t_s": measured.at(reading.t_ns), "source": "system"}
                    | {key: getattr(reading, key) for key in keys}
                )


def as_csv(analyses: list[Analysis]) -> str:
    def cell(value: Any) -> Any:
        # A spreadsheet would run text that starts like a formula.
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value)) if isinstance(value, str) else value

    rows, text = [row for analysis in analyses for row in point_rows(analysis)], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(cell, columns := list(dict.fromkeys(key for row in rows for key in row))))
    writer.writerows([cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def escaped(text: str) -> str:
    """For Markdown. An @ would notify a GitHub user, and an address would become a link."""
    plain = re.sub(r"[\\`*_\[\]|~#!$]", r"\\\g<0>", printable(text))
    return plain.translate({ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;", ord("@"): "@&#8203;"}).replace(
        "://", "&#58;//"
    )


def code_block(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}\n{printable(text)}\n{fence}"


def _markdown_table(table: views.Table) -> Iterator[str]:
    def row(cells: list[str]) -> str:
        return "| " + " | ".join(escaped(cell).replace("  ", "&emsp;") for cell in cells) + " |"

    yield from [f"**{escaped(table.title)}**"] * bool(table.title)
    yield "\n".join([row(table.header), "|:--|" + "--:|" * (len(table.header) - 1), *map(row, table.rows)])
    yield from [f"{escaped(table.caption)}."] * bool(table.caption)


def markdown_of(summary: Summary) -> Iterator[str]:
    cautions = views.cautions(summary)
    yield f"### macbench {escaped(summary.name)}: {escaped(views.machine_line(summary))}"
    yield from [f"**{', '.join(cautions)}**"] * bool(cautions)
    yield " ".join(map(escaped, [*summary.answer, *views.skipped_lines(summary)]))
    for table in views.tables(summary):
        yield from _markdown_table(table)
    yield "\n".join(
        f"- **{f.level}**{escaped(f' ({where})' * bool(where))}: {escaped(f.message)}"
        for f, where in views.findings(summary)
    )
    yield "<details><summary>How it was measured</summary>"
    yield "\n".join(f"- {escaped(name)}: {escaped(value)}" for name, value in views.provenance(summary))
    yield code_block(summary.command)
    yield "</details>"


def as_markdown(analyses: list[Analysis]) -> str:
    summaries = [analysis.summary for analysis in analyses]
    ranked = (
        [part for group in ranking.groups(summaries) for part in _markdown_table(group.table)]
        if len(summaries) > 1
        else []
    )
    return (
        "\n\n".join(filter(None, [*ranked, *(part for summary in summaries for part in markdown_of(summary))])) + "\n"
    )
