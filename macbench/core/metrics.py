"""The quantities that points are compared by. Each has one name, one direction and one value wherever it is shown."""

from collections.abc import Callable
from dataclasses import dataclass

from macbench.base import units
from macbench.core.plan import Goal, Point
from macbench.core.summary import PointSummary

# Reading a shorter prompt takes about as long as writing one token, which says nothing of prompt speed.
_LEAST_PROMPT_TOKENS = 8


@dataclass(frozen=True)
class Metric:
    name: str
    noun: str  # in a sentence
    title: str  # in a table
    value: Callable[[PointSummary], float | None]
    unit: str = ""  # where `show` gives none
    show: Callable[[float | None], str] = units.figure
    higher_is_better: bool = False
    needs_equal_answers: bool = False  # a fixed cost is spread over the tokens, so shorter answers look worse
    trial_key: str | None = None  # in a point's `trials`, if not its name
    suits: Callable[[Point], bool] = lambda _: True  # whether a headline may take it from this workload

    def trials(self, point: PointSummary) -> list[float | None]:
        return [trial[self.trial_key or self.name] for trial in point.trials]

    def spelt(self, value: float | None) -> str:
        return f"{self.show(value)} {self.unit}".strip()


# fmt: off
DECODE = Metric("decode_tps", "decode speed", "decode tok/s",
    lambda point: point.decode_tps.value if point.decode_tps else None, "tokens/s", higher_is_better=True)
PREFILL = Metric("prefill_tps", "prompt speed", "prefill tok/s",
    lambda point: point.prefill_tps.value if point.prefill_tps else None, "tokens/s", higher_is_better=True,
    suits=lambda point: (point.prompt_tokens or _LEAST_PROMPT_TOKENS) >= _LEAST_PROMPT_TOKENS)
OUTPUT = Metric("output_tps", "throughput", "output tok/s",
    lambda point: point.output_tps.value if point.output_tps else None, "tokens/s", higher_is_better=True,
    needs_equal_answers=True, suits=lambda point: point.scenario != "single")
TTFT = Metric("ttft_ms", "time to the first token", "TTFT p50",
    lambda point: point.ttft_ms.p50 if point.ttft_ms else None, show=units.millis, trial_key="ttft_p50_ms")
ENERGY = Metric("j_per_token", "energy", "J/token",
    lambda point: point.energy.j_per_token if point.energy else None, "J a token", needs_equal_answers=True,
    suits=lambda point: point.output_tokens != 1)
WAIT = Metric("turn_ms", "the wait for a turn", "mean turn",
    lambda point: point.latency_ms.mean if point.turns and point.latency_ms else None, show=units.millis,
    needs_equal_answers=True, trial_key="latency_mean_ms")
MEMORY = Metric("memory_bytes", "peak memory", "peak memory",
    lambda point: max(point.memory.peak_rss_bytes or 0, point.memory.peak_footprint_bytes or 0) or None,
    show=units.size)
LATENCY = Metric("latency_ms", "latency", "latency p50",
    lambda point: point.latency_ms.p50 if point.latency_ms else None, show=units.millis, needs_equal_answers=True,
    trial_key="latency_p50_ms")
# fmt: on

METRICS = {metric.name: metric for metric in (WAIT, DECODE, PREFILL, OUTPUT, TTFT, ENERGY, MEMORY)}
_GOALS: dict[Goal, Metric] = {"decode": DECODE, "prefill": PREFILL, "latency": LATENCY, "energy": ENERGY}


def goal_metric(goal: Goal | None) -> Metric:
    return _GOALS[goal or "decode"]


def named(name: str) -> Metric:
    """Latency is only ever a goal: as the sum of two others, it would add nothing to a table of ratios."""
    return LATENCY if name == LATENCY.name else METRICS[name]
