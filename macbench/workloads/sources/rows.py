"""Streams the records of a JSON, JSONL, Parquet, CSV, YAML or text file, however it was saved."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from macbench.base.errors import InputError
from macbench.base.text import open_text
from macbench.workloads.sources import chats, fields, tables, wrappers
from macbench.workloads.sources.fields import Row
from macbench.workloads.sources.items import Skip

MAX_RECORD_CHARACTERS = 32_000_000  # LongBench v2's longest is about half of this
_SMALL_BYTES = 4_000_000
_PACKED = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"%PDF", b"{\\rt", b"\x28\xb5\x2f\xfd")
_IMPOSTORS = {
    r"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.",
    r"/annex/objects/": "a git-annex pointer, not the data. Fetch the data with `git annex get`.",
    r"(<(\?xml|!--)[^>]*>\s*)*<(!doctype html|html|head|body|meta)\b": (
        "a web page (HTML), not the data. Download it again by its raw link, signed in if need be."
    ),
    r"<\?xml": "XML. Save it as JSON, JSONL, CSV, text or Parquet.",
}
_FENCE = re.compile(r"```\w*\s*")
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*+[]}])')
_YAML_LIST = re.compile(r"(#.*\n|--- *\n|\w+:.*\n|\n)* *- ")
_ARRAY = re.compile(r"[\[{]\s*\n\s*[\[{\"]|\[\s*\{.*\},\s*[\n{]")  # or an object, laid out over lines
_LIST_OF_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"')


def read(path: Path) -> Iterator[Row | Skip]:
    """Records with lower-case keys, or the reason why one could not be read."""
    for value in _values(path):
        for record in wrappers.records(value):
            if isinstance(record, dict):
                yield fields.opened(record)
            elif isinstance(record, str | list):
                yield {"prompt" if isinstance(record, str) else "messages": record}
            else:
                yield record if isinstance(record, Skip) else Skip("neither text nor an object")


def is_parquet(path: Path) -> bool:
    with open_text(path) as file:
        return file.buffer.read(4) == b"PAR1"


def _values(path: Path) -> Iterator[Any]:
    if is_parquet(path):
        yield from _parquet(path)
        return
    with open_text(path) as file:
        start, suffix = _opening(file, path), path.suffix.lower()
        small = path.stat().st_size <= _SMALL_BYTES
        named_json = suffix in (".json", ".jsonl", ".ndjson")
        if suffix in (".csv", ".tsv") or (not named_json and tables.has_header(start)):
            yield from tables.read(_lines(file, path), path, MAX_RECORD_CHARACTERS)
        elif small and (document := _document(path, start)) is not None:
            yield from _elements(document)
        elif (suffix == ".json" or _ARRAY.match(start)) and not _LIST_OF_TURNS.match(start):
            yield from _json_stream(file, path, in_array=start.startswith("["))
        else:
            yield from map(_json if named_json else _text_line, filter(str.strip, _lines(file, path)))


def _opening(file: TextIO, path: Path) -> str:
    """The file's first characters, once they have shown that it can hold records."""
    magic, head = file.buffer.peek(4)[:4], file.read(2**16)  # type: ignore[attr-defined]
    file.seek(0)
    start = head.lstrip("\ufeff \t\n")
    if _FENCE.fullmatch(start.partition("\n")[0]):
        start = start.partition("\n")[2]
    for pattern, what in _IMPOSTORS.items():
        if re.match(pattern, start[:4096], re.I):
            raise InputError(f"{path} is {what}")
    if path.suffix.lower() == ".parquet" and not start.startswith(("{", "[")):
        raise InputError(f"{path} is not a Parquet file, whatever its name. Download it again, or rename it.")
    if magic.startswith(_PACKED) or head[:4096].rstrip("\0").count("\0") > 3:
        raise InputError(f"{path} is compressed or is not plain text. Save it as JSON, JSONL, CSV, text or Parquet.")
    return start


