"""Streams the records of a JSON, JSONL, Parquet, CSV or text file, however it was saved."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from macbench.base.errors import InputError
from macbench.base.text import open_text
from macbench.workloads.sources.chats import CONVERSATION_KEYS, PROMPT_KEYS
from macbench.workloads.sources.items import Skip

MAX_RECORD_CHARACTERS = 32_000_000  # LongBench v2's longest is about half of this
_BLOCK = 2**18
_MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]
_KNOWN_COLUMNS = {*CONVERSATION_KEYS, *PROMPT_KEYS, "article", "document", "context"}
_GAP = re.compile(r"[\s,\ufeff\x1a\0]*")


def read(path: Path) -> Iterator[dict[str, Any] | Skip]:
    """Records with lower-case keys, or the reason why one could not be read."""
    for value in _values(path):
        for record in _unwrapped(value):
            if isinstance(record, dict):
                yield {str(key).strip().lower(): field for key, field in record.items()}
            elif isinstance(record, str | list):
                yield {"prompt" if isinstance(record, str) else "messages": record}
            else:
                yield record if isinstance(record, Skip) else Skip("neither text nor an object")


def _unwrapped(value: Any) -> Iterator[Any]:
    """The records inside a wrapper such as {"data": [...]}, or inside one of SQuAD's articles."""
    if not isinstance(value, dict):
        yield value
    elif isinstance(value.get("paragraphs"), list):
        for paragraph in filter(lambda entry: isinstance(entry, dict), value["paragraphs"]):
            questions = paragraph.get("qas") or []
            yield from ({"context": paragraph.get("context")} | entry for entry in questions if isinstance(entry, dict))
    elif len(value) <= 2 and (key := next((k for k in ("data", "prompts") if isinstance(value.get(k), list)), None)):
        yield from chain.from_iterable(map(_unwrapped, value[key]))
    else:
        yield value


def _values(path: Path) -> Iterator[Any]:
    with open_text(path) as file:
        magic, suffix = file.buffer.peek(4)[:4], path.suffix.lower()  # type: ignore[attr-defined]
        if magic == b"PAR1":
            yield from _parquet(path)
            return
        head = file.read(4096)
        if (
            magic.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"%PDF", b"{\\rt"))
            or head.rstrip("\0").count("\0") > 3
        ):
            raise InputError(
                f"{path} is compressed or is not plain text. Save it as JSON, JSONL, CSV, text or Parquet."
            )
        file.seek(0)
        start = head.lstrip("\ufeff \t\n")
        if suffix in (".csv", ".tsv"):
            yield from _table(file, path)
        elif suffix in (".jsonl", ".ndjson") and not re.match(r"[\[{]\s*\n|\[\s*\{.*\},\s*\n", start):
            yield from map(_json_line, _lines(file, path))
        elif suffix in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', start):
            yield from _json_stream(file, path, in_array=start.startswith("["))
        else:
            yield from (line.strip() for line in _lines(file, path))


def _too_long(path: Path) -> InputError:
    return InputError(
        f"A record of {path} is over the limit of {MAX_RECORD_CHARACTERS:,} characters, or is never closed."
    )


def _lines(file: TextIO, path: Path, keep_blank: bool = False) -> Iterator[str]:
    while line := file.readline(MAX_RECORD_CHARACTERS + 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise _too_long(path)
        line = line.lstrip("\ufeff").rstrip("\x1a").replace("\0", "")
        if keep_blank or line.strip():
            yield line


def _json_line(line: str) -> Any:
    try:
        return json.loads(line.strip().removesuffix(","), strict=False)
    except (ValueError, RecursionError):
        return Skip("invalid JSON")


def _json_stream(file: TextIO, path: Path, in_array: bool) -> Iterator[Any]:
    """The elements of one array, or values that simply follow each other, a block at a time."""
    decoder, text, found = json.JSONDecoder(strict=False), file.read(_BLOCK), 0
    position = text.index("[") + 1 if in_array else 0
    while True:
        position = _GAP.match(text, position).end()  # type: ignore[union-attr]
        if in_array and text[position : position + 1] == "]":
            in_array, position = False, position + 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            if len(text) - position > MAX_RECORD_CHARACTERS:
                raise _too_long(path) from None
            # An error far from the end of what has been read is a real one; near it, the record may just go on.
            cut_off = getattr(error, "pos", 0) > len(text) - 16 or "Unterminated" in str(error)
            if cut_off and (more := file.read(max(_BLOCK, len(text) - position))):
                text, position = text[position:] + more, 0
                continue
            if position == len(text) and not in_array:
                return
            problem = "it is cut short" if cut_off else getattr(error, "msg", "it is nested too deeply")
            raise InputError(
                f"{path} is not valid JSON after record {found} ({problem}). Mend or export it again."
            ) from None
        found += 1
        yield value


def _header(lines: Iterator[str], path: Path) -> tuple[list[str], str, list[str]]:
    """The column names, the separator, and any line of data that was read in finding them."""
    separators = ",;\t|"
    # A spreadsheet may have a title or notes above its header.
    for line in islice((line for line in lines if line.strip(" \n,;\t")), 10):
        if hint := re.fullmatch(r'"?sep=(.)"?\s*', line, re.I):  # Excel's own way to name the separator
            separators = hint[1]
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            cells = [cell.strip().lower() for cell in cells]
            if len(cells) == len(_MMLU_COLUMNS) and cells[-1] in tuple("abcd") and "question" not in cells:
                return _MMLU_COLUMNS, separator, [line]
            if _KNOWN_COLUMNS & set(cells):
                return cells, separator, []
    raise InputError(f"{path} has no column of prompts. Put `prompt` at the top of that column.")


def _table(file: TextIO, path: Path) -> Iterator[dict[str, str] | Skip]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _lines(file, path, keep_blank=True)
    try:
        header, delimiter, first = _header(lines, path)
        if repeated := [name for name in _KNOWN_COLUMNS if header.count(name) > 1]:
            raise InputError(f"{path} has two columns called {repeated[0]}. Rename one.")
        for row in csv.reader(chain(first, lines), delimiter=delimiter, skipinitialspace=True, strict=True):
            if len(header) == 1:  # a list of prompts, whose commas nobody quoted
                row = [f"{delimiter} ".join(row)]
            if any(row[len(header) :]):
                yield Skip("more cells than the header has")
            elif any(cell.strip() for cell in row) and [cell.strip().lower() for cell in row] != header:
                yield dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}). Check its quotes, or export it again.") from None


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        columns = [name for name in file.schema_arrow.names if name != "openai_moderation"]
        for batch in file.iter_batches(batch_size=64, columns=columns):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Download it again.") from None
