"""Help under headings."""

from typing import Any

import click

EVERYDAY = "Everyday"


class Flag(click.Option):
    def __init__(self, *names: str, heading: str = "Options", **settings: Any) -> None:
        super().__init__(names, **settings)
        self.heading = heading


class Sectioned(click.Command):
    def format_arguments(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """They are the first of the sections."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], EVERYDAY: []}
        for parameter in self.get_params(ctx):
            if not (row := parameter.get_help_record(ctx)):
                continue
            if isinstance(parameter, click.Argument):
                heading, row = "Arguments", (row[0].strip("[]."), row[1])
            else:
                heading = parameter.heading if isinstance(parameter, Flag) else "Options"
            sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
