"""Answers about a model that take seconds to find, kept until its files change."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from macbench.base import paths
from macbench.base.errors import RunError
from macbench.core import store
from macbench.models import tensors
from macbench.models.stores.files import gguf_files

Answer = TypeVar("Answer", bound=msgspec.Struct)
_VERSION = 2  # raise when an answer would change


def weight_files(path: Path) -> list[Path]:
    return gguf_files(path) if path.is_file() else tensors.weight_files(path)


def stamp(files: list[Path]) -> list[tuple[str, int, int]]:
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]


def remembered(kind: type[Answer], path: Path, find: Callable[[], Answer], *conditions: object) -> Answer:
    files = [*weight_files(path), path / "config.json"]
    key = hashlib.sha256(repr((kind.__name__, stamp(files), conditions)).encode()).hexdigest()[:32]
    memo = paths.cache_dir() / f"described-{_VERSION}" / f"{key}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(memo.read_bytes(), type=kind)
    answer = find()
    with contextlib.suppress(OSError, RunError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        store.write_json(memo, answer)
    return answer
