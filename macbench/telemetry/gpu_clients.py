"""GPU time by process."""

import re
from collections import Counter

from macbench.telemetry import darwin


def _nanoseconds(listing: str) -> Counter[tuple[int, str]]:
    """By process and client. WindowServer is left out: it is billed for other programs' long command buffers."""
    used = Counter[tuple[int, str]]()
    for block in listing.split("+-o ")[1:]:
        creator = re.search(r'"IOUserClientCreator" = "pid (\d+), ([^"]*)"', block)
        client = re.search(r"\bid (0x\w+)", block.partition("\n")[0])
        if creator and creator[2] != "WindowServer":
            times = re.findall(r'"accumulatedGPUTime" ?= ?(\d+)', block)
            used[int(creator[1]), client[1] if client else ""] += sum(map(int, times))
    return used


class OtherGpuTime:
    """A total that only grows, though clients come and go."""

    def __init__(self) -> None:
        self._last, self._total_ns = Counter[tuple[int, str]](), 0

    def read_s(self, ours: set[int]) -> float | None:
        if not (listing := darwin.output("/usr/sbin/ioreg", "-r", "-c", "AGXDeviceUserClient", "-l", "-w", "0")):
            return None
        now = _nanoseconds(listing)
        self._total_ns += sum(grown for (pid, _), grown in (now - self._last).items() if pid not in ours)
        self._last = now
        return self._total_ns / 1e9
