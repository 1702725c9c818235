"""The GPU's clock, activity and thermal cap, and whether the Neural Engine is awake, from time spent in each state."""

import contextlib
import struct
from typing import Any

from macbench.telemetry.apple import channels, iokit
from macbench.telemetry.apple.foundation import Missing, data
from macbench.telemetry.sensors import lines
from macbench.telemetry.sensors.spec import Launch


def launch() -> Launch:
    return lines.own("states", "macbench.telemetry.sensors.states", on_demand=True)


class _States:
    def __init__(self, group: str, subgroup: str, name: str) -> None:
        self._subscription = channels.Subscription(channels.group(group, subgroup), name.__eq__)
        self.names: list[str] = []
        self._ticks: list[int] = []

    def shares(self) -> dict[str, float]:
        """Of the time since the last call, for each state that had any."""
        before, each = self._ticks, []
        for _, channel in self._subscription.sample():
            self.names = self.names or channels.state_names(channel)
            each.append(channels.residencies(channel))
        self._ticks = [sum(ticks) for ticks in zip(*each, strict=False)]
        spent = {name: new - old for name, old, new in zip(self.names, before, self._ticks, strict=False) if new != old}
        if min(spent.values(), default=0) <= 0:
            return {}
        return {name: ticks / sum(spent.values()) for name, ticks in spent.items()}


def _mhz_of_states() -> dict[str, float]:
    """The table is in the order of the states, which is not that of their speeds. Its unit varies with the chip."""
    with contextlib.suppress(Missing):
        for entry in iokit.entries("AppleARMIODevice", "pmgr", "pmgr-child"):
            table = data(iokit.entry_property(entry, "voltage-states9"))
            frequencies = [frequency for frequency, _ in struct.iter_unpack("<II", table[: len(table) // 8 * 8])]
            if any(frequencies):
                per_mhz = 1e6 if max(frequencies) > 1e8 else 1e3
                return {f"P{state}": frequency / per_mhz for state, frequency in enumerate(frequencies) if frequency}
    return {}


def _open() -> lines.Probe:
    gpu = _States("GPU Stats", "GPU Performance States", "GPUPH")
    cap = _States("GPU Stats", "CLTM-induced GPU Performance States", "GPU_CLTM")
    ane = _States("ANE", "IOP State", "status")
    gpu.shares()
    if not gpu.names:
        raise Missing("this machine has no GPU states")
    mhz = _mhz_of_states()

    def probe() -> dict[str, Any]:
        fields: dict[str, Any] = {"gauges": {}}
        if shares := gpu.shares():
            shares.pop("OFF", None)
            fields["gpu_active"] = active = sum(shares.values())
            # Time in a state that the table lacks would make the mean a guess.
            if shares and shares.keys() <= mhz.keys():
                fields["gpu_mhz"] = sum(mhz[state] * share for state, share in shares.items()) / active
        if (shares := cap.shares()) and "NO_CLTM" in cap.names:
            fields["gauges"]["gpu_capped"] = 1 - shares.get("NO_CLTM", 0)
        if shares := ane.shares():
            fields["gauges"]["ane_awake"] = shares.get("Running", 0)
        return fields

    return probe


if __name__ == "__main__":
    lines.serve(_open, lines.GAUGE_INTERVAL_MS)
