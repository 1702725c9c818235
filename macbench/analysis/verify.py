"""Checks a run against its own hashes and figures."""

import hashlib
import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from macbench import store
from macbench.analysis.run import Analysis
from macbench.summary import Summary


class Verification(Struct):
    ok: bool
    files: int
    figures: int
    mismatches: list[str]
    lacks: list[str]  # what a publishable result would also have


def verify(analysis: Analysis) -> Verification:
    folder = analysis.stored.path
    found, mismatches = store.hashes(folder), []
    recorded, stored = _read(folder / store.MANIFEST), _read(folder / "summary.json")
    if recorded is None:
        mismatches.append(
            f"{store.MANIFEST} is missing or unreadable; a run that was killed has none until it is resumed"
        )
    else:
        if "README.md" in recorded and (readme := folder / "README.md").is_file():  # an archive's, which quotes figures
            found["README.md"] = hashlib.sha256(readme.read_bytes()).hexdigest()
        changed = sorted(name for name in found | recorded if recorded.get(name) != found.get(name))
        mismatches += [
            f"{n} {'is missing' if n not in found else 'has changed' if n in recorded else 'was added'}"
            for n in changed
        ]
    figures: list[str | None] = []
    if stored is not None:
        derived = json.loads(msgspec.json.encode(analysis.summary))
        same_release = analysis.summary.versions.get("macbench") == importlib.metadata.version("macbench")
        figures = list(_compare("summary.json: ", stored | {"run_dir": derived["run_dir"]}, derived, same_release))
    elif (folder / "summary.json").exists():
        mismatches.append("summary.json is not valid JSON; `macbench report` rebuilds it once it is deleted")
    mismatches += filter(None, figures)
    return Verification(not mismatches, len(found), len(figures), mismatches, list(_lacks(analysis.summary)))


def _read(path: Path) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, ValueError, RecursionError):
        return None


def _compare(place: str, stored: Any, derived: Any, exact: bool) -> Iterator[str | None]:
    """One entry for each stored value: None if it is right. Keys that a later release added are not required."""
    if isinstance(stored, dict) and isinstance(derived, dict):
        yield from (
            f"{place}{'' if place.endswith(' ') else '.'}{key} is missing"
            for key in derived
            if exact and key not in stored
        )
        # Sentences may be reworded by a later release, and are not figures.
        for key, value in ((key, value) for key, value in stored.items() if key not in ("answer", "message") or exact):
            yield from _compare(
                f"{place}{'' if place.endswith(' ') else '.'}{key}", value, derived.get(key, "absent"), exact
            )
    elif isinstance(stored, list) and isinstance(derived, list) and len(stored) == len(derived):
        for index, (value, other) in enumerate(zip(stored, derived, strict=True)):
            yield from _compare(f"{place}[{index}]", value, other, exact)
    else:
        same = stored == derived and isinstance(stored, bool) == isinstance(derived, bool)
        yield None if same else f"{place} is {stored!r:.60}, but the logs give {derived!r:.60}"


def _lacks(summary: Summary) -> Iterator[str]:
    if not summary.valid:
        yield "a complete run with every point valid"
    if summary.kind != "soak" and any(len(point.trials) < 3 for point in summary.points):
        yield "three trials of each point (--trials 3)"
    if not summary.conditions.get("thermal_start") or summary.machine.stand_in:
        yield "a known thermal state (run it on a Mac)"
    if summary.conditions.get("supply") != "mains":
        yield "a record of mains power throughout"
    if not all(target.weights for target in summary.targets):
        yield "a pinned model: a server's weights cannot be hashed (let macbench launch it with --backend)"
    if str(summary.conditions.get("power_source")).startswith("custom"):
        yield "one of Apple's own power sources"
