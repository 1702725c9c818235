"""Which candidates of a search deserve another trial.

A merit is the logarithm of a figure, signed so that more is better.
"""

import math
from collections.abc import Sequence

import numpy as np

from macbench.base import stats
from macbench.core.plan import Target

# One trial says nothing of the noise, so only a wide gap counts.
_FIRST_GAP = math.log(1.3)
_RIDGE = 0.1


def most_promising(targets: Sequence[Target], untried: list[int], merits: dict[int, float], tried: set[int]) -> int:
    """First any value of a setting that has not been seen, and then the combination whose parts have done best."""
    values = [{f"{name}={value}" for name, value in target.variant.items()} for target in targets]
    seen = set[str]().union(*(values[index] for index in tried))
    if new := [index for index in untried if not values[index] or values[index] - seen]:
        return new[0]
    if not merits:
        return untried[0]
    design = np.array([[value in own for value in sorted(seen)] for own in values], np.float64)
    centre = design[list(merits)].mean(axis=0)
    known, observed = design[list(merits)] - centre, np.array(list(merits.values()))
    effects = np.linalg.solve(known.T @ known + _RIDGE * np.eye(len(seen)), known.T @ (observed - observed.mean()))
    return max(untried, key=lambda index: float(design[index] @ effects))


def contenders(merits: dict[int, list[float]], margin: float) -> list[int]:
    """Those that may yet be the best, the best first. The lists are of the same rounds."""
    table = np.array(list(merits.values()))
    means, (sides, rounds) = table.mean(axis=1), table.shape
    gap = _FIRST_GAP
    if df := (sides - 1) * (rounds - 1):
        residuals = table - means[:, None] - table.mean(axis=0) + table.mean()
        gap = stats.t_95(df) * math.sqrt((residuals**2).sum() / df * 2 / rounds)
        if gap < math.log1p(margin):  # nothing that is still hidden could matter
            gap = 0
    labels = list(merits)
    return [labels[place] for place in np.argsort(-means, kind="stable") if means.max() - means[place] <= gap]
