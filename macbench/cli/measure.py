"""run, compare, soak, sweep and tune: one command with five defaults."""

import inspect
import os
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import typer

from macbench.cli.help import EVERYDAY
from macbench.cli.output import console, print_json
from macbench.settings.options import OPTIONS, switch

if TYPE_CHECKING:
    from macbench.core.plan import Kind
    from macbench.core.summary import Summary

HELP: "dict[Kind, str]" = {
    "run": "Measure a model: single stream, batch and server.",
    "compare": "Say which of two engines, builds or servers is better.",
    "soak": "Run for ten minutes and see whether the speed holds.",
    "sweep": "Raise the load and find the knee and the capacity.",
    "tune": "Search for the fastest engine settings, and confirm them.",
}
_HEADINGS = {"target": "What to measure", "workload": "Workload", "engine": "Engine", "run": "Run"}
_EVERYDAY = "--backend --url --preset --config --prompt-tokens --output-tokens --name --dry-run --json"
_OWN_EVERYDAY: "dict[Kind, str]" = {
    "run": "--quant --all-models --dataset --trials",
    "compare": "--quant --weights --trials --budget",
    "soak": "--duration --recovery",
    "sweep": "--concurrency --rate --slo",
    "tune": "--goal --budget",
}


def command(kind: "Kind") -> Callable[..., None]:
    """typer reads a command's flags from its signature, so that is built from the table of options."""

    def run(
        preset: Any, config: Any, resume: Any, out: Any, dry_run: bool, as_json: bool, yes: bool, **options: Any
    ) -> None:
        given = {name: value for name, value in options.items() if value not in (None, False, [])}
        if dry_run:
            from macbench.cli import dry

            return dry.show(kind, given, preset, config, out, resume, as_json)
        raise typer.Exit(_measure(kind, given, preset, config, out, resume, as_json, yes))

    def parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)

    def text(flag: str, metavar: str, help: str, many: bool = False, heading: str | None = None) -> inspect.Parameter:
        option = typer.Option(None, flag, metavar=metavar, help=help, show_default=False, rich_help_panel=heading)
        return parameter(flag[2:].replace("-", "_"), list[str] | None if many else str | None, option)

    parameters = [
        parameter(
            "model",
            list[str] | None,
            typer.Argument(None, metavar="MODEL", help=OPTIONS["model"].help, show_default=False),
        ),
        text("--preset", "NAME", "A named plan; `macbench list presets` shows them.", heading=_HEADINGS["target"]),
        text("--config", "FILE", "A plan in YAML, or a Bench360 file.", heading=_HEADINGS["target"]),
    ]
    for option in (option for option in OPTIONS.values() if kind in option.commands):
        heading = _HEADINGS[option.scope]
        if option.parse is switch:
            flag = typer.Option(False, option.flag, help=option.help, rich_help_panel=heading)
            parameters.append(parameter(option.name, bool, flag))
        else:
            parameters.append(text(option.flag, option.metavar, option.help, bool(option.many), heading))
    parameters += [
        text("--resume", "RUN", "Finish an interrupted run."),
        text("--out", "DIR", "Where to make the run folder ($MACBENCH_RESULTS, or ./results)."),
        parameter(
            "dry_run",
            bool,
            typer.Option(False, "--dry-run", help="Show the plan, its commands and downloads, and stop."),
        ),
        parameter(
            "yes", bool, typer.Option(False, "--yes", help="Allow what a config or run folder would run or send.")
        ),
        parameter("as_json", bool, typer.Option(False, "--json", help="Print the summary as JSON, and nothing else.")),
    ]
    everyday = f"{_EVERYDAY} {_OWN_EVERYDAY[kind]}".split()
    for entry in parameters[1:]:
        if entry.default.param_decls[0] in everyday:
            entry.default.rich_help_panel = EVERYDAY
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {entry.name: entry.annotation for entry in parameters}
    return run


def _measure(
    kind: "Kind", options: dict[str, Any], preset: Any, config: Any, out: Any, resume: Any, as_json: bool, yes: bool
) -> int:
    from macbench import api
    from macbench.base.errors import InputError
    from macbench.report.live import LiveProgress

    progress = LiveProgress(console(stderr=True), chart=kind == "soak")
    try:
        outcome, analysis = api.measure(kind, options, preset, config, out, resume, progress, yes)
    finally:
        progress.close()
    show(analysis.summary, as_json, progress.warned)
    if (page := outcome.folder / "report.html").exists():
        progress.say(f"Report: {page}")
    if not analysis.summary.complete:
        program = os.environ.get("MACBENCH_COMMAND", "macbench")
        progress.say(f"To finish it: {shlex.join([program, analysis.summary.kind, '--resume', str(outcome.folder)])}")
    if outcome.interrupted:
        return 130
    if isinstance(outcome.error, InputError):
        return 2  # it has been shown, as the finding of the trial that it stopped
    if outcome.error:
        raise outcome.error
    return 0 if analysis.summary.valid else 1


def show(summary: "Summary", as_json: bool, already_shown: set[str]) -> None:
    from macbench.report import terminal

    if as_json:
        print_json(summary)
    else:
        terminal.show_summary(console(), summary)
        console(stderr=True).line()
    terminal.show_findings_of(console(stderr=True), summary, already_shown)
