"""A seeded sample of a data set, drawn in one pass and in bounded memory."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random

from macbench.base import units
from macbench.base.errors import InputError
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.plan import Point
from macbench.models.stores import hub
from macbench.settings.yamlfile import suggestion
from macbench.workloads.sources import chats, rows
from macbench.workloads.sources.items import Item, Skip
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
_HUB_FILE = re.compile(
    r"(?:hf://|https://huggingface\.co/)?(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([\w.-]+)|/(?:blob|resolve)/([\w.-]+))?[/:](.+\.\w+)"
)


@dataclass
class Draw:
    items: list[Item]
    finding: Finding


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
    return point.dataset


def _path(name: str) -> tuple[Path, str]:
    if os.path.isfile(path := Path(name).expanduser()):
        return path, path.name
    match = (
        None if name.startswith((".", "~", "/")) or os.path.isdir(name.partition("/")[0]) else _HUB_FILE.fullmatch(name)
    )
    if not match:
        raise InputError(
            f"There is no file {name}. Give a file's path, or hf://owner/name/file for one on Hugging Face."
        )
    path = hub.download(match[1], match[4], match[2] or match[3], "dataset")
    return path, f"{match[1]}@{path.parents[match[4].count('/')].name[:10]}/{match[4]}"


def sample(name: str, task: str | None, size: int, seed: int) -> Draw:
    path, shown = _path(name)
    layout = layouts.LAYOUTS.get(task, layouts.custom) if task else chats.prompt
    random, usable, skipped = Random(seed), 0, Counter[str]()
    kept: list[Item] = []
    for row in rows.read(path):
        try:
            if isinstance(row, Skip):
                raise row
            item = layout(row, path.parent)
        except Skip as reason:
            skipped[str(reason)] += 1
            continue
        usable += 1
        if len(kept) < size:
            kept.append(item)
        elif (place := random.randrange(usable)) < size:
            kept[place] = item
    reasons = "; ".join(f"{amount:,} with {reason}" for reason, amount in skipped.most_common())
    if not kept:
        raise InputError(
            f"{path} has no usable record ({reasons or 'it is empty'}). The page on workloads lists the layouts."
        )
    random.shuffle(kept)
    message = f"{shown} has {units.plural(usable, 'usable record')}."
    if skipped:
        return Draw(kept, codes.RECORDS_SKIPPED.of(f"{message} Skipped {skipped.total():,}: {reasons}."))
    return Draw(kept, codes.DATASET.of(message))
