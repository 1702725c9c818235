"""Joules from power windows. A figure that the samples cannot support is withheld, never scaled down."""

from dataclasses import dataclass

import numpy as np

from macbench.analysis.figures.trials import Measured
from macbench.base import stats
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.records import RAILS, Prepared
from macbench.core.summary import Energy, Interval

MIN_COVERAGE = 0.98
_MIN_SECONDS = 1.0  # four windows
_MIN_FIT_WINDOWS = 12
_MAX_SPLIT_ERROR = 0.08
_MAX_PHASE_OVERLAP = 0.05
_ANE_ACTIVE_W = 0.05


@dataclass
class Idle:
    rail_w: dict[str, float]
    steady: bool

    @property
    def watts(self) -> float:
        return sum(self.rail_w[rail] for rail in RAILS)


def idle(measured: Measured) -> Idle | None:
    start, end, power = measured.mark("idle_start"), measured.mark("idle_end"), measured.power
    if start is None or end is None or (inside := (power.starts >= start) & (power.ends <= end)).sum() < 4:
        return None
    watts = (power.joules() / power.seconds)[inside]
    # A resting chip draws a fraction of a watt, and a share of that is too fine a test on its own.
    steady = watts.std() <= max(0.1 * watts.mean(), 0.3)
    return Idle({rail: float(np.median((power.joules(rail) / power.seconds)[inside])) for rail in RAILS}, bool(steady))


def coverage(measured: Measured, start: float, end: float) -> float:
    return min(float(measured.power.overlap(start, end).sum()) / (end - start), 1.0) if end > start else 0.0


def prorated_joules(measured: Measured, start: float, end: float) -> float | None:
    """For a long span inside a trial."""
    power, covered = measured.power, coverage(measured, start, end)
    return (
        float(power.joules() @ (power.overlap(start, end) / power.seconds)) / covered
        if covered >= MIN_COVERAGE
        else None
    )


def rail_joules(measured: Measured, baseline: Idle | None) -> dict[str, float] | None:
    """Over the measured window, or None if the samples do not cover it."""
    power, covered = measured.power, coverage(measured, 0, measured.seconds)
    if covered < MIN_COVERAGE or not measured.countable or measured.failed or not measured.output_tokens:
        return None
    inside, totals = power.overlap(0, measured.seconds), {}
    for rail in RAILS:
        joules = power.joules(rail)
        shares = joules * inside / power.seconds
        if baseline and measured.mark("end") is not None:
            # The machine rests just before and after a trial, so a straddling window owes those
            # moments only idle power.
            shares = np.where(inside > 0, np.maximum(joules - baseline.rail_w[rail] * (power.seconds - inside), 0), 0)
        totals[rail] = float(shares.sum()) / covered
    prepared = measured.trial.last(Prepared)
    return None if not totals["gpu"] and prepared and prepared.info.device == "metal" else totals


def summarize(
    trials: list[Measured], baselines: dict[int, Idle], price_per_kwh: float | None
) -> tuple[Energy | None, list[Finding]]:
    trials = [measured for measured in trials if measured.power_source and measured.completed]
    usable = [(m, rails) for m in trials if (rails := rail_joules(m, baselines.get(m.trial.record.visit)))]
    findings = _source_findings(trials, [measured for measured, _ in usable])
    kept, seconds = [measured for measured, _ in usable], sum(measured.seconds for measured, _ in usable)
    if len({measured.power_source for measured in kept}) > 1:
        return None, [codes.MIXED_POWER_SOURCES.of("Trials used different power sources, so energy is withheld.")]
    if usable and seconds < _MIN_SECONDS:
        findings.append(codes.TOO_SHORT_FOR_ENERGY.of("The trials were too short to measure energy."))
    if seconds < _MIN_SECONDS:
        return None, findings

    by_rail = {rail: sum(rails[rail] for _, rails in usable) for rail in RAILS}
    joules, tokens = sum(by_rail.values()), sum(measured.output_tokens for measured in kept)
    idles = [baselines.get(measured.trial.record.visit) for measured in kept]
    idle_j = sum(base.watts * m.seconds for base, m in zip(idles, kept, strict=True) if base)
    rested = all(base and base.steady for base in idles) and idle_j < joules
    if not rested:
        findings.append(codes.IDLE_UNSTEADY.of("Idle power was not steady and low, so net energy is withheld."))
    weights = np.concatenate([measured.power.overlap(0, measured.seconds) for measured in kept])
    lengths = np.concatenate([measured.power.seconds for measured in kept])
    watts = np.concatenate([measured.power.joules() for measured in kept]) / lengths
    ane_watts = np.concatenate([measured.power.joules("ane") for measured in kept]) / lengths
    energy = Energy(
        source=kept[0].power_source or "",
        rails=list(RAILS),
        coverage=sum(coverage(m, 0, m.seconds) * m.seconds for m in trials) / sum(m.seconds for m in trials),
        idle_w=idle_j / seconds if rested else None,
        j_per_token=joules / tokens,
        net_j_per_token=(joules - idle_j) / tokens if rested else None,
        joules=joules,
        j_per_request=joules / sum(len(measured.completed) for measured in kept),
        tokens_per_wh=tokens * 3600 / joules,
        mean_w=joules / seconds,
        peak_w=max(float(watts[weights > 0].max()), joules / seconds),
        rail_w={rail: total / seconds for rail, total in by_rail.items()} | _other_rails(kept),
        ane_j_per_token=by_rail["ane"] / tokens,
        ane_active_share=float(weights @ (ane_watts > _ANE_ACTIVE_W) / weights.sum()),
        gpu_mhz=_mean([measured.gauge("gpu_mhz", 0, measured.seconds, busy=True) for measured in kept]),
        gpu_active_share=_mean([measured.gauge("gpu_active", 0, measured.seconds) for measured in kept]),
        cost_per_million_tokens=None if price_per_kwh is None else joules / tokens / 3.6 * price_per_kwh,
    )
    if reason := _split(kept, energy):
        findings.append(codes.NO_PHASE_SPLIT.of(f"The energy of a phase is withheld: {reason}"))
    return energy, findings


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def _other_rails(trials: list[Measured]) -> dict[str, float]:
    """Memory and whole-system watts, where a source has them. They are never part of J/token."""
    found = {}
    for rail in ("dram", "system"):
        for name in trials[0].sources:
            sources = [(m.sources[name], m.sources[name].overlap(0, m.seconds)) for m in trials if name in m.sources]
            weights = np.concatenate([inside * (source.joules(rail) > 0) for source, inside in sources])
            if weights.sum() >= 0.8 * sum(measured.seconds for measured in trials) and rail not in found:
                watts = np.concatenate(
                    [source.joules(rail) / np.maximum(source.seconds, 1e-9) for source, _ in sources]
                )
                found[rail] = float(watts @ weights / weights.sum())
    return found


