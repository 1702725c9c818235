"""CPU and GPU temperature, fans and the whole system's watts, without root."""

import contextlib
import re
from typing import Any

from macbench.telemetry import darwin
from macbench.telemetry.apple import thermometers
from macbench.telemetry.apple.foundation import Missing
from macbench.telemetry.apple.thermometers import Gauge, Smc
from macbench.telemetry.sensors import lines
from macbench.telemetry.sensors.spec import Launch, is_temperature

# The usual keys, then those that the M3 family has instead. Ts?P mostly ignores load.
_KEYS = {"cpu": (r"T[pe]..|Ts.[^P]", r"Tf[04]."), "gpu": (r"Tg..", r"Tf[12].")}
_HID_NAMES = {"cpu": ("pACC MTR Temp Sensor", "eACC MTR Temp Sensor"), "gpu": ("GPU MTR Temp Sensor",)}
_MOST_THERMOMETERS = 16


def launch() -> Launch:
    return lines.own("smc", "macbench.telemetry.sensors.smc", on_demand=True)


def _thermometers(smc: Smc, keys: list[str], patterns: tuple[str, ...]) -> list[Gauge]:
    for pattern in patterns:
        if found := [gauge for key in keys if re.fullmatch(pattern, key) and (gauge := smc.gauge(key, "flt "))]:
            # A large chip has a hundred and each is a call to the kernel, so an even spread stands for them.
            return found[:: -(-len(found) // _MOST_THERMOMETERS)]
    return []


def _heat(groups: dict[str, list[Gauge]], fans: list[Gauge]) -> dict[str, Any]:
    means = {}
    for part, gauges in groups.items():
        if degrees := [celsius for read in gauges if is_temperature(celsius := read() or 0)]:
            means[f"{part}_temperature_c"] = round(sum(degrees) / len(degrees), 2)
    speeds = [rpm for read in fans if (rpm := read()) is not None]
    return {"gauges": means, "temperature_c": max(means.values(), default=None), "fan_rpm": max(speeds, default=None)}


def _open() -> lines.Probe:
    groups: dict[str, list[Gauge]] = {}
    fans: list[Gauge] = []
    supplies: list[Gauge] = []
    with contextlib.suppress(Missing):
        smc = Smc()
        keys = smc.keys()
        groups = {part: _thermometers(smc, keys, patterns) for part, patterns in _KEYS.items()}
        fans = [gauge for key in keys if re.fullmatch(r"F\dAc", key) and (gauge := smc.gauge(key))]
        # The last two measure the supply, which on a laptop also charges the battery.
        has_battery = "InternalBattery" in darwin.output("/usr/bin/pmset", "-g", "batt")
        supplies = list(filter(None, map(smc.gauge, ["PSTR"] if has_battery else ["PSTR", "PDTR", "PD0R"])))
    if not groups.get("cpu"):
        with contextlib.suppress(Missing):
            named = thermometers.hid()
            for part, prefixes in _HID_NAMES.items():
                groups[part] = groups.get(part) or [gauge for name, gauge in named if name.startswith(prefixes)]
    if not (any(groups.values()) or fans or supplies):
        raise Missing("this machine has no thermometers")

    def probe() -> dict[str, Any]:
        heat = _heat(groups, fans)
        system = next(({"system_w": watts} for read in supplies if (watts := read() or 0) > 0), {})
        return heat | {"gauges": heat["gauges"] | system}

    return probe


if __name__ == "__main__":
    lines.serve(_open, lines.GAUGE_INTERVAL_MS)
