"""The one place that turns errors into exit codes."""

import os
import sys
from typing import Any

import click

from macbench.base import release
from macbench.base.errors import InputError, MacbenchError
from macbench.cli import machine, measure, output, results


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use, not of the alphabet

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # which click would turn into exit code 1
            ctx.exit(130)


@click.group(
    "macbench",
    cls=_Commands,
    commands=[
        *map(measure.command, measure.HELP),
        results.report,
        results.diff,
        results.verify,
        results.estimate,
        results.export,
        machine.power,
        machine.doctor,
        machine.listing,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(release.VERSION, message="macbench %(version)s", help="Show the version.")
def app() -> None:
    """Benchmark language models on Apple Silicon. Start with `macbench doctor`, then `macbench run`."""


def _fail(message: str, code: int) -> None:
    from macbench.base.text import printable

    print(f"macbench: {printable(message)}", file=sys.stderr)
    sys.exit(code)


def main() -> None:
    output.protect()
    try:
        app(prog_name="macbench")
    except MacbenchError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if os.environ.get("MACBENCH_DEBUG"):
            raise
        if isinstance(error, OSError) and error.strerror:
            _fail(f"{error.filename or 'The system'}: {error.strerror}. Check the path and the disk.", 1)
        _fail(f"This is a bug ({type(error).__name__}: {error}). Please report it; MACBENCH_DEBUG=1 shows where.", 1)
