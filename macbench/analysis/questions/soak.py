"""Burst against sustained speed, and when the one gave way to the other."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, Literal

import numpy as np

from macbench.analysis.figures import energy
from macbench.analysis.figures.exchanges import Exchange
from macbench.analysis.figures.spans import Spans
from macbench.analysis.figures.trials import Measured
from macbench.base.stats import Floats
from macbench.core.conclusions import Conclusion, Scope, Slowdown
from macbench.core.records import Reading, heat_rank
from macbench.core.store import Trial
from macbench.core.summary import Soak

if TYPE_CHECKING:
    from macbench.analysis.run import Analysis

BURST_S = 30.0
_MOST_BINS = 600
_LEAST_DROP = 0.04
# Every start and length of a slowdown is tried, so the best of them must clear far more than the usual 2.
_LEAST_T = 6.0
_RECOVERED = 0.97
_STRETCHES = 12
_STRAY = 0.1  # how far one stretch may be from the burst, in a speed that held


def ask(run: "Analysis") -> Iterator[Conclusion]:
    if not run.trials:
        return
    point, measured = run.summary.points[0], run.trials[0][0]
    run.summary.soak = soak = summarize(measured)
    result = Slowdown(state="undetermined", scope=Scope(point.label, [point.params]), valid=point.valid)
    if point.valid and soak and soak.ratio and soak.burst_tps:
        result.duration_s, result.ratio, result.onset_s = soak.duration_s, soak.ratio, soak.throttle_onset_s
        result.burst_tps, result.sustained_tps = soak.burst_tps, soak.sustained_tps
        stretches = list(pairwise(np.linspace(_spans(measured)[0][0], soak.duration_s, _STRETCHES + 1).tolist()))
        known = [speed for stretch in stretches if (speed := _speed(measured, stretch))]
        result.range_tps = (min(known), max(known)) if known else None
        result.range_ttft_ms = _ttft_range(measured, stretches)
        even = len(known) == _STRETCHES and all(abs(speed / soak.burst_tps - 1) < _STRAY for speed in known)
        if soak.cause:
            result.state = "found"
        elif even and abs(soak.ratio - 1) < _LEAST_DROP and not result.range_ttft_ms:
            result.state = "absent"
    yield result


def _ttft_range(measured: Measured, stretches: list[tuple[float, float]]) -> tuple[float, float] | None:
    """The least and the most of the stretches' TTFTs, if they differ. Streams that start together wait longer."""
    later = measured.completed[measured.trial.record.point.concurrency or 0 :]
    waits = [
        [e.ttft_ms for e in later if e.ttft_ms and start <= measured.at(e.first_ns) < end] for start, end in stretches
    ]
    usual = [median(own) for own in waits if own]
    return (min(usual), max(usual)) if usual and max(usual) > (1 + 2 * _STRAY) * min(usual) + 20 else None


def duration_s(measured: Measured) -> float:
    """Without the drain at the end, when fewer streams are running."""
    return min(measured.trial.record.point.duration_s or measured.seconds, measured.seconds)


def _spans(measured: Measured) -> tuple[tuple[float, float], tuple[float, float]]:
    """Burst and sustained. The burst is timed from the first token, since a prompt can take longer than it lasts."""
    total = duration_s(measured)
    first = min((start for start, _ in measured.decode.pairs), default=0.0)
    return (first, min(first + min(BURST_S, total / 10), total)), (total * 2 / 3, total)


def _written(measured: Measured, requests: list[Exchange], edges: Floats, skip: int) -> Floats:
    """Tokens in each interval. A chunk's tokens are spread over the time since the chunk before it."""
    totals = np.zeros(len(edges))
    for exchange in (exchange for exchange in requests if len(exchange.t_ns) > skip):
        times, written = (exchange.t_ns - measured.start_ns) / 1e9, np.cumsum(exchange.tokens)
        totals += np.interp(edges, times, written - skip * written[0], left=0)
    return np.diff(totals)


def speeds(measured: Measured, edges: Floats, least_share: float = 0.05) -> Floats:
    """Tokens a second over all streams, while any is decoding, so that a prompt's turn does not read as a slowdown."""
    requests = [e for e in measured.requests if not e.flaw and len(e.t_ns) > 1]
    decoding = Spans((measured.at(int(e.t_ns[0])), measured.at(int(e.t_ns[-1]))) for e in requests).within(
        edges[:-1], edges[1:]
    )
    return _written(measured, requests, edges, 1) / np.where(decoding > least_share * np.diff(edges), decoding, np.nan)


def edges(measured: Measured) -> Floats:
    total = duration_s(measured)
    return np.linspace(0, total, min(max(round(total), 20), _MOST_BINS) + 1)


