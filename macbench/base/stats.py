"""Interval arithmetic. Knows nothing about models."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Z_95 = 1.959964


class LogMean(NamedTuple):
    """A mean of logarithms, with its standard error and degrees of freedom (0 when there is no spread to go by)."""

    log: float
    error: float
    df: float

    def bounds(self) -> tuple[float, float] | None:
        if self.df <= 0:
            return None
        half = min(t_95(self.df) * self.error, 50)
        return math.exp(self.log - half), math.exp(self.log + half)


def t_95(df: float) -> float:
    from scipy.special import stdtrit  # a third of a second, which a run of one trial need not pay

    return float(stdtrit(df, 0.975))


def log_mean(values: Sequence[float]) -> LogMean:
    logs, n = np.log(values), len(values)
    return LogMean(float(logs.mean()), float(logs.std(ddof=1)) / math.sqrt(n) if n > 1 else 0.0, n - 1)


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(log_mean(values).log)


def paired_ratio(a: Sequence[float], b: Sequence[float], b_ran_first: Sequence[bool]) -> LogMean:
    """b/a from trials run back to back.

    A steady drift favours whichever side ran first. With four pairs or more that effect is fitted and taken out, so it
    neither shifts the ratio nor widens the interval.
    """
    ratios = np.divide(b, a)
    if len(ratios) < 4 or len(set(b_ran_first)) < 2:
        return log_mean(ratios.tolist())
    design = np.column_stack([np.ones(len(ratios)), np.where(b_ran_first, 1.0, -1.0)])
    coefficients, errors, df = least_squares(design, np.log(ratios))
    return LogMean(float(coefficients[0]), float(errors[0]), df)


def unpaired_ratio(a: Sequence[float], b: Sequence[float]) -> LogMean:
    """b/a with Welch's interval."""
    first, second = log_mean(a), log_mean(b)
    variance = first.error**2 + second.error**2
    if min(first.df, second.df) == 0 or variance == 0:
        return LogMean(second.log - first.log, 0.0, min(first.df, second.df))
    df = variance**2 / (first.error**4 / first.df + second.error**4 / second.df)
    return LogMean(second.log - first.log, math.sqrt(variance), df)


def least_squares(design: Floats, observed: Floats, robust: bool = False) -> tuple[Floats, Floats, int]:
    """Coefficients, their standard errors and the degrees of freedom. `robust` allows unequal noise (HC3)."""
    inverse = np.linalg.pinv(design)
    coefficients = inverse @ observed
    residuals, df = observed - design @ coefficients, design.shape[0] - design.shape[1]
    variances = (inverse**2).sum(axis=1) * (residuals @ residuals) / max(df, 1)
    if robust:
        leverage = np.einsum("ij,ji->i", design, inverse)
        variances = np.maximum(variances, inverse**2 @ (residuals / np.maximum(1 - leverage, 1e-6)) ** 2)
    return coefficients, np.sqrt(variances), df


def score_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's 95% interval. No score between 0 and 1 varies more than a yes or no, so it is safe for those too."""
    n, mean = len(scores), min(max(float(np.mean(scores)), 0.0), 1.0)
    centre = (mean + Z_95**2 / (2 * n)) / (1 + Z_95**2 / n)
    half = Z_95 * math.sqrt(mean * (1 - mean) / n + Z_95**2 / (4 * n * n)) / (1 + Z_95**2 / n)
    return max(min(centre - half, mean), 0.0), min(max(centre + half, mean), 1.0)


def trend(values: Floats) -> int:
    """+1 or -1 for a trend at p < 0.05, else 0: Mann-Kendall with Hamed and Rao's allowance for autocorrelation."""
    n = len(values)
    s = float(np.triu(np.sign(values[None, :] - values[:, None])).sum())
    ties = np.unique(values, return_counts=True)[1]
    variance = (n * (n - 1) * (2 * n + 5) - (ties * (ties - 1) * (2 * ties + 5)).sum()) / 18
    if n < 4 or variance <= 0:
        return 0
    ranks = np.argsort(np.argsort(values, kind="stable")) - (n - 1) / 2
    correlations = np.correlate(ranks, ranks, "full")[n:] / (ranks @ ranks)
    rest = n - np.arange(1, n)
    terms = rest * (rest - 1) * (rest - 2) * correlations * (abs(correlations) > 1.96 / math.sqrt(n))
    correction = 1 + 2 * terms.sum() / (n * (n - 1) * (n - 2))
    z = (s - np.sign(s)) / math.sqrt(variance * (correction if correction > 0 else 1))
    return int(np.sign(s)) if abs(z) > Z_95 else 0


def level_shift_p(values: Floats) -> float:
    """Pettitt's test for one change of level."""
    n = len(values)
    largest = np.abs(np.cumsum(np.sign(values[:, None] - values[None, :]).sum(axis=1))).max()
    return min(1.0, 2 * math.exp(-6 * float(largest) ** 2 / (n**3 + n**2)))
