"""Findings, and the codes that they are raised under."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

Level = Literal["note", "warning", "invalid"]


class Finding(Struct, frozen=True):
    """Something a reader of the figures must know, with its remedy. `invalid` means that a figure is false."""

    code: str
    message: str
    level: Level = "warning"

    @property
    def rank(self) -> int:
        """Sorts the gravest first."""
        return ("invalid", "warning", "note").index(self.level)


@dataclass(frozen=True)
class Code:
    name: str
    level: Level
    meaning: str
    remedy: str

    def of(self, what: str, remedy: str | None = None, level: Level | None = None) -> Finding:
        """`what` happened. The code's own remedy and level apply unless this case has others."""
        return Finding(self.name, f"{what} {self.remedy if remedy is None else remedy}".strip(), level or self.level)

    def among(self, findings: list[Finding]) -> bool:
        return any(finding.code == self.name for finding in findings)


@dataclass
class Topic:
    title: str
    codes: list[Code] = field(default_factory=list)

    def add(self, name: str, level: Level, meaning: str, remedy: str = "") -> Code:
        self.codes.append(code := Code(name, level, meaning, remedy))
        return code
