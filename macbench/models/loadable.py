"""Whether llama.cpp can load a GGUF. Many of Ollama's have a layout of their own, and only the engine can tell."""

import functools
import subprocess
import sys
from pathlib import Path

from macbench.base.errors import RunError
from macbench.models import llama

_PATIENCE_S = 120


@functools.cache
def by_llama_cpp(path: Path) -> bool:
    """Tried in a process of its own, since the engine may abort. No weight is read."""
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    try:
        return subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        raise RunError(f"llama.cpp did not finish opening {path}. Check the disk that holds it.") from None


if __name__ == "__main__":
    llama.load_model(Path(sys.argv[1]), n_gpu_layers=0, no_alloc=True, load_mode=llama.library().LLAMA_LOAD_MODE_NONE)
