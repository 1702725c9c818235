"""A power source's samples, placed on the trial's clock."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from macbench.base.stats import Floats
from macbench.core.records import RAILS, Power

_LOOK_AHEAD = 16
_LONGEST_S = 2.0


@dataclass
class Windows:
    """Times are seconds from the start of the measurement."""

    samples: list[Power]
    starts: Floats
    ends: Floats
    dead: int = 0  # samples left out because a rail read zero or was missing
    _gauges: dict[str, Floats] = field(default_factory=dict)

    @property
    def seconds(self) -> Floats:
        return self.ends - self.starts

    @cached_property
    def watts(self) -> Floats:
        return self.joules() / self.seconds

    def joules(self, *rails: str) -> Floats:
        return np.array(
            [sum(sample.joules.get(rail, 0.0) for rail in rails or RAILS) for sample in self.samples], np.float64
        )

    def overlap(self, start: float, end: float) -> Floats:
        return np.asarray(np.maximum(np.minimum(self.ends, end) - np.maximum(self.starts, start), 0))

    def _gauge(self, name: str) -> Floats:
        if name not in self._gauges:
            self._gauges[name] = np.array([sample.gauge(name) for sample in self.samples], np.float64)
        return self._gauges[name]

    def mean(self, name: str, start: float, end: float, busy: bool = False) -> float | None:
        """A gauge's mean over a span; with `busy`, over the time in which the GPU was at work."""
        values = self._gauge(name)
        weights = self.overlap(start, end) * ~np.isnan(values)
        if busy:
            weights *= np.nan_to_num(self._gauge("gpu_active"), nan=1.0)
        return float(np.nansum(values * weights) / weights.sum()) if weights.sum() > 0 else None


def place(samples: list[Power], origin_ns: int) -> Windows:
    """Windows abut and each arrives a little after it ends, so the promptest arrival nearby anchors the summed lengths.

    Looking only ahead means that a lost window moves those after it and none before.
    """
    if not samples:
        return Windows([], np.zeros(0), np.zeros(0))
    lengths = np.array([sample.elapsed_ns for sample in samples], np.float64) / 1e9
    summed = np.cumsum(lengths)
    lags = np.array([sample.t_ns - origin_ns for sample in samples], np.float64) / 1e9 - summed
    ends = summed + sliding_window_view(np.append(lags, np.full(_LOOK_AHEAD - 1, np.inf)), _LOOK_AHEAD).min(axis=1)
    return Windows(samples, ends - lengths, ends)


def trusted(windows: Windows) -> Windows:
    """Without the windows of a stalled sampler or a frozen counter, nor the catch-up that follows a freeze."""
    alive = np.array(
        [bool(s.joules.get("cpu")) and all(rail in s.joules for rail in RAILS) for s in windows.samples], bool
    )
    keep = alive & np.append(True, alive[:-1])[: len(alive)] & (windows.seconds > 0) & (windows.seconds <= _LONGEST_S)
    samples = [sample for sample, kept in zip(windows.samples, keep, strict=True) if kept]
    return Windows(samples, windows.starts[keep], windows.ends[keep], int((~alive).sum()))
