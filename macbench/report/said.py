"""What the wording of one conclusion gives."""

from typing import NamedTuple

Tile = tuple[str, str]  # a figure, and what it is


class Said(NamedTuple):
    sentence: str | None
    tiles: tuple[Tile, ...] = ()
