"""A seeded sample of a data set, drawn in one pass and in bounded memory."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from macbench.base import units
from macbench.base.errors import InputError
from macbench.base.text import not_unicode, printable
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.plan import Point
from macbench.models.stores import hub
from macbench.settings.yamlfile import suggestion
from macbench.workloads.sources import fields, rows
from macbench.workloads.sources.fields import Row
from macbench.workloads.sources.items import Item, Skip
from macbench.workloads.sources.tables import LENGTH_KEYS
from macbench.workloads.tasks import layouts
from macbench.workloads.tasks.quizzes import QUIZZES
from macbench.workloads.tasks.ruler import SUBTASKS

TASKS = {
    "mmlu": "Multiple choice",
    "qa": "Questions on a passage: exact match and F1",
    "summarization": "Summaries: ROUGE",
    "sql": "Text to SQL: execution match",
    "ruler": f"Long context, RULER-style; ruler:NAME for one of {', '.join(SUBTASKS)}",
    "longbench": "LongBench v2 records, from --dataset",
    "mrcr": "MRCR records, from --dataset",
}
_NAMES = [*TASKS, *(f"ruler:{name}" for name in SUBTASKS)]
_UNSENT_SHARE = 0.1
_HUB_FILE = re.compile(
    r"(?:hf://|https://huggingface\.co/)?(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([\w.-]+)|/(?:blob|resolve)/([\w.-]+))?[/:](.+\.\w+)"
)


@dataclass
class Draw:
    items: list[Item]
    findings: list[Finding]


def file_of(point: Point) -> str | None:
    """The file that a point's prompts come from, if they are not generated."""
    if point.task and point.task not in _NAMES:
        if not re.search(r"[./]", point.task):
            raise InputError(f"There is no task {point.task}. {suggestion(point.task, _NAMES)}")
        return point.task
    if point.is_ruler:
        return None
    if point.task and not point.dataset and point.task not in QUIZZES:
        raise InputError(f"The task {point.task} has no offline set. Give its records with --dataset.")
    return point.dataset or point.replay


def check(name: str) -> re.Match[str] | None:
    """Refuse a name that is neither a file nor one on Hugging Face. Of the second kind, give its parts."""
    if os.path.isfile(os.path.expanduser(name)):
        return None
    is_path = name.startswith((".", "~", "/")) or os.path.isdir(name.partition("/")[0])
    if is_path or not (match := _HUB_FILE.fullmatch(name)):
        raise InputError(
            f"There is no file {name}. Give a file's path, or hf://owner/name/file for one on Hugging Face."
        )
    return match


def locate(name: str) -> tuple[Path, str]:
    if not (match := check(name)):
        return Path(name).expanduser(), Path(name).name
    path = hub.download(match[1], match[4], match[2] or match[3], "dataset")
    return path, f"{match[1]}@{path.parents[match[4].count('/')].name[:10]}/{match[4]}"


def sample(name: str, task: str | None, size: int, seed: int) -> Draw:
    path, shown = locate(name)
    layout = layouts.LAYOUTS.get(task, layouts.custom) if task else _prompt
    random, usable, skipped = Random(seed), 0, Counter[str]()
    kept: list[tuple[Row, Item]] = []
    for row in rows.read(path):
        try:
            if isinstance(row, Skip):
                raise row
            item = layout(row, path.parent)
        except Skip as reason:
            skipped[str(reason)] += 1
            continue
        usable += 1
        item.record = usable + skipped.total()
        if len(kept) < size:
            kept.append((row, item))
        elif (place := random.randrange(usable)) < size:
            kept[place] = row, item
    findings = [census(path, shown, usable, skipped), *encoding(path, shown)]
    if task not in layouts.LAYOUTS:
        findings += unsent(kept, shown)
    random.shuffle(kept)
    return Draw([item for _, item in kept], findings)


def _prompt(row: Row, folder: Path) -> Item:
    if row.keys() & set(LENGTH_KEYS) and not fields.prompt_key(row):
        raise InputError("That file is a trace of times and lengths, with no text. Play it with --replay.")
    return fields.item(row)


def census(path: Path, shown: str, usable: int, skipped: Counter[str]) -> Finding:
    reasons = "; ".join(f"{amount:,} with {reason}" for reason, amount in skipped.most_common())
    if not usable:
        raise InputError(
            f"{path} has no usable record ({reasons or 'it is empty'}). The page on workloads lists the layouts."
        )
    message = f"{shown} has {units.plural(usable, 'usable record')}."
    if skipped:
        return codes.RECORDS_SKIPPED.of(f"{message} Skipped {skipped.total():,}: {reasons}.")
    return codes.DATASET.of(message)


def encoding(path: Path, shown: str) -> Iterator[Finding]:
    if not rows.is_parquet(path) and (passage := not_unicode(path)):
        yield codes.NOT_UNICODE.of(f'{shown} is not Unicode, and was read as Windows-1252: "{passage}".')


def unsent(records: list[tuple[Row, Item]], shown: str) -> Iterator[Finding]:
    total, left_out = 0, Counter[str]()
    for row, item in records:
        sent, by_field = fields.coverage(row, item)
        total += sent + by_field.total()
        left_out += by_field
    if left_out.total() > _UNSENT_SHARE * total:
        named = ", ".join(f"`{printable(key)[:40]}`" for key, _ in left_out.most_common(3))
        yield codes.TEXT_UNSENT.of(f"{left_out.total() / total:.0%} of the text in {shown} is not sent: {named}.")
