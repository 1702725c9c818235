"""A chart as data, which the page and the card each draw."""

from msgspec import Struct


class Dot(Struct, array_like=True):
    x: float
    y: float | str | None  # a name on a chart of rows; None leaves a gap in a line
    text: str  # its figure in words, which a row shows and a line gives when pointed at
    valid: bool = True
    low: float | None = None
    high: float | None = None


class Series(Struct):
    name: str
    owner: str  # the label of the target whose colour it takes
    dots: list[Dot]
    line: bool = True
    dashed: bool = False


class Band(Struct):
    name: str
    tone: str
    spans: list[tuple[float, float]]


class Rule(Struct):
    name: str
    at: float
    vertical: bool = True


class Chart(Struct, kw_only=True):
    title: str
    x: str
    y: str = ""
    series: list[Series]
    log_x: bool = False
    rows: bool = False  # one named row for each dot, with its interval along x
    strip: tuple[float, float] | None = None  # a time axis that it shares with the charts around it
    bands: list[Band] = []
    rules: list[Rule] = []
