"""Imported before MLX. Its Linux wheel bundles a BLAS that reads prompts some 15 times slower than OpenBLAS."""

import ctypes
import sys


def _load() -> bool:
    try:
        return sys.platform == "linux" and "mlx.core" not in sys.modules and bool(ctypes.CDLL(NAME, ctypes.RTLD_GLOBAL))
    except OSError:
        return False


NAME = "libopenblas.so.0"
LOADED = _load()
