"""Help under headings. typer can group options only through rich, whose import would slow `--help` down."""

from typing import Any

from typer.core import TyperCommand

EVERYDAY = "Everyday"


class Sectioned(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], EVERYDAY: []}
        for parameter in self.get_params(ctx):
            if not (row := parameter.get_help_record(ctx)):
                continue
            if parameter.param_type_name == "argument":
                # Without the Python type that typer puts after the name.
                heading, row = "Arguments", (row[0].split()[0], row[1])
            else:
                heading = getattr(parameter, "rich_help_panel", None) or "Options"
            sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
