"""Two stored runs, point by point. Their trials were not interleaved, so the ratios are unpaired."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from macbench.analysis.questions import compare
from macbench.base import stats
from macbench.base.errors import InputError
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.plan import Point
from macbench.core.summary import Comparison, PointSummary, Summary
from macbench.models.names import short


class Difference(Struct):
    name: str
    old: Any
    new: Any


class Diff(Struct, kw_only=True):
    """In each comparison `a` is the old run and `b` the new."""

    old: str
    new: str
    comparisons: list[Comparison]
    differences: list[Difference]
    findings: list[Finding]
    regressions: list[str]


# Backend, model, quantization, workload, and how many alike came before it in the run.
_Key = tuple[str, str, str | None, Point, int]


def _keyed(summary: Summary) -> dict[_Key, PointSummary]:
    quants = {target.label: target.quant for target in summary.targets}
    keyed: dict[_Key, PointSummary] = {}
    for point in summary.points:
        key = (point.backend, short(point.model), quants[point.label], point.params.work)
        keyed[(*key, sum(other[:4] == key for other in keyed))] = point
    return keyed


def diff(old: Summary, new: Summary, margin: float, threshold: float | None) -> Diff:
    before, after = _keyed(old), _keyed(new)
    shared = [key for key in before if key in after]
    if not shared:
        raise InputError(
            "The runs have no point in common: backend, model, "
            "sizes and load must all match. Use `macbench report` for unlike runs."
        )
    result = Diff(old=old.run_dir, new=new.run_dir, comparisons=[], differences=[], findings=[], regressions=[])
    if unmatched := len(before) + len(after) - 2 * len(shared):
        result.findings.append(
            codes.UNLIKE_POINTS.of(f"{unmatched} of the points have no like in the other run, and are left out.")
        )
    for a, b in ((before[key], after[key]) for key in shared):
        comparison = Comparison(
            a=a.label, b=b.label, params=a.params, kl=None, pairs=min(len(a.trials), len(b.trials)), metrics={}
        )
        result.comparisons.append(comparison)
        if not (a.valid and b.valid):
            comparison.refused = f"The {'new' if a.valid else 'old'} point is invalid."
            result.regressions += [f"{a.params.describe()} is no longer valid"] * (threshold is not None and a.valid)
            continue
        if a.energy and b.energy and compare.unlike_energy(a, b):
            result.findings.append(
                codes.UNLIKE_RAILS.of("Energy is not compared, because the runs measured it differently.")
            )
        for name, more_is_better in compare.METRICS.items():
            xs, ys = ([value for trial in point.trials if (value := trial[name])] for point in (a, b))
            if xs and ys and not (name == "j_per_token" and compare.unlike_energy(a, b)):
                ratio = comparison.metrics[name] = compare.judge(
                    stats.unpaired_ratio(xs, ys), more_is_better, margin, comparison.pairs
                )
                ratio.a, ratio.b = stats.geometric_mean(xs), stats.geometric_mean(ys)
                worse = (1 - (ratio.ratio or 1)) * (1 if more_is_better else -1)
                # With one trial there is no interval, and a gate that cannot fail would be worse than a jumpy one.
                certain = ratio.low is None or ratio.high is None or not ratio.low <= 1 <= ratio.high
                if threshold is not None and worse > threshold and certain:
                    result.regressions.append(f"{name} at {a.params.describe()} is {worse:.1%} worse")
        if comparison.pairs < 2:
            result.findings.append(codes.ONE_TRIAL.of("One trial gives no interval, and so no verdict."))
        result.differences += _differences("", _facts(old, a), _facts(new, b))
    if threshold is not None and not result.regressions:
        lost = {entry.params.work for entry in new.skipped} & {point.params.work for point in old.points}
        result.regressions += [f"{point.describe()} was skipped" for point in lost]
        result.regressions += ["the new run is partial or invalid"] * (old.valid and not new.valid)
    result.differences = list({difference.name: difference for difference in result.differences}.values())
    result.findings = list(dict.fromkeys(result.findings))
    return result


def _facts(summary: Summary, point: PointSummary) -> dict[str, Any]:
    target = next(target for target in summary.targets if target.label == point.label)
    return {
        "machine": msgspec.to_builtins(summary.machine),
        "conditions": summary.conditions,
        "versions": summary.versions | (target.engine.versions if target.engine else {}),
        "weights": {name: getattr(target.weights, name, None) for name in ("sha256", "revision", "bits_per_weight")},
        "settings": point.settings,
        "seed": summary.seeds.prompts,
    }


def _differences(prefix: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[Difference]:
    for key in dict.fromkeys([*old, *new]):
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            yield from _differences(f"{prefix}{key}.", old[key], new[key])
        elif old.get(key) != new.get(key):
            yield Difference(prefix + key, old.get(key), new.get(key))
