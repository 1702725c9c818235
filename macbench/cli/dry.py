"""--dry-run: the plan, and what it would download."""

from pathlib import Path
from typing import Any

from macbench.base import units
from macbench.base.errors import MacbenchError
from macbench.cli.output import console, print_json
from macbench.core import codes
from macbench.core.plan import Kind
from macbench.planning import resolve
from macbench.report import terminal
from macbench.runner import provision
from macbench.settings import config
from macbench.telemetry.machine import identify


def show(kind: Kind, options: dict[str, Any], preset: str | None, path: Path | None, as_json: bool) -> None:
    plan, private = resolve.make(kind, config.check_flags(options), preset, path, identify())
    findings, downloads = list(plan.findings), dict[str, int | None]()
    for target in plan.targets:
        try:
            if source := provision.check(plan, target, private, dry=True).source:
                downloads[f"{source.repo or source.name}/{source.weights[0]}"] = source.missing_bytes
        except MacbenchError as error:
            downloads[target.label] = None
            findings.append(codes.UNAVAILABLE.of(f"{target.label}: {error}"))
    points, known = sum(len(target.points) for target in plan.targets), sum(filter(None, downloads.values()))
    if as_json:
        print_json(
            {
                "plan": plan,
                "points": points,
                "download_bytes": None if None in downloads.values() else known,
                "findings": findings,
            }
        )
    else:
        for target in plan.targets:
            console().print(
                terminal.line(
                    " ".join(
                        dict.fromkeys(filter(None, [target.model, target.quant, "on", target.url or target.backend]))
                    ),
                    "bold",
                )
            )
            for point in target.points:
                stops = [
                    units.plural(point.requests, "request") if point.requests else "",
                    f"{point.duration_s:g} s" if point.duration_s else "",
                ]
                console().print(terminal.line(f"  {point.describe()}, {' or '.join(filter(None, stops))}"))
        download = (
            "size unknown"
            if None in downloads.values() and not known
            else "at least " * (None in downloads.values()) + units.size(known)
        )
        console().print(
            terminal.line(
                f"{units.plural(points, 'point')}, {units.plural(plan.trials, 'trial')} of each. Download: {download}."
            )
        )
    terminal.show_findings(console(stderr=True), findings)
