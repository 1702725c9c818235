"""Rows of plain text, which the terminal, Markdown and the page each lay out."""

from dataclasses import dataclass, field


@dataclass
class Table:
    title: str
    header: list[str]  # a line break sets the unit below the name
    rows: list[list[str]] = field(default_factory=list)
    caption: str = ""

    def trimmed(self) -> "Table":
        """Without columns in which nothing was measured."""
        keep = [i for i in range(len(self.header)) if not i or any(row[i] not in ("-", "") for row in self.rows)]
        return Table(
            self.title, [self.header[i] for i in keep], [[row[i] for i in keep] for row in self.rows], self.caption
        )
