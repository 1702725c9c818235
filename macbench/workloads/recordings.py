"""What --replay reads: agentperf's manifests and traces, logs of request bodies, and traces of times and lengths."""

import json
import math
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from macbench.base import units
from macbench.base.errors import InputError
from macbench.base.text import open_text
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.workloads import datasets
from macbench.workloads.sources import chats, fields, rows
from macbench.workloads.sources.fields import Row
from macbench.workloads.sources.items import Arrival, Item, Skip
from macbench.workloads.sources.tables import LENGTH_KEYS

MOST_REQUESTS = 20_000
MOST_BYTES = 2**28
_RECORDED_KEYS = ("max_output_tokens", "target_output_tokens", "recorded_completion_tokens")
_OUTPUT_KEYS = ("output_length", "generatedtokens", "response tokens", "completion_tokens", "output_tokens")
_CAP_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_LONGEST_CAP = 1024  # agents send caps of tens of thousands, which say nothing of the answer
_CHECKED = 12  # requests, spread over the file, that are searched for unsent text
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048, 4096)


def read(name: str, most: int | None = None) -> datasets.Draw:
    """The first `most` requests, in order."""
    most = min(most or MOST_REQUESTS, MOST_REQUESTS)
    with ExitStack() as stack:
        files, shown = _files(name, stack)
        skipped = Counter[str]()
        records = list(islice(_records(files, skipped), most + 1))
        findings = [finding for path in files for finding in datasets.encoding(path, shown)]
    items = [item for _, item in records]
    census = datasets.census(Path(shown), shown, len(items[:most]), skipped)
    if skipped:
        findings.append(census)
    if any(bool(item.arrival) != bool(items[0].arrival) for item in items):
        raise InputError(f"{shown} mixes requests with entries that have only lengths. Split it in two.")
    if items[0].arrival:
        items = _from_zero(items[:most])
    else:
        findings += [
            *_settle_lengths(records, shown),
            *datasets.unsent(records[: most : len(records) // _CHECKED + 1], shown),
        ]
    amount = units.plural(len(items[:most]), "request")
    note = codes.DATASET.of(
        f"{shown} is cut to its first {amount}." if len(records) > most else f"{shown} has {amount}."
    )
    return datasets.Draw(items[:most], [note, *findings])


def _files(name: str, stack: ExitStack) -> tuple[list[Path], str]:
    """The files of requests that `name` stands for. WHEEL:NAME or FOLDER:NAME picks one replay of several."""
    path, wanted = Path(name).expanduser(), ""
    for mark in (":", ".whl/"):
        before, found, after = name.rpartition(mark)
        holder = Path(before + mark[:-1]).expanduser()
        if found and before and not path.exists() and holder.exists():
            path, wanted = holder, after
    if path.is_file() and zipfile.is_zipfile(path):
        path = _unpacked(path, Path(stack.enter_context(tempfile.TemporaryDirectory())))
    if path.is_dir():
        path = _choose(path, wanted, name)
    elif not path.is_file():
        raise InputError(f"There is no file {name}. Give --replay a file of requests, a manifest or a folder.")
    elif not _tasks(path):
        return [path], path.name
    traces = [(path.parent / str(task["trace"])).resolve() for task in _tasks(path)]
    if strays := [trace for trace in traces if not (trace.is_file() and trace.is_relative_to(path.parent.resolve()))]:
        raise InputError(f"{path.name} names {strays[0].name}, which is not in its folder. Copy the whole replay.")
    return traces, path.resolve().parent.name


def _unpacked(archive: Path, folder: Path) -> Path:
    try:
        with zipfile.ZipFile(archive) as file:
            members = [member for member in file.infolist() if member.filename.endswith((".json", ".jsonl"))]
            if sum(member.file_size for member in members) > MOST_BYTES:
                raise InputError(f"{archive} unpacks to over {MOST_BYTES // 2**20} MiB. Unpack it and name one file.")
            file.extractall(folder / archive.stem, members)
    except (zipfile.BadZipFile, OSError, RuntimeError) as error:
        raise InputError(f"Cannot unpack {archive} ({error}). Download it again.") from None
    return folder


def _choose(folder: Path, wanted: str, name: str) -> Path:
    """The manifest that was named, or else the one with the most tasks, as agentperf's own default is."""
    manifests = [path for path in sorted(folder.rglob("manifest*.json")) if _tasks(path)]
    matching = [path for path in manifests if wanted in path.relative_to(folder).as_posix()]
    if not matching:
        held = ", ".join(dict.fromkeys(path.parent.name for path in manifests))
        advice = f"It holds {held}." if held else "Name a manifest, or a file of requests."
        raise InputError(f"There is no such replay in {name}. {advice}")
    return max(matching, key=lambda path: len(_tasks(path)))


def _tasks(path: Path) -> list[dict[str, Any]]:
    """None unless the file is a manifest."""
    with open_text(path) as file:
        manifest = chats.parsed(file.read(2**22))
    tasks = manifest.get("tasks") if isinstance(manifest, dict) else None
    return [task for task in tasks if isinstance(task, dict) and "trace" in task] if isinstance(tasks, list) else []


def _records(files: list[Path], skipped: Counter[str]) -> Iterator[tuple[Row, Item]]:
    size = 0
    for number, row in enumerate((row for path in files for row in rows.read(path)), 1):
        try:
            if isinstance(row, Skip):
                raise row
            item = _turn(row) if fields.prompt_key(row) or not row.keys() & set(LENGTH_KEYS) else _entry(row)
        except Skip as reason:
            skipped[str(reason)] += 1
            continue
        item.record = number
        if (size := size + item.size_bytes) > MOST_BYTES:
            raise InputError(f"The requests hold over {MOST_BYTES // 2**20} MiB. Play fewer with --requests.")
        # What the recorder noted beside a request is no part of it.
        yield {key: value for key, value in row.items() if not key.startswith(("recorded_", "source"))}, item


def _count(row: Any, keys: tuple[str, ...]) -> int:
    for key in keys if isinstance(row, dict) else ():
        try:
            if 1 <= (value := float(str(row.get(key)).replace(",", ""))) < 2**31:
                return round(value)
        except ValueError:
            continue
    return 0


def _turn(row: Row) -> Item:
    item = fields.item(row, merge=False)
    response = chats.parsed(row.get("response"))
    usage = row.get("usage") or (response.get("usage") if isinstance(response, dict) else None)
    # In a request to the Responses API, the first of agentperf's names is only a cap.
    recorded = _count(row, _RECORDED_KEYS) if "messages" in row else 0
    item.max_tokens = _count(usage, _OUTPUT_KEYS) or recorded or _count(row, _OUTPUT_KEYS)
    item.recorded_tokens = _count(row, ("recorded_prompt_tokens",))
    return item


def _settle_lengths(records: list[tuple[Row, Item]], shown: str) -> Iterator[Finding]:
    """A log of requests alone has each answer in the next request's history."""
    guessed = 0
    for index, (row, item) in enumerate(records):
        cap = _count(row, _CAP_KEYS)
        if not item.max_tokens and 0 < cap <= _LONGEST_CAP:
            item.max_tokens = cap
        if not item.max_tokens:
            later = [message for _, after in records[index + 1 : index + 2] for message in after.messages]
            answers = [message for message in later[len(item.messages) - 1 :] if message.role == "assistant"]
            item.max_tokens = math.ceil(len(answers[0].text.encode()) / 4) if answers else 128
            guessed += 1
    if guessed:
        yield codes.DATASET.of(
            f"{shown} records no answer length for {units.plural(guessed, 'request')}. Each takes that of the "
            "answer in the next request's history, or else 128 tokens."
        )


def _entry(row: Row) -> Item:
    prompt_tokens, output_tokens = _count(row, LENGTH_KEYS), _count(row, _OUTPUT_KEYS)
    if not prompt_tokens or not output_tokens:
        raise Skip("a length that is missing or zero")
    stamp = str(row.get("timestamp")).strip()
    try:
        # Mooncake counts milliseconds.
        at_s = float(stamp) / (1000 if "input_length" in row else 1)
    except ValueError:
        try:
            at_s = datetime.fromisoformat(stamp).timestamp()
        except (ValueError, OverflowError, OSError):
            at_s = math.nan
    if not math.isfinite(at_s):
        raise Skip("a timestamp that is neither a number nor an ISO date")
    ids = chats.parsed(row.get("hash_ids"))
    blocks = [json.dumps(block, default=str) for block in ids] if isinstance(ids, list) else []
    fitting = (size for size in _BLOCK_SIZES if math.ceil(prompt_tokens / size) == len(blocks))
    arrival = Arrival(at_s, blocks, next(fitting, _BLOCK_SIZES[0]))
    return Item(messages=[], max_tokens=output_tokens, recorded_tokens=prompt_tokens, arrival=arrival)


def _from_zero(items: list[Item]) -> list[Item]:
    """In order of time, from the first, with the block size that the entry of most blocks implies."""
    arrivals = [item.arrival for item in items if item.arrival]
    start, size = min(a.at_s for a in arrivals), max(arrivals, key=lambda arrival: len(arrival.blocks)).block_tokens
    timed = sorted(zip(arrivals, items, strict=True), key=lambda pair: pair[0].at_s)
    return [msgspec.structs.replace(item, arrival=Arrival(a.at_s - start, a.blocks, size)) for a, item in timed]
