"""Reads the chip's energy counters without root, and prints them as JSON lines.

IOReport is a private library, so this runs as a program of its own: a crash costs only the energy figure.
"""

import ctypes
import functools
import json
import re
import sys
import time
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_long, c_uint32, c_uint64, c_void_p
from typing import Any

from macbench.telemetry import darwin
from macbench.telemetry.sensors.lines import INTERVAL_MS

_UTF8 = 0x08000100
_JOULES = {"mJ": 1e-3, "uJ": 1e-6, "nJ": 1e-9}
# Whole names only: per-core, cluster and SRAM channels are parts of these, and GPU0 repeats GPU Energy.
_RAILS = {
    "cpu": r".*CPU Energy",
    "gpu": r"GPU Energy",
    "ane": r"(DIE_\d+_)?ANE(\d+(_\d+)?)?",
    "dram": r"(DIE_\d+_)?DRAM(\d+(_\d+)?)?",
}
_CORE_FOUNDATION = {
    "CFStringCreateWithCString": (c_void_p, c_void_p, c_char_p, c_uint32),
    "CFStringGetCString": (c_bool, c_void_p, c_char_p, c_long, c_uint32),
    "CFDictionaryGetValue": (c_void_p, c_void_p, c_void_p),
    "CFDictionaryCreateMutableCopy": (c_void_p, c_void_p, c_long, c_void_p),
    "CFArrayGetCount": (c_long, c_void_p),
    "CFArrayGetValueAtIndex": (c_void_p, c_void_p, c_long),
    "CFRelease": (None, c_void_p),
}
_IOREPORT = {
    "IOReportCopyChannelsInGroup": (c_void_p, c_void_p, c_void_p, c_uint64, c_uint64, c_uint64),
    "IOReportCreateSubscription": (c_void_p, c_void_p, c_void_p, ctypes.POINTER(c_void_p), c_uint64, c_void_p),
    "IOReportCreateSamples": (c_void_p, c_void_p, c_void_p, c_void_p),
    "IOReportChannelGetChannelName": (c_void_p, c_void_p),
    "IOReportChannelGetUnitLabel": (c_void_p, c_void_p),
    "IOReportSimpleGetIntegerValue": (c_int64, c_void_p, c_int32),
}


@functools.cache
def rail_of(channel: str) -> str | None:
    return next((rail for rail, pattern in _RAILS.items() if re.fullmatch(pattern, channel)), None)


def _bind(path: str, signatures: dict[str, Any]) -> ctypes.CDLL:
    if not (library := darwin.library(path)):
        sys.exit(f"{path} cannot be loaded")
    for name, (result, *arguments) in signatures.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


class _Group:
    def __init__(self, group: bytes, subgroup: bytes | None) -> None:
        self._cf = _bind("/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation", _CORE_FOUNDATION)
        self._io = _bind("/usr/lib/libIOReport.dylib", _IOREPORT)
        self._key, self._subscribed, self._subscription = self._string(b"IOReportChannels"), c_void_p(), None
        if channels := self._io.IOReportCopyChannelsInGroup(
            self._string(group), subgroup and self._string(subgroup), 0, 0, 0
        ):
            wanted = self._cf.CFDictionaryCreateMutableCopy(None, 0, channels)
            self._subscription = self._io.IOReportCreateSubscription(
                None, wanted, ctypes.byref(self._subscribed), 0, None
            )

    def _string(self, text: bytes) -> int:
        return int(self._cf.CFStringCreateWithCString(None, text, _UTF8))

    def _text(self, string: int | None) -> str:
        buffer = ctypes.create_string_buffer(128)
        found = string and self._cf.CFStringGetCString(string, buffer, len(buffer), _UTF8)
        return buffer.value.decode(errors="replace").strip() if found else ""

    def _channels(self, sample: int) -> Iterator[int]:
        array = self._cf.CFDictionaryGetValue(sample, self._key)
        return (
            self._cf.CFArrayGetValueAtIndex(array, i) for i in range(self._cf.CFArrayGetCount(array) if array else 0)
        )

    def read(self) -> dict[str, float]:
        """Joules since an arbitrary origin."""
        totals: dict[str, float] = {}
        if not self._subscription or not self._subscribed:
            return totals
        if sample := self._io.IOReportCreateSamples(self._subscription, self._subscribed, None):
            for channel in self._channels(sample):
                name = self._text(self._io.IOReportChannelGetChannelName(channel))
                if not (rail := rail_of(name)):
                    continue
                unit = _JOULES.get(self._text(self._io.IOReportChannelGetUnitLabel(channel)))
                value = self._io.IOReportSimpleGetIntegerValue(channel, 0)
                if unit and value >= 0:  # INT64_MIN marks a channel that is not a counter
                    totals[rail] = totals.get(rail, 0.0) + value * unit
            self._cf.CFRelease(sample)
        return totals


def main() -> None:
    groups = [_Group(b"Energy Model", None)]
    if not (before := groups[0].read()):
        sys.exit("this machine has no energy counters")
    if not {"ane", "dram"} <= before.keys():
        groups.insert(0, _Group(b"PMP", b"Energy Counters"))  # where the first M1 keeps these two

    def read() -> tuple[dict[str, float], int]:
        return {rail: joules for group in groups for rail, joules in group.read().items()}, time.monotonic_ns()

    before, then = read()
    while True:
        time.sleep(INTERVAL_MS / 1e3)
        after, now = read()
        joules = {rail: after[rail] - before[rail] for rail in after if after[rail] >= before.get(rail, float("inf"))}
        print(json.dumps({"elapsed_ns": now - then, "joules": joules}), flush=True)
        before, then = after, now


if __name__ == "__main__":
    main()