def _document(path: Path, start: str) -> Any:
    """A small file that is one JSON or YAML value. Unlike a stream, it may hold NaN and stray commas."""
    with open_text(path) as file:
        text = "".join(_lines(file, path))
    if start.startswith(("[", "{")) and not isinstance(value := _json(text), Skip):
        return value
    named_yaml = path.suffix.lower() in (".yaml", ".yml")
    if not named_yaml and not _YAML_LIST.match(start):
        return None
    import yaml

    try:
        # Aliases can multiply a small file without end.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.BaseLoader)):
            raise yaml.YAMLError("it has aliases")
        document = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if named_yaml:
            problem = getattr(error, "problem", error)
            raise InputError(f"{path} cannot be read as YAML ({problem}). Mend it, or save it as JSON.") from None
        return None
    # Lines of a text file may begin with a dash and not be YAML, which would lose what follows a colon or a hash.
    entries = [record for element in _elements(document) for record in wrappers.records(element)]
    return document if named_yaml or (all(map(wrappers.is_record, entries)) and " #" not in text) else None


def _elements(document: Any) -> list[Any]:
    one_conversation = isinstance(document, list) and document and all(map(_is_bare_turn, document))
    if isinstance(document, list) and not one_conversation:
        return document
    return [wrappers.with_prompts_named(document)]


def _is_bare_turn(value: Any) -> bool:
    return chats.is_turn(value) and not {"prompt", "question", "instruction"} & value.keys()


def _too_long(path: Path) -> InputError:
    return InputError(
        f"A record of {path} is over the limit of {MAX_RECORD_CHARACTERS:,} characters, or is never closed."
    )


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    """Less the Markdown fence around a file that was copied from a page."""
    fenced = None
    while line := file.readline(MAX_RECORD_CHARACTERS + 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise _too_long(path)
        line = line.lstrip("\ufeff").rstrip("\x1a").replace("\0", "")
        if fenced is None:
            fenced = bool(_FENCE.fullmatch(line))
        if not (fenced and _FENCE.fullmatch(line)):
            yield line


def _json(text: str) -> Any:
    text = text.strip().removesuffix(",")
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with suppress(ValueError, RecursionError):
        if re.search(r",\s*+[]}]\s*+(?:[],}]|$)", text):
            return json.loads(_STRING_OR_LAST_COMMA.sub(r"\1", text), strict=False)
    return Skip("invalid JSON")


def _text_line(line: str) -> Any:
    """A prompt; or a request or a list of messages, which some tools mix with them."""
    value = chats.parsed(line)
    is_conversation = isinstance(value, list) and value and all(map(chats.is_turn, value))
    return value if is_conversation or isinstance(value, dict) else line.strip()


class _Feed:
    """Text as the UTF-8 that ijson reads, with a count of what the current record has taken."""

    def __init__(self, file: TextIO, path: Path) -> None:
        file.seek(0)
        self._file, self._path, self.taken = file, path, 0

    def read(self, size: int) -> bytes:
        self.taken += len(text := self._file.read(size))
        if self.taken > MAX_RECORD_CHARACTERS:
            raise _too_long(self._path)
        # These marks come of joining files. A regular expression would take longer over them than the parser does.
        return f"\n{text}".replace("\n\ufeff", "\n ").replace("\x1a", " ").replace("\0", " ")[1:].encode()


def _json_stream(file: TextIO, path: Path, in_array: bool) -> Iterator[Any]:
    """The elements of an array, or values that simply follow each other."""
    import ijson

    found = 0
    try:
        prefix = "item" if in_array else _long_list(_Feed(file, path))
        feed = _Feed(file, path)
        for value in ijson.items(feed, prefix, multiple_values=True, use_float=True):
            found, feed.taken = found + 1, 0
            yield value
    except (ijson.JSONError, UnicodeError) as error:
        problem = str(error).removeprefix("b'").splitlines()[0].partition("error: ")[2].partition("\\n")[0].strip(". ")
        problem = "it is cut short" if "EOF" in problem else problem or "a broken escape"
        raise InputError(
            f"{path} is not valid JSON after record {found} ({problem}). Mend or export it again."
        ) from None


def _long_list(feed: _Feed) -> str:
    """Where the records are in an object that wraps too many to hold at once. For any other, the object itself."""
    import ijson

    for prefix, event, _ in ijson.parse(feed, multiple_values=True):
        key, _, inside = prefix.partition(".")
        if not prefix and event != "start_map" and event != "map_key":
            break
        wraps = key.lower() not in fields.CONVERSATION_KEYS and (event == "start_map" or key.lower() == "prompts")
        if feed.taken > min(_SMALL_BYTES, MAX_RECORD_CHARACTERS // 2) and inside == "item" and wraps:
            return str(prefix)
    return ""


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        columns = [name for name in file.schema_arrow.names if name != "openai_moderation"]
        for batch in file.iter_batches(batch_size=64, columns=columns):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Download it again.") from None
