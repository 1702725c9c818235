"""Whether a run folder is as the run left it."""

import hashlib
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from macbench.base.errors import InputError
from macbench.core import store

Change = Literal["is missing", "has changed", "was added"]
REOPENED = ".resumed"  # there from when a run is resumed until its new trials are hashed
# Patterns, since a plain name would not match a link to nothing.
_OWN_NAMES = ("*.json", "*.md", ".*", "trials*", "trials/*", "trials/*/*")


def read_object(path: Path) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, ValueError, RecursionError):
        return None


def seal(folder: Path) -> None:
    """Hash what is new. A hash once taken stands, so that a changed log can never pass for the original."""
    store.write_json(folder / store.MANIFEST, store.hashes(folder) | (read_object(folder / store.MANIFEST) or {}))
    (folder / REOPENED).unlink(missing_ok=True)


def changes(folder: Path) -> dict[str, Change] | None:
    """By file, how the folder differs from its hashes. None if it has none."""
    found, recorded = store.hashes(folder), read_object(folder / store.MANIFEST)
    if recorded is None:
        return None
    if "README.md" in recorded and (readme := folder / "README.md").is_file():  # an archive's, which quotes figures
        found["README.md"] = hashlib.sha256(readme.read_bytes()).hexdigest()
    differing: dict[str, Change] = {}
    for name in sorted(found | recorded):
        if name not in found:
            differing[name] = "is missing"
        elif recorded.get(name) != found[name]:
            differing[name] = "has changed" if name in recorded else "was added"
    return differing


def refuse_links(folder: Path) -> None:
    """A folder may come from someone else, and a link in it could name any file of this user's."""
    for path in (path for pattern in _OWN_NAMES for path in folder.glob(pattern)):
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            raise InputError(
                f"{path.relative_to(folder)} in {folder.name} is a link that leads out of the folder, "
                "which no run makes. Delete it, or put the real thing in its place."
            )
