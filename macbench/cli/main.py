"""The one place that turns errors into exit codes."""

import os
import sys
from typing import Annotated

import typer

from macbench.base.errors import InputError, MacbenchError
from macbench.cli import machine, measure, output, results
from macbench.cli.help import Sectioned

app = typer.Typer(
    name="macbench",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print(f"macbench {importlib.metadata.version('macbench')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Benchmark language models on Apple Silicon. Start with `macbench doctor`, then `macbench run`."""


for kind, about in measure.HELP.items():
    app.command(kind, cls=Sectioned, help=about)(measure.command(kind))
for function in (
    results.report,
    results.diff,
    results.verify,
    results.estimate,
    results.export,
    machine.power,
    machine.doctor,
):
    app.command(cls=Sectioned)(function)
app.command("list", cls=Sectioned)(machine.listing)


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
