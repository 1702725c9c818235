"""What an engine says of a model. It is asked in a child process, since engines abort and hold memory."""

import contextlib
import subprocess
import sys
from pathlib import Path

import msgspec

from macbench.base.children import Child
from macbench.models.memo import remembered
from macbench.models.sizes import CacheSizes, WeightSizes

_PATIENCE_S = 120


class Anatomy(msgspec.Struct, kw_only=True):
    weights: WeightSizes | None = None
    cache: CacheSizes | None = None
    kv_refusal: str | None = None  # why its cache cannot be quantized
    rewinds_within: int | None = None  # the length up to which its cache can drop tokens, if there is a limit
    error: str | None = None  # why the engine cannot load it


def ask(path: Path, remote_code: bool = False) -> Anatomy:
    """Empty where the engine is missing or gives no answer."""
    import importlib.metadata

    module, package = ("llama_cpp", "llama-cpp-python") if path.is_file() else ("mlx", "mlx-lm")
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", str(path), *(["trust"] if remote_code else [])]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, subprocess.TimeoutExpired, msgspec.DecodeError):
        return remembered(Anatomy, path, lambda: _run(command), importlib.metadata.version(package), remote_code)
    return Anatomy()


def _run(command: list[str]) -> Anatomy:
    child = Child(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        said = child.process.communicate(timeout=_PATIENCE_S)[0]
    finally:
        child.stop()
    return msgspec.json.decode(said.strip().rpartition(b"\n")[2], type=Anatomy)


def answer(anatomy: Anatomy) -> None:
    """The child's last line, after whatever the engine has printed."""
    print(f"\n{msgspec.json.encode(anatomy).decode()}", flush=True)
