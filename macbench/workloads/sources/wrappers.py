"""The records inside a value that wraps them: a list under some key, a frame's columns, or an article of SQuAD."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from macbench.workloads.sources import chats, fields
from macbench.workloads.sources.tables import LENGTH_KEYS

_LIST_KEYS = ("data", "prompts", "questions", "queries", "texts", "examples", "items", "records", "rows", "samples")
_MOST_DEPTH = 4


def is_record(value: Any) -> bool:
    if isinstance(value, dict):
        row = fields.opened(value)
        return bool(fields.prompt_key(row) or row.keys() & {"paragraphs", *fields.CONTEXT_KEYS, *LENGTH_KEYS})
    return isinstance(value, str) or (isinstance(value, list) and any(map(chats.is_turn, value)))


def with_prompts_named(document: Any) -> Any:
    """A whole file whose only list of sentences has a name of its author's own. In a record, that might be anything."""
    if not isinstance(document, dict) or is_record(document) or _inside(document):
        return document
    lists = [field for field in document.values() if isinstance(field, list) and field and all(map(_is_prose, field))]
    return document | {"prompts": lists[0]} if len(lists) == 1 else document


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and (" " in value or not value.isascii())


def records(value: Any, depth: int = 0) -> Iterator[Any]:
    inner = _inside(value) if isinstance(value, dict) and depth < _MOST_DEPTH else None
    if inner is None:
        return iter([value])
    return chain.from_iterable(records(entry, depth + 1) for entry in inner)


def _inside(value: dict[str, Any]) -> list[Any] | None:
    row = {str(key).strip().lower(): field for key, field in value.items()}
    if isinstance(row.get("paragraphs"), list):
        paragraphs = [entry for entry in row["paragraphs"] if isinstance(entry, dict)]
        pairs = [(paragraph, entry) for paragraph in paragraphs for entry in paragraph.get("qas") or []]
        return [{"context": paragraph.get("context")} | entry for paragraph, entry in pairs if isinstance(entry, dict)]
    if isinstance(row.get("columns"), list) and isinstance(row.get("data"), list):  # pandas' "split"
        names = list(map(str, row["columns"]))
        return [dict(zip(names, cells, strict=False)) for cells in row["data"] if isinstance(cells, list)]
    if key := fields.prompt_key(row):
        return _by_column(row, key)
    lists = {key: field for key, field in row.items() if isinstance(field, list) and field and is_record(field[0])}
    named = [field for key, field in lists.items() if key in _LIST_KEYS]
    if is_record(value) and not named:
        return None
    structured = [field for field in lists.values() if not isinstance(field[0], str)]
    if chosen := named or structured or (list(lists.values()) if len(row) == 1 else []):
        return [_under(row, entry) for entry in chain.from_iterable(chosen)]
    # Records under their ids, which is also pandas' "index".
    keyed = row and all(isinstance(field, dict) for field in row.values())
    return list(value.values()) if keyed else None


def _under(wrapper: dict[str, Any], entry: Any) -> Any:
    """An entry with the system text, context and tools that its wrapper gives to all."""
    shared = {key: wrapper[key] for key in ("system", "system_prompt", "tools", *fields.PASSAGE_KEYS) if key in wrapper}
    if isinstance(entry, str):
        return shared | {"prompt": entry}
    return shared | entry if isinstance(entry, dict) else entry


def _by_column(row: dict[str, Any], key: str) -> list[Any] | None:
    """The rows of columns, each a list or, as pandas writes them, a mapping from the index."""
    column = row[key]
    if isinstance(column, dict) and column and not column.keys() & {"text", "parts", "role"}:
        indexed = {name: field for name, field in row.items() if isinstance(field, dict)}
        return [{name: field.get(index) for name, field in indexed.items()} for index in column]
    if not isinstance(column, list) or not column or any(map(chats.is_turn, column)):
        return None
    objects = [entry for entry in column if isinstance(entry, dict)]
    if any(is_record(entry) and (key == "prompts" or "type" not in entry) for entry in objects):
        return [_under(row, entry) for entry in column]
    # Strings under these names are the turns of one conversation, and objects are the parts of one message.
    one_record = isinstance(column[0], str) and key in ("turns", *fields.CONVERSATION_KEYS)
    if one_record or objects:
        return None
    columns = {name: field for name, field in row.items() if isinstance(field, list) and len(field) == len(column)}
    shared = {name: field for name, field in row.items() if name not in columns}
    return [shared | dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
