"""Results in the terminal. All text goes through `line`, so no name or message is ever read as markup or an escape."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from macbench.base.text import printable
from macbench.base.units import figure
from macbench.core.findings import Finding

if TYPE_CHECKING:
    from macbench.core.summary import Summary
    from macbench.report.table import Table

_STYLES = {"invalid": "bold red", "warning": "yellow", "note": "dim"}
_BAR_WIDTH = 40


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def show_rows(console: Console, header: list[str], rows: list[list[str]], numeric: bool = True) -> None:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), show_header=any(header))
    for index, name in enumerate(header):
        title = Text("\n".join(map(printable, name.split("\n"))))
        short = max((len(text) for text in [*name.split("\n"), *(row[index] for row in rows)]), default=0) <= 19
        grid.add_column(
            title,
            justify="right" if index and numeric else "left",
            overflow="fold",
            no_wrap=short and bool(index or not numeric),
        )
    for row in rows:
        grid.add_row(*(line(cell, "red" if row[0].endswith("✗") else "") for cell in row))
    console.print(grid)


def show_table(console: Console, table: "Table") -> None:
    console.print()
    if table.title:
        console.print(line(table.title, "bold"))
    show_rows(console, table.header, table.rows)
    if table.caption:
        console.print(line(f"{table.caption}.", "dim"))


def show_finding(console: Console, finding: Finding, where: str = "") -> None:
    text = line(f"{finding.level}: ", _STYLES[finding.level]) + line(f"{finding.message} ")
    console.print(
        text + line(f"[{finding.code}{f'; {where}' if where else ''}]", "dim"), soft_wrap=not console.is_terminal
    )


def show_findings(console: Console, findings: Iterable[Finding]) -> None:
    for finding in findings:
        show_finding(console, finding)


def show_summary(console: Console, summary: "Summary") -> None:
    from macbench.report import overview, views

    cautions = views.cautions(summary)
    console.print(
        line(views.machine_line(summary), "dim") + line(f" · {' · '.join(cautions)}" if cautions else "", "yellow")
    )
    tables = views.tables(summary)
    closing = [table for table in tables if table.title == overview.TITLE]
    for table in (table for table in tables if table not in closing):
        show_table(console, table)
    if "curve" in summary.questions:
        _show_curves(console, summary)
    console.print()
    for text in views.skipped_lines(summary):
        console.print(line(text))
    for sentence in summary.answer:
        console.print(line(sentence, "bold"), soft_wrap=not console.is_terminal)
    if summary.pick and summary.pick.command:
        console.print()
        console.print(line(f"To serve it ({summary.pick.label}):", "dim"))
        console.print(line(summary.pick.command), soft_wrap=True)  # unbroken, so that it can be pasted
    for table in closing:
        show_table(console, table)


def _show_curves(console: Console, summary: "Summary") -> None:
    from macbench.report import names

    for curve in summary.curves:
        points = [summary.points[index] for index in curve.points]
        rated = [(point, point.output_tps.value) for point in points if point.output_tps]
        if len(rated) < 2:
            continue
        console.print()
        whose = f"{curve.label}, " if len(summary.targets) > 1 else ""
        console.print(line(f"Total tokens/s against load, {whose}{names.sizes(points[0].params)}", "bold"))
        for point, total in rated:
            bar = "█" * max(round(_BAR_WIDTH * total / max(value for _, value in rated)), 1)
            each = f", {figure(point.decode_tps.value)} each" if point.decode_tps else ""
            colour = "cyan" if point.valid else "red"
            text = line(f"{point.params.load:>5g} ") + line(bar, "dim" if point.slo_met is False else colour)
            knee = "  ← knee" if point.params.load == curve.knee else ""
            console.print(text + line(f" {figure(total)}{each}{knee}"))
