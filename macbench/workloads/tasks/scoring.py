"""Scores from 0 to 1. The first key of each scorer is its headline."""

import contextlib
import difflib
import re
import string
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from macbench.workloads.sources.items import Item

if TYPE_CHECKING:
    import sqlite3

Scores = dict[str, float]
NO_ANSWER = "unanswerable"
SQL_TIME_LIMIT_S = 5.0
_SQL_MAX_ROWS = 100_000
_ECHO_WORDS = 24
# From its first word to a semicolon or a blank line.
_QUERY = re.compile(r"(?is)\b(?:select|with\s+(?:recursive\s+)?\w+\s*(?:\(.*?\)\s*)?as)\b(?:'[^']*'|(?!\n\n)[^;])*")


def score(item: Item, answer: str) -> Scores:
    assert item.scorer
    # MRCR's own rule is that reasoning ahead of the prefix scores nothing.
    visible = answer if item.scorer == "mrcr" else re.sub(r"(?s)^.*</think>|<think>.*$", "", answer)
    return SCORERS[item.scorer](item, visible)


def _choice(item: Item, answer: str) -> Scores:
    text = answer.replace("*", "").strip()
    listed = set(re.findall(r"(?m)^\(?([A-J])[.)] ", text))
    # A and I are words too, so they count only when no word follows.
    letter = r"\(?([B-HJ]\b|[AI](?=[.,:)]|\s*$|\n| - | because| is\b))"
    stated = re.search(rf"(?i:(?:answer|option|choice)(?: is)?):?\s*{letter}", text)
    # A reply that lists several options has chosen none.
    opening = re.match(letter, text) if len(listed) < 2 else None
    picked = stated or opening
    return {"accuracy": float(bool(picked and picked[1] in item.references))}


def _normal_words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return [word for word in bare.split() if word not in ("a", "an", "the")]


def _qa(item: Item, answer: str) -> Scores:
    said = _normal_words(answer.strip().partition("\n")[0])

    def f1(wanted: list[str]) -> float:
        common = (Counter(said) & Counter(wanted)).total()
        return 2 * common / (len(said) + len(wanted)) if common else 0.0

    references = [_normal_words(reference) for reference in item.references]
    return {"exact_match": float(bool(said) and said in references), "f1": max(map(f1, references))}


def _rouge(item: Item, answer: str) -> Scores:
    from rouge_score.rouge_scorer import RougeScorer

    scores = RougeScorer(["rougeL", "rouge1", "rouge2"], use_stemmer=True).score_multi(item.references, answer)
    return {name.lower(): float(value.fmeasure) for name, value in scores.items()}


def open_database(key: str) -> "sqlite3.Connection":
    """A database file, or one made in memory by a script. Either way it can then only be read."""
    import sqlite3

    reading = sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE
    if key.startswith("CREATE"):
        database = sqlite3.connect(":memory:")
        database.executescript(key)
    else:
        database = sqlite3.connect(f"{Path(key).absolute().as_uri()}?mode=ro&immutable=1", uri=True)
    database.text_factory = lambda data: data.decode(errors="replace")
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 2**20)
    database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY)
    return database


def run_query(key: str, query: str) -> list[tuple[Any, ...]] | None:
    import sqlite3

    with contextlib.suppress(sqlite3.Error, ValueError), contextlib.closing(open_database(key)) as database:
        deadline = time.monotonic() + SQL_TIME_LIMIT_S
        database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        cursor = database.execute(query)
        return cursor.fetchmany(_SQL_MAX_ROWS) if cursor.description else None
    return None


def _sql(item: Item, answer: str) -> Scores:
    fenced = re.search(r"(?s)```(?:\w+\n)?(.*?)(?:```|$)", answer)
    query = _QUERY.search(fenced[1] if fenced else answer)
    got, wanted = run_query(item.key, query[0]) if query else None, run_query(item.key, item.references[0])
    if got is None or wanted is None:
        return {"execution_match": 0.0}
    ordered = "order by" in item.references[0].lower()
    return {"execution_match": float(got == wanted if ordered else Counter(got) == Counter(wanted))}


def _without_echo(item: Item, answer: str) -> str:
    """Copying out the context would otherwise contain every needle."""
    prompt = " ".join(item.messages[-1].content.split())
    words = re.findall(r"\s*\S+", answer)
    bare, echoed = [word.strip() for word in words], set[int]()
    for start in range(len(words) - _ECHO_WORDS + 1):
        if " ".join(bare[start : start + _ECHO_WORDS]) in prompt:
            echoed.update(range(start, start + _ECHO_WORDS))
    return "".join(word for index, word in enumerate(words) if index not in echoed)


def _match(reference: str, answer: str) -> float:
    """RULER v2's rule: a substring hit, or else one minus the word error rate."""
    if reference.lower() in answer.lower():
        return 1.0
    wanted, said = reference.lower().split(), answer.lower().split()
    row = list(range(len(wanted) + 1))
    for i, word in enumerate(said, 1):
        previous, row = row, [i]
        for j, target in enumerate(wanted, 1):
            row.append(min(previous[j] + 1, row[j - 1] + 1, previous[j - 1] + (word != target)))
    return max(1 - row[-1] / max(len(wanted), 1), 0.0)


def _all(item: Item, answer: str) -> Scores:
    own = _without_echo(item, answer)
    return {"match": sum(_match(reference, own) for reference in item.references) / len(item.references)}


def _part(item: Item, answer: str) -> Scores:
    own = re.sub(r"(?s)Document \d+:\n.*?(?:\n\n|$)", "", _without_echo(item, answer))
    return {"match": max(_match(reference, own) for reference in item.references)}


def _two_steps(item: Item, answer: str) -> Scores:
    return _all(item, _without_echo(item, answer).strip().rpartition("\n\n")[2])


def _longbench(item: Item, answer: str) -> Scores:
    text = answer.replace("*", "")
    picked = re.search(r"The correct answer is \(([A-D])\)", text) or re.search(r"The correct answer is ([A-D])", text)
    return {"accuracy": float(bool(picked and picked[1] in item.references))}


def _mrcr(item: Item, answer: str) -> Scores:
    said, wanted = answer.strip(), item.references[0].strip()
    if not said.startswith(item.key):
        return {"similarity": 0.0}
    return {
        "similarity": difflib.SequenceMatcher(None, said.removeprefix(item.key), wanted.removeprefix(item.key)).ratio()
    }


SCORERS: dict[str, Callable[[Item, str], Scores]] = {
    "choice": _choice,
    "qa": _qa,
    "rouge": _rouge,
    "sql": _sql,
    "all": _all,
    "part": _part,
    "2steps": _two_steps,
    "longbench": _longbench,
    "mrcr": _mrcr,
}
