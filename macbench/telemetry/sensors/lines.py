"""Power sources that print one JSON object per line: macmon, and macbench's own IOReport reader."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from macbench.telemetry.sensors.powermetrics import MAX_SAMPLE_BYTES, PowerSample

INTERVAL_MS = 250


class _LineReader(ABC):
    def __init__(self) -> None:
        self._rest = b""
        self.damaged = 0

    def feed(self, data: bytes) -> Iterator[PowerSample]:
        *lines, self._rest = (self._rest[:MAX_SAMPLE_BYTES] + data).split(b"\n")
        for line in filter(bytes.strip, lines):
            try:
                if sample := self._sample(json.loads(line)):
                    yield sample
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                self.damaged += 1

    @abstractmethod
    def _sample(self, line: dict[str, Any]) -> PowerSample | None: ...


def _measured(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) and value >= 0 else None


class IOReportReader(_LineReader):
    def _sample(self, line: dict[str, Any]) -> PowerSample:
        return PowerSample(int(line["elapsed_ns"]), {rail: float(joules) for rail, joules in line["joules"].items()})


class MacmonReader(_LineReader):
    _last: datetime | None = None

    def _sample(self, line: dict[str, Any]) -> PowerSample | None:
        """macmon gives watts and no window, so the window is the time since its last line."""
        last, self._last = self._last, datetime.fromisoformat(line["timestamp"])
        if last is None:
            return None
        seconds = (self._last - last).total_seconds()
        if not 0 < seconds < 1.8 * INTERVAL_MS / 1e3:
            raise ValueError("a line was lost, or the wall clock was set")
        # all_power has changed its meaning between releases, so the rails are taken one by one.
        keys = {"cpu": "cpu_power", "gpu": "gpu_power", "ane": "ane_power", "dram": "ram_power"}
        watts = {rail: value for rail, key in keys.items() if (value := _measured(line.get(key))) is not None}
        # An unreadable system figure is reported as 0, or as the chip's.
        if (system := _measured(line.get("sys_power"))) and system != line.get("all_power"):
            watts["system"] = system
        temperatures = [_measured(value) or 0 for value in (line.get("temp") or {}).values()]
        return PowerSample(
            round(seconds * 1e9),
            {rail: value * seconds for rail, value in watts.items()},
            gpu_mhz=_measured(line.get("gpu_freq_mhz") or (line.get("gpu_usage") or [0])[0]) or None,
            gpu_active=_measured(line.get("gpu_active_ratio")),
            temperature_c=max((value for value in temperatures if 10 < value <= 150), default=None),
            fan_rpm=max((_measured(fan.get("rpm")) or 0.0 for fan in line.get("fans") or []), default=None),
        )
