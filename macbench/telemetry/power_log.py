"""Totals of a saved powermetrics log."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from macbench.base import units
from macbench.base.errors import RunError
from macbench.base.text import open_text
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.records import RAILS
from macbench.telemetry.sensors.powermetrics import PlistReader, TextReader
from macbench.telemetry.sensors.spec import MAX_SAMPLE_BYTES, PowerSample


class LogTotals(Struct, kw_only=True):
    format: str
    hw_model: str | None
    os_build: str | None
    samples: int
    damaged_samples: int
    elapsed_s: float
    cpu_j: float | None
    gpu_j: float | None
    ane_j: float | None
    dram_j: float | None
    total_j: float | None
    mean_w: float | None
    thermal_levels: list[str]
    findings: list[Finding]


def total(path: Path) -> LogTotals:
    with open_text(path) as file:
        head = file.read(2**16)
        reader = PlistReader() if "<?xml" in head or "<plist" in head else TextReader()

        def samples() -> Iterator[PowerSample]:
            block, since_sample = head, 0
            while block and since_sample <= 2 * MAX_SAMPLE_BYTES:
                since_sample += len(block)
                for sample in reader.feed(block.encode(errors="replace")):
                    since_sample = 0
                    yield sample
                block = file.read(2**18)
            if block:
                raise RunError(
                    f"{path} goes on past the limit of {MAX_SAMPLE_BYTES // 2**20} MiB for one sample. "
                    "Is it a powermetrics log?"
                )
            yield from reader.finish()

        # Totals are kept for each set of rails, so that a sample cut short can be told from the usual ones.
        counts, sums, levels = Counter[frozenset[str]](), dict[frozenset[str], dict[str, float]](), dict[str, None]()
        for sample in samples():
            counts[rails := frozenset(sample.joules)] += 1
            group = sums.setdefault(rails, dict.fromkeys([*rails, "seconds"], 0.0))
            for name, value in (sample.joules | {"seconds": sample.elapsed_ns / 1e9}).items():
                group[name] += value
            levels |= {sample.thermal: None} if sample.thermal else {}
    if not counts:
        raise RunError(
            f"{path} holds no complete powermetrics sample. Record with: sudo powermetrics -s cpu_power,gpu_power"
        )
    usual = max(counts, key=lambda rails: (counts[rails], len(rails)))
    whole = [rails for rails in counts if rails >= usual]
    joules = {rail: sum(sums[rails][rail] for rails in whole) for rail in usual}
    elapsed_s, used = sum(sums[rails]["seconds"] for rails in whole), sum(counts[rails] for rails in whole)
    damaged, findings = reader.damaged + counts.total() - used, []
    if joules.get("cpu") == 0 and elapsed_s >= 1:
        del joules["cpu"]
        findings.append(codes.DEAD_RAIL.of("The CPU rail reads zero throughout, so its counter was not working."))
    elif missing := [rail.upper() for rail in RAILS if rail not in joules]:
        findings.append(codes.MISSING_RAIL.of(f"This log has no {', '.join(missing)} rail."))
    if damaged:
        findings.append(
            codes.DAMAGED_SAMPLES.of(
                f"{units.plural(damaged, 'sample')} damaged or cut short, and left out of the totals."
            )
        )
    total_j = sum(joules[rail] for rail in RAILS) if all(rail in joules for rail in RAILS) else None
    return LogTotals(
        format="plist" if isinstance(reader, PlistReader) else "text",
        hw_model=reader.facts.get("hw_model") or None,
        os_build=reader.facts.get("os_build") or None,
        samples=used,
        damaged_samples=damaged,
        elapsed_s=elapsed_s,
        cpu_j=joules.get("cpu"),
        gpu_j=joules.get("gpu"),
        ane_j=joules.get("ane"),
        dram_j=joules.get("dram"),
        total_j=total_j,
        mean_w=total_j / elapsed_s if total_j is not None and elapsed_s else None,
        thermal_levels=list(levels),
        findings=findings,
    )