def onset(times: Floats, values: Floats) -> float | None:
    """When a lasting slowdown began: the start of the level, ramp, level shape that fits best."""
    n = len(values)
    if n < 10:
        return None
    # A running median keeps one stall from passing for a change, and leaves a step where it is.
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(values, 1, "edge"), 3), axis=1)
    centred, positions, best = smooth - smooth.mean(), np.arange(n), (0.0, 0, 1)
    starts = np.arange(max(n // 100, 1), n - max(n // 20, 2))
    for length in np.unique(np.geomspace(1, n, 24).astype(int)):
        shapes = np.clip((positions - starts[:, None] + 1) / length, 0, 1)
        shapes -= shapes.mean(axis=1, keepdims=True)
        fits = -(shapes @ centred) / np.linalg.norm(shapes, axis=1)
        best = max(best, (float(fits.max()), int(starts[fits.argmax()]), int(length)))
    _, start, length = best
    shape = np.clip((positions - start + 1) / length, 0, 1)
    if not start:
        return None
    slope, level = np.polyfit(shape, values, 1)
    residuals = values - level - slope * shape
    # Neighbouring seconds are alike, so there is less evidence than there are points. Blocks show how much less.
    spread = max(
        size * np.var(residuals[: n // size * size].reshape(-1, size).mean(axis=1))
        for size in {1, max(n // 40, 1), max(n // 12, 1)}
    )
    error = math.sqrt(spread / (n * shape.var()))
    return float(times[start]) if -slope * shape[-1] >= _LEAST_DROP * level and -slope > _LEAST_T * error else None


def _speed(measured: Measured, span: tuple[float, float]) -> float | None:
    value = float(speeds(measured, np.array(span), 1e-6)[0]) if span[1] > span[0] else math.nan
    return value if value > 0 else None


def _j_per_token(measured: Measured, span: tuple[float, float]) -> float | None:
    """Over whole requests where the span holds some, or its share of prompt reading would be a matter of luck."""
    starts = [t for exchange in measured.requests if span[0] - 1e-6 <= (t := measured.at(exchange.first_ns)) <= span[1]]
    span = (
        (min(starts), max(starts)) if starts and max(starts) - min(starts) >= max((span[1] - span[0]) / 2, 1) else span
    )
    joules, tokens = (
        energy.prorated_joules(measured, *span),
        float(_written(measured, measured.requests, np.array(span), 0)[0]),
    )
    return joules / tokens if joules and tokens and span[1] - span[0] >= 1 and not measured.failed else None


def _recovery_s(measured: Measured) -> tuple[float | None, bool | None]:
    """By the speed of each stream, which a single round of requests can show."""
    checks = [exchange for exchange in measured.everything if exchange.sent.phase == "recovery" and exchange.tpot_ms]
    (_, burst_end), _ = _spans(measured)
    burst = [e.tpot_ms for e in measured.completed if e.tpot_ms and measured.at(e.first_ns) < burst_end]
    if not checks or not burst:
        return None, None
    streams = measured.trial.record.point.concurrency or 1
    for start in range(0, len(checks), streams):
        if median(burst) / median(exchange.tpot_ms or 0 for exchange in checks[start : start + streams]) >= _RECOVERED:
            return measured.at(checks[start].sent.due_ns) - measured.seconds, True
    return None, False


def has_recovered(trial: Trial) -> bool:
    return _recovery_s(Measured(trial))[1] is not False


def summarize(measured: Measured) -> Soak | None:
    if not measured.completed or duration_s(measured) <= 0:
        return None
    burst, sustained = _spans(measured)
    burst_tps, sustained_tps = _speed(measured, burst), _speed(measured, sustained)
    ratio = sustained_tps / burst_tps if burst_tps and sustained_tps else None
    bins = edges(measured)
    series = speeds(measured, bins)
    known = ~np.isnan(series)
    began = onset(bins[:-1][known], series[known]) if ratio and ratio < 1 - _LEAST_DROP / 2 else None
    # A swing can hide where a fall began, but not that the whole final third is far slower.
    last = [_speed(measured, span) for span in pairwise(np.linspace(*sustained, 5).tolist())]
    fell = began is not None or bool(burst_tps and all(speed and speed < (1 - _STRAY) * burst_tps for speed in last))
    clocks = [measured.gauge("gpu_mhz", *span, busy=True) for span in (burst, sustained)]
    levels = [(t, level) for t, level in measured.thermal if t <= sustained[1] + 0.3] if measured.local else []
    hotter = any(heat_rank(level) > heat_rank(levels[0][1]) for t, level in levels if t >= sustained[0])
    slower_clock = bool(clocks[0] and clocks[1] and clocks[1] < 0.97 * clocks[0])
    cause: Literal["heat", "unknown"] = "heat" if measured.local and (hotter or slower_clock) else "unknown"
    seconds = Counter[str]()
    for (start, _), (end, level) in zip([(0.0, ""), *levels], levels, strict=False):
        seconds[level] += max(min(end, sustained[1]) - max(start, 0), 0)  # type: ignore[assignment]
    middle = sum(sustained) / 2
    halves = _speed(measured, (sustained[0], middle)), _speed(measured, (middle, sustained[1]))
    recovery_s, recovered = _recovery_s(measured)
    return Soak(
        duration_s=duration_s(measured),
        burst_tps=burst_tps,
        sustained_tps=sustained_tps,
        ratio=ratio,
        throttle_onset_s=began,
        cause=cause if fell else None,
        burst_j_per_token=_j_per_token(measured, burst),
        sustained_j_per_token=_j_per_token(measured, sustained),
        burst_gpu_mhz=clocks[0],
        sustained_gpu_mhz=clocks[1],
        thermal_seconds={level: float(total) for level, total in seconds.items() if total},
        steady=abs(halves[1] / halves[0] - 1) < 0.03 if halves[0] and halves[1] else None,
        memory_growth_bytes=_growth(measured, lambda reading: reading.memory_bytes),
        harness_growth_bytes=_growth(measured, lambda reading: reading.harness_rss_bytes),
        recovery_s=recovery_s,
        recovered=recovered,
    )


def _growth(measured: Measured, size: Callable[[Reading], int]) -> int | None:
    """From the end of the burst, when buffers have been allocated, to the end."""
    (_, burst_end), (_, end) = _spans(measured)
    sizes = [size(reading) for reading in measured.readings if burst_end <= measured.at(reading.t_ns) <= end]
    return sizes[-1] - sizes[0] if len(sizes) > 1 and sizes[0] and sizes[-1] else None