def _source_findings(trials: list[Measured], usable: list[Measured]) -> list[Finding]:
    lost = [measured for measured in trials if not any(measured is kept for kept in usable)]
    least = min((coverage(measured, 0, measured.seconds) for measured in trials), default=1.0)
    outcome = (
        "is withheld"
        if not usable
        else f"leaves out {len(lost)} of {len(trials)} trials"
        if lost
        else "is filled in over the gaps"
    )
    if least < 0.995:
        dead = any(measured.power.dead for measured in trials)
        cause = (
            "A power rail read zero or was missing"
            if dead
            else "The power sampler stalled, stopped or gave damaged samples"
        )
        message = f"{cause}: as little as {least:.0%} of a trial is covered, and energy {outcome}."
        return [(codes.DEAD_RAIL if dead else codes.POWER_GAPS).of(message)] if lost or least < 0.99 else []
    if any(measured.countable and not measured.failed for measured in lost):
        return [codes.DEAD_RAIL.of(f"The GPU rail read zero under load, so energy {outcome}.")]
    return (
        [codes.NO_ENERGY.of(f"Energy {outcome}, because some of the work done could not be counted.")] if lost else []
    )


def _split(trials: list[Measured], energy: Energy) -> str | None:
    """Fit each window's joules to the time it spent idle, in prefill and in decode. Returns why not, if it cannot.

    Windows straddle phases, so prorating them would smear one phase's power into the other's.
    """
    rows, observed = [], []
    for measured in trials:
        power, rest_from = measured.power, measured.mark("idle_start")
        keep = (power.ends > (0 if rest_from is None else rest_from + 0.3)) & (power.starts < measured.seconds)
        prefill = measured.prefill.within(power.starts, power.ends)
        busy = measured.busy.within(power.starts, power.ends)
        rows.append(np.column_stack([power.seconds - busy, prefill, busy - prefill])[keep])
        observed.append(power.joules()[keep])
    design = np.concatenate(rows)
    busy_s, prefill_s = sum(m.busy.seconds for m in trials), sum(m.prefill.seconds for m in trials)
    requests = [(measured, exchange) for measured in trials for exchange in measured.completed]
    if prefill_s + sum(m.decode.seconds for m in trials) - busy_s > _MAX_PHASE_OVERLAP * min(
        prefill_s, busy_s - prefill_s
    ):
        return "prefill and decode overlap at this load. A single stream separates them."
    if any(exchange.flaw for _, exchange in requests):
        return "the stream does not show where prefill ends."
    if (design[:, 1:].sum(axis=1) > 0).sum() < _MIN_FIT_WINDOWS or np.linalg.matrix_rank(design, 1e-3) < 3:
        return "there are too few power samples. Raise --requests."
    watts, errors, df = stats.least_squares(design, np.concatenate(observed), robust=True)
    uncached = [measured.uncached_tokens(exchange) for measured, exchange in requests]
    tokens = (
        0 if None in uncached else sum(filter(None, uncached)),
        sum(exchange.decode_tokens for _, exchange in requests),
    )
    intervals: list[Interval | None] = []
    for power_w, error, seconds, amount in zip(
        watts[1:], errors[1:], (prefill_s, busy_s - prefill_s), tokens, strict=True
    ):
        half = stats.t_95(df) * error
        supported = amount > 0 and 0 <= half < _MAX_SPLIT_ERROR * power_w
        intervals.append(
            Interval(*(float(w * seconds / amount) for w in (power_w, power_w - half, power_w + half)))
            if supported
            else None
        )
    energy.prefill_interval, energy.decode_interval = intervals
    energy.prefill_j_per_token, energy.decode_j_per_token = (
        interval.value if interval else None for interval in intervals
    )
    return None if all(intervals) else "it is too brief for the power samples. Lengthen the prompts or the answers."
