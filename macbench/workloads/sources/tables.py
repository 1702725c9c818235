"""The rows of a CSV or TSV file, whatever stands above its header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from macbench.base.errors import InputError
from macbench.workloads.sources.fields import CONTEXT_KEYS, CONVERSATION_KEYS, PROMPT_KEYS
from macbench.workloads.sources.items import Skip

# A trace's columns, as Mooncake, Azure and BurstGPT name them.
LENGTH_KEYS = ("input_length", "contexttokens", "request tokens")
_KNOWN_COLUMNS = {*CONVERSATION_KEYS, *PROMPT_KEYS, *CONTEXT_KEYS, *LENGTH_KEYS}
_MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]
_SEPARATORS = ",;\t|"
_NAME = re.compile(r"([^\W\d]|#)[\w.()#/%-]*( [\w.()#/%-]+){0,3}|")
_QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"[,;\s]*')
_RULE = re.compile(r"(:?-{3,}:?)?")  # under the header of a Markdown table
_LINES_SEARCHED = 24
_TITLE_LINES = 4


def has_header(start: str) -> bool:
    """Whether a text file opens with the names of columns, perhaps under a title."""
    lines = start.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED]
    if lines[0].strip().lower() in PROMPT_KEYS and any(map(str.strip, lines[1:])):
        return True
    return any(
        # Further down, only a row as wide below it tells a header from a short prompt.
        not number or (", " not in line and _heads(lines[number:], separator))
        for number, line in enumerate(lines[: _TITLE_LINES + 1])
        for separator in _SEPARATORS
        if _names_columns(_cells(line, separator))
    )


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:65536].rstrip("\n")], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


def _names_columns(cells: list[str]) -> bool:
    return len(cells) > 1 and bool(_KNOWN_COLUMNS & set(cells)) and all(map(_NAME.fullmatch, cells))


def _header(lines: list[str], path: Path) -> tuple[list[str], str, int]:
    """The column names, the separator, and the line at which the data starts."""
    separators, found = _SEPARATORS, None
    for number, line in enumerate(lines):
        if hint := re.fullmatch(r'"?sep=(.)"?\s*', line, re.I):  # Excel's own way to name the separator
            separators = hint[1]
        for separator in sorted(separators, key=line.count, reverse=True):
            cells = _cells(line, separator)
            names, known = list(filter(None, cells)), _KNOWN_COLUMNS & set(cells)
            if not found and len(cells) == len(_MMLU_COLUMNS) and cells[-1] in tuple("abcd") and not known:
                return _MMLU_COLUMNS, separator, number
            # A known name on its own is the header of one column, unless a header follows to show that it is a title.
            if known and len(names) == 1:
                found = (cells, separator, number + 1) if not found or found[0] != cells else found
                break
            if known and (not found or _heads(lines[number:], separator)):
                return cells, separator, number + 1
            just_below = found and names and number <= found[2] + 1
            if just_below and f"{separator} " not in line and _heads(lines[number:], separator):
                raise _no_column(path)
    if not found:
        raise _no_column(path)
    return found


def _heads(lines: list[str], separator: str) -> bool:
    """Whether the first line is a row of names, with a row as wide below it."""
    names, *below = islice(csv.reader((line[:65536] for line in lines if line.strip()), delimiter=separator), 2)
    named = sum(map(bool, names)) > 1 and all(_NAME.fullmatch(name.strip()) for name in names)
    return named and [len(row) for row in below] == [len(names)]


def _no_column(path: Path) -> InputError:
    return InputError(f"{path} has no column of prompts. Put `prompt` at the top of that column.")


def read(lines: Iterator[str], path: Path, most_characters: int) -> Iterator[dict[str, str] | Skip]:
    csv.field_size_limit(most_characters)
    top = list(islice(lines, _LINES_SEARCHED))
    try:
        header, separator, start = _header(top, path)
        if repeated := [name for name in _KNOWN_COLUMNS if header.count(name) > 1]:
            raise InputError(f"{path} has two columns called {repeated[0]}. Rename one.")
        rest = chain(top[start:], lines)
        rows = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        for row in _one_column(rest) if len(header) == 1 else rows:
            cells = [cell.rstrip(" \t\xa0") for cell in row]
            if any(cells[len(header) :]):
                yield Skip("more cells than the header has")
            elif not all(map(_RULE.fullmatch, bare := [cell.strip().lower() for cell in cells])) and bare != header:
                yield dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}). Check its quotes, or export it again.") from None


def _one_column(lines: Iterator[str]) -> Iterator[list[str]]:
    """A list of prompts, whose commas and quotes nobody may have escaped. Only a whole cell in quotes is unquoted."""
    for line in lines:
        parts, open_quote = [line.lstrip(" ")], line.lstrip(" ").startswith('"') and line.count('"') % 2
        while open_quote and (more := next(lines, None)) is not None:
            parts.append(more)
            open_quote = not more.count('"') % 2
        if quoted := _QUOTED.fullmatch("".join(parts)):
            yield [quoted[1].replace('""', '"')]
        else:
            yield from ([part.strip()] for part in parts if part.strip(_SEPARATORS + " \n"))
