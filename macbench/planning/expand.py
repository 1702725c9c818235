"""From a preset's workloads and the user's settings to the list of points."""

import math
from itertools import product

from msgspec.structs import replace

from macbench.base.errors import InputError
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.plan import Point
from macbench.settings.config import Settings

MAX_POINTS = 2000
_AXES = ("prompt_tokens", "output_tokens", "cache_hit", "text", "dataset", "task")
_LOAD_KEYS = {"batch_size": "batch", "concurrency": "server", "rate": "server"}
_SOURCES = ("task", "turns", "cache_hit")


def select(workloads: list[Settings], given: Settings, focus: bool, findings: list[Finding]) -> list[Settings]:
    """Lay the user's settings over the workloads. With `focus`, only the scenarios that they imply are kept."""
    implied = _implied(given)
    own = [scenario for workload in workloads for scenario in workload["scenario"]]
    scenarios = list(dict.fromkeys(given.get("scenario") or ((implied or own[:1]) if focus else own + implied)))
    for key, scenario in _LOAD_KEYS.items():
        if scenario not in scenarios and given.get(key, [1]) != [1]:
            message = f"--{key.replace('_', '-')} was not used: it belongs to the {scenario} scenario."
            findings.append(codes.OPTION_UNUSED.of(message))
    displaced: set[str] = set()
    for group in ({"requests", "duration"}, {"concurrency", "rate"}):
        displaced |= group if group & given.keys() else set()
    if "task" in given:
        displaced |= {"prompt_tokens", "output_tokens", "requests", "cache_hit", "turns", "text"}
    elif "dataset" in given:
        displaced |= {"prompt_tokens", "text"}
    selected = []
    for scenario in scenarios:
        borrowed = {key: value for key, value in workloads[0].items() if key not in (*_LOAD_KEYS, "requests")}
        own_workloads = [workload for workload in workloads if scenario in workload["scenario"]] or [borrowed]
        for workload in [w for w in own_workloads if _is_ruler(w) and _is_ruler(given)] or own_workloads:
            kept = {key: value for key, value in workload.items() if key not in displaced}
            if _is_ruler(workload) and _is_ruler(given):
                kept |= {key: workload[key] for key in ("prompt_tokens",) if key in workload}
            selected.append(kept | given | {"scenario": [scenario]})
    return selected


def _implied(settings: Settings) -> list[str]:
    return [scenario for key, scenario in _LOAD_KEYS.items() if key in settings]


def _is_ruler(settings: Settings) -> bool:
    return any(Point(task=task).is_ruler for task in settings.get("task", []))


def for_own_load(workloads: list[Settings], given: Settings) -> list[Settings]:
    """A command's usual preset counts its requests for its own number of users, and not for the user's load."""
    if not {"concurrency", "rate"} & given.keys():
        return workloads
    return [{k: v for k, v in w.items() if k != "requests" or "server" not in w["scenario"]} for w in workloads]


def with_scenario(workload: Settings) -> Settings:
    return {"scenario": list(dict.fromkeys(_implied(workload))) or ["single"]} | workload


def narrows(given: Settings) -> bool:
    """Whether the user has named a kind of prompt that is best measured on its own."""
    return any(key in given for key in _SOURCES)


def expand(workloads: list[Settings]) -> list[Point]:
    points: list[Point] = []
    for workload in workloads:
        [scenario] = workload["scenario"]
        loads: list[tuple[int | None, float | None]] = [(1, None)]
        if scenario == "batch":
            loads = [(size, None) for size in workload.get("batch_size", [4])]
        elif scenario == "server":
            loads = [(users, None) for users in workload.get("concurrency", [] if "rate" in workload else [4])]
            loads += [(None, rate) for rate in workload.get("rate", [])]
        axes = [workload.get(key, [None]) for key in _AXES]
        check_size(len(points) + len(loads) * math.prod(map(len, axes)))
        for *values, (concurrency, rate) in product(*axes, loads):
            chosen: Settings = {key: value for key, value in zip(_AXES, values, strict=True) if value is not None}
            points.append(_point(workload, Point(scenario=scenario, concurrency=concurrency, rate=rate, **chosen)))
    return list(dict.fromkeys(points))


def check_size(points: int) -> None:
    if points > MAX_POINTS:
        raise InputError(f"The lists multiply into {points:,} points, over the limit of {MAX_POINTS:,}. Split the run.")


def _point(workload: Settings, point: Point) -> Point:
    turns, requests, duration_s = workload.get("turns"), workload.get("requests"), workload.get("duration")
    if ((point.cache_hit or turns) and (point.task or point.dataset)) or (point.cache_hit and turns):
        raise InputError(
            "--cache-hit and --turns make their own prompts. Use each without the other, --task or --dataset."
        )
    if turns and point.scenario != "single":
        raise InputError("A conversation is one stream. Use --turns with --scenario single.")
    if turns:
        requests, duration_s = turns, None
    elif not requests and not duration_s:
        if point.task:
            requests = 8 if point.is_ruler else 32
        elif point.rate:
            duration_s = 20.0
        else:
            requests = (point.concurrency or 1) * (1 if point.scenario == "batch" else 3)
    if requests and point.concurrency:
        # Fewer requests than streams would measure a lighter load than the point claims.
        whole_batches = math.ceil(requests / point.concurrency) * point.concurrency
        requests = whole_batches if point.scenario == "batch" else max(requests, point.concurrency)
    generated = not point.task and not point.dataset
    prompt_tokens = point.prompt_tokens or (512 if generated else 4000 if point.is_ruler else None)
    output_tokens = point.output_tokens or (None if point.task else 128)
    return replace(
        point,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        turns=turns,
        requests=requests,
        duration_s=duration_s,
    )
