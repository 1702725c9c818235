"""The System Management Controller's keys, and the HID thermometers that older systems have instead."""

import ctypes
import math
import struct
from collections.abc import Callable
from ctypes import c_size_t, c_uint32
from functools import partial

from macbench.telemetry.apple.foundation import Library, Missing, cf, items, make, string, text
from macbench.telemetry.apple.iokit import entries, iokit

Gauge = Callable[[], float | None]
# Key, data size, data type, result, command, index and data, in the 80 bytes that go both ways.
_MESSAGE = struct.Struct("<I24xII4xBxBxI32s")
_SELECTOR, _READ, _KEY_AT, _KEY_INFO = 2, 5, 8, 9
_FORMATS = {"flt ": ("<f", 1), "ui8 ": (">B", 1), "ui16": (">H", 1), "ui32": (">I", 1), "fpe2": (">H", 4)}
_MOST_KEYS = 10_000
_TEMPERATURE_EVENT = 15


def _letters(code: int) -> str:
    return code.to_bytes(4, "big").decode("latin-1")


class Smc:
    def __init__(self) -> None:
        task = Library("/usr/lib/libSystem.B.dylib", mach_task_self=(c_uint32,)).mach_task_self()
        self._connection, self._reply = c_uint32(), ctypes.create_string_buffer(_MESSAGE.size)
        entry = next(entries("AppleSMC", "AppleSMCKeysEndpoint"), None)
        if not entry or iokit.IOServiceOpen(entry, task, 0, ctypes.byref(self._connection)):
            raise Missing("this machine has no SMC")

    def _call(self, command: int, code: int = 0, size: int = 0, index: int = 0) -> tuple[int, int, int, bytes] | None:
        request, room = _MESSAGE.pack(code, size, 0, 0, command, index, b""), c_size_t(_MESSAGE.size)
        failed = iokit.IOConnectCallStructMethod(self._connection, _SELECTOR, request, len(request), self._reply, room)
        code, size, kind, result, _, _, data = _MESSAGE.unpack(self._reply)
        return None if failed or result else (code, size, kind, data)

    def keys(self) -> list[str]:
        counter = self.gauge("#KEY")
        count = min(int((counter and counter()) or 0), _MOST_KEYS)
        return [_letters(reply[0]) for index in range(count) if (reply := self._call(_KEY_AT, index=index))]

    def gauge(self, key: str, only: str | None = None) -> Gauge | None:
        """What reads a key, if it exists and holds a number (of the type `only`, if that is given)."""
        code = int.from_bytes(key.encode("latin-1"), "big")
        if not (info := self._call(_KEY_INFO, code)):
            return None
        size, kind = info[1], _letters(info[2])
        if kind not in _FORMATS or only not in (None, kind):
            return None
        return partial(self._read, code, size, *_FORMATS[kind])

    def _read(self, code: int, size: int, layout: str, divisor: int) -> float | None:
        reply = self._call(_READ, code, size)
        value = struct.unpack_from(layout, reply[3])[0] / divisor if reply else math.nan
        return value if math.isfinite(value) else None


def hid() -> list[tuple[str, Gauge]]:
    """Each thermometer's name, and what reads it."""
    if not (client := iokit.IOHIDEventSystemClientCreate(None)):
        return []
    iokit.IOHIDEventSystemClientSetMatching(client, make({"PrimaryUsagePage": 0xFF00, "PrimaryUsage": 5}))
    return [
        (text(iokit.IOHIDServiceClientCopyProperty(service, string("Product"))), partial(_hid_celsius, service))
        for service in items(iokit.IOHIDEventSystemClientCopyServices(client))
    ]


def _hid_celsius(service: int) -> float | None:
    if not (event := iokit.IOHIDServiceClientCopyEvent(service, _TEMPERATURE_EVENT, 0, 0)):
        return None
    celsius: float = iokit.IOHIDEventGetFloatValue(event, _TEMPERATURE_EVENT << 16)
    cf.CFRelease(event)
    return celsius
