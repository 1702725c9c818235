"""Points of several runs, ranked only against their like."""

from dataclasses import dataclass
from pathlib import Path

from macbench.base.units import figure, millis
from macbench.core.metrics import ENERGY, TTFT
from macbench.core.plan import Point
from macbench.core.summary import PointSummary, Summary
from macbench.models.names import short
from macbench.report import chip, names, soak_tables, views
from macbench.report.table import Table


@dataclass
class Group:
    table: Table
    tags: list[dict[str, str]]  # for each row, what the page's filters go by


def tags_of(summary: Summary, point: PointSummary) -> dict[str, str]:
    return {"model": short(point.model), "chip": summary.machine.chip, "engine": point.backend}


def groups(summaries: list[Summary]) -> list[Group]:
    """Alike means valid, and the same model, precision to the nearest bit, workload and kind of processor."""
    alike: dict[tuple[str, int | None, bool, Point], list[tuple[Summary, PointSummary]]] = {}
    for summary in summaries:
        targets = {target.label: target for target in summary.targets}
        for point in summary.points if not summary.soaks else []:
            target = targets[point.label]
            doubts = {"not_same_model", "model_not_listed"} & {f.code for f in (*summary.findings, *point.findings)}
            if point.valid and point.output_tps and not doubts:
                bits = int(target.weights.bits_per_weight) if target.weights else None
                on_cpu = bool(target.engine and target.engine.device == "cpu")
                alike.setdefault((names.model(target), bits, on_cpu, point.params.work), []).append((summary, point))
    found = [Group(table, []) for table in soak_tables.across(summaries)]
    for (model, bits, on_cpu, work), entries in alike.items():
        if len(entries) > 1:
            entries.sort(key=lambda entry: -(entry[1].output_tps.value if entry[1].output_tps else 0))
            title = " · ".join(
                filter(
                    None,
                    [model, f"{bits}-bit" if bits else "weights unknown", work.describe(), "CPU run" if on_cpu else ""],
                )
            )
            header = [
                "Machine and engine",
                "Output\ntok/s",
                "Decode\ntok/s",
                "TTFT\np50",
                "J/token",
                "Neural\nEngine",
                "Run",
            ]
            table = Table(
                title,
                header,
                [_row(*entry) for entry in entries],
                "Fastest first; where intervals overlap, the order is not settled",
            )
            found.append(Group(table.trimmed(), [tags_of(*entry) for entry in entries]))
    return found


def _row(summary: Summary, point: PointSummary) -> list[str]:
    estimated, energy = point.token_counts == "estimated", point.energy
    joules = figure(ENERGY.value(point))
    if energy and energy.custom:
        joules += " (custom)"
    rates = [views.with_spread(rate, estimated) for rate in (point.output_tps, point.decode_tps)]
    return [
        f"{summary.machine.chip}, {point.label}",
        *rates,
        millis(TTFT.value(point)),
        joules,
        chip.neural_engine(point) if chip.has_neural_engine(summary, point) else "-",
        Path(summary.run_dir).name,
    ]
