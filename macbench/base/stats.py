"""Interval arithmetic. Knows nothing about models."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Z_95 = 1.959964
_MOST_PAIRS = 60


class LogMean(NamedTuple):
    """A mean of logarithms, with its standard error and degrees of freedom (0 when there is no spread to go by)."""

    log: float
    error: float
    df: float

    def bounds(self, share: float = 1.0) -> tuple[float, float] | None:
        """At 95%, or more surely if it has only a `share` of the 5%."""
        if self.df <= 0:
            return None
        half = min(t_95(self.df, share) * self.error, 50)
        return math.exp(self.log - half), math.exp(self.log + half)

    def p(self) -> float:
        """The chance of a mean this far from zero, on either side, if zero is the truth."""
        if self.df <= 0 or abs(self.log) < 1e-9:
            return 1.0
        from scipy.special import stdtr

        return 2 * float(stdtr(self.df, -abs(self.log) / self.error)) if self.error else 0.0


def t_95(df: float, share: float = 1.0) -> float:
    from scipy.special import stdtrit  # a third of a second, which a run of one trial need not pay

    return float(stdtrit(df, 1 - 0.025 * share))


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


def detrended_ratio(a: Sequence[float], b: Sequence[float], rounds: Sequence[int]) -> LogMean:
    """b/a from every trial of an ABBA order, less a steady drift. Two rounds cancel that without fitting it."""
    if len(rounds) < 2:
        return log_mean([b[0] / a[0]])
    design = np.array([(1, side, 2 * n + (side != n % 2)) for side in (0, 1) for n in rounds], np.float64)
    coefficients, errors, df = least_squares(design if len(rounds) > 2 else design[:, :2], np.log([*a, *b]))
    return LogMean(float(coefficients[1]), float(errors[1]), df)


def unpaired_ratio(a: Sequence[float], b: Sequence[float], unseen_variance: float) -> LogMean:
    """b/a with Welch's interval, and with a variance that the trials cannot show taken as known."""
    first, second = log_mean(a), log_mean(b)
    variance = first.error**2 + second.error**2 + unseen_variance
    doubt = sum(side.error**4 / side.df for side in (first, second) if side.df)
    return LogMean(second.log - first.log, math.sqrt(variance), min(variance**2 / doubt, 1e6) if doubt else 1e6)


def holm(chances: Sequence[float]) -> list[float]:
    """Adjusted p-values: the chance that any true null falls under a level is at most that level."""
    order, adjusted = np.argsort(chances), np.empty(len(chances))
    adjusted[order] = np.maximum.accumulate(np.sort(chances) * np.arange(len(chances), 0, -1))
    return [min(float(chance), 1.0) for chance in adjusted]


def pairs_to_settle(seen: LogMean, pairs: int, edge: float) -> int | None:
    """How many pairs would put a log ratio's interval wholly inside or beyond ±`edge`, if a sane number would.

    The trials so far may have been lucky. So the noise is taken at its upper 90% limit, the ratio as nearer the edge
    than it looked, and the number must also do for sides that turn out identical.
    """
    if seen.df < 2:
        return None
    from scipy.special import chdtri

    noise = seen.error * math.sqrt(pairs * seen.df / chdtri(seen.df, 0.9))
    room = min(abs(abs(seen.log) - edge) - seen.error / 2, edge)
    numbers = range(max(pairs + 2 - pairs % 2, 4), _MOST_PAIRS + 1, 2)
    # 1.28 standard errors beyond the interval's half-width make nine chances in ten.
    return next((n for n in numbers if (t_95(n - 2) + 1.28) * noise / math.sqrt(n) < room), None)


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
