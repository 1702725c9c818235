"""macmon, an optional program that needs no password."""

import math
import shutil
from datetime import datetime
from typing import Any

from macbench.telemetry import darwin
from macbench.telemetry.sensors.lines import LineReader
from macbench.telemetry.sensors.spec import INTERVAL_MS, Launch, PowerSample, Unavailable, is_temperature


def launch() -> Launch:
    if not darwin.is_mac():
        raise Unavailable("needs macOS")
    if not (program := shutil.which("macmon") or shutil.which(darwin.path("/opt/homebrew/bin/macmon"))):
        raise Unavailable("is not installed")
    return Launch("macmon", [program, "pipe", "-i", str(INTERVAL_MS)], MacmonReader())


def _measured(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) and value >= 0 else None


class MacmonReader(LineReader):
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
        reported = {key: _measured(value) or 0 for key, value in (line.get("temp") or {}).items()}
        degrees = {key: value for key, value in reported.items() if is_temperature(value)}
        names = {"cpu_temp_avg": "cpu_temperature_c", "gpu_temp_avg": "gpu_temperature_c"}
        return PowerSample(
            round(seconds * 1e9),
            {rail: value * seconds for rail, value in watts.items()},
            gpu_mhz=_measured(line.get("gpu_freq_mhz") or (line.get("gpu_usage") or [0])[0]) or None,
            gpu_active=_measured(line.get("gpu_active_ratio")),
            temperature_c=max(degrees.values(), default=None),
            fan_rpm=max((_measured(fan.get("rpm")) or 0.0 for fan in line.get("fans") or []), default=None),
            gauges={name: degrees[key] for key, name in names.items() if key in degrees},
        )
