"""A program that prints how fast this machine reads memory (GB/s) and multiplies matrices (TFLOPS).

    python -m macbench.telemetry.ceiling_probe metal|cpu BYTES

Each figure is the best of many short passes, since whatever else runs can only slow one down.
"""

import math
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_ROW = 4096


def _best_s(work: Callable[[], object], seconds: float) -> float:
    best, passes, deadline = math.inf, 0, time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or passes < 3:
        work()
        best, passes = min(best, time.perf_counter() - start), passes + 1
    return best


def with_mlx(size_bytes: int, side: int = _ROW, seconds: float = 0.7) -> tuple[float, float]:
    """The two things that an engine does: a vector through a large matrix, and a matrix through another."""
    import mlx.core as mx

    square = mx.random.normal((side, side)).astype(mx.float16)
    weights = mx.tile(square, (max(size_bytes // square.nbytes, 1), 1))
    vectors = [square[row : row + 1] for row in range(4)]
    mx.eval(square, weights, vectors)
    # Several products a pass, so that the wait for the GPU's answer is small beside them.
    read_s = _best_s(lambda: mx.eval([vector @ weights.T for vector in vectors]), seconds) / len(vectors)
    product_s = _best_s(lambda: mx.eval(square @ square.T), seconds)
    return weights.nbytes / read_s / 1e9, 2 * side**3 / product_s / 1e12


def with_numpy(size_bytes: int, cores: int, side: int = 768, seconds: float = 0.4) -> tuple[float, float]:
    """A thread on each core, with more pieces than threads so that slow cores do not hold the fast ones up."""
    import numpy as np

    pieces = 4 * cores
    with ThreadPoolExecutor(cores) as pool:
        arrays = list(pool.map(lambda _: np.ones(size_bytes // pieces // 4, np.float32), range(pieces)))
        read_s = _best_s(lambda: list(pool.map(np.dot, arrays, arrays)), seconds)
        squares = [np.ones((side, side), np.float32)] * pieces
        product_s = _best_s(lambda: list(pool.map(np.matmul, squares, squares)), seconds)
    return sum(array.nbytes for array in arrays) / read_s / 1e9, pieces * 2 * side**3 / product_s / 1e12


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


if __name__ == "__main__":
    size = int(sys.argv[2])
    print(*(with_mlx(size) if sys.argv[1] == "metal" else with_numpy(size, usable_cores())))
