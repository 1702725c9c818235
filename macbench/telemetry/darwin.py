"""The calls that only a Mac can answer. Each gives None, or nothing, when it cannot.

MACBENCH_SYSROOT names a folder that stands in for `/`, so that this path can run on another system. Results made
that way are labelled.
"""

import ctypes
import functools
import os
import subprocess
import sys
import time
from typing import NamedTuple

from macbench.core.records import THERMAL_LEVELS

_THERMAL_KEY = b"com.apple.system.thermalpressurelevel"
_RUSAGE_INFO_V4 = 4


def stand_in() -> bool:
    return bool(os.environ.get("MACBENCH_SYSROOT"))


def is_mac() -> bool:
    return stand_in() or sys.platform == "darwin"


def path(absolute: str) -> str:
    return os.environ.get("MACBENCH_SYSROOT", "") + absolute


def output(program: str, *arguments: str) -> str:
    if not is_mac():
        return ""
    try:
        done = subprocess.run(
            [path(program), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=15,
            env=os.environ | {"LC_ALL": "C"},
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def sysctl(*keys: str) -> dict[str, str]:
    """-i skips keys that this Mac lacks, so values are matched by name and not by position."""
    lines = (line.partition(": ") for line in output("/usr/sbin/sysctl", "-i", *keys).splitlines())
    return {key: value.strip() for key, _, value in lines if value.strip()}


@functools.cache
def os_version() -> str:
    return sysctl("kern.osproductversion").get("kern.osproductversion", "")


def os_major() -> int:
    """0 if it is not known."""
    major = os_version().partition(".")[0]
    return int(major) if major.isdigit() else 0


def library(absolute: str) -> ctypes.CDLL | None:
    """System libraries live in the shared cache and not on disk, so loading is the only test."""
    try:
        return ctypes.CDLL(path(absolute)) if is_mac() else None
    except OSError:
        return None


@functools.cache
def _system() -> ctypes.CDLL | None:
    if system := library("/usr/lib/libSystem.B.dylib"):
        system.notify_register_check.argtypes = [ctypes.c_char_p, ctypes.POINTER(ctypes.c_int)]
        system.notify_get_state.argtypes = [ctypes.c_int, ctypes.POINTER(ctypes.c_uint64)]
        system.proc_pid_rusage.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p]
    return system


@functools.cache
def _thermal_token() -> int | None:
    system, token = _system(), ctypes.c_int()
    return token.value if system and system.notify_register_check(_THERMAL_KEY, ctypes.byref(token)) == 0 else None


def thermal_pressure() -> str | None:
    system, token, state = _system(), _thermal_token(), ctypes.c_uint64()
    if not system or token is None or system.notify_get_state(token, ctypes.byref(state)) != 0:
        return None
    return THERMAL_LEVELS[state.value] if state.value < len(THERMAL_LEVELS) else f"Level {state.value}"


class Usage(NamedTuple):
    footprint_bytes: int
    pageins: int


def usage(pid: int) -> Usage | None:
    # The call takes no length. Flavor 4 fills 296 bytes: a UUID, then 64-bit fields.
    system, fields = _system(), (ctypes.c_uint64 * 64)()
    if not system or system.proc_pid_rusage(pid, _RUSAGE_INFO_V4, ctypes.byref(fields)) != 0:
        return None
    return Usage(footprint_bytes=fields[72 // 8], pageins=fields[48 // 8])


def asleep_ns() -> int:
    """Grows only while the machine sleeps: the gap between a clock that stops then and one that does not."""
    if sys.platform == "darwin":
        return time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW) - time.clock_gettime_ns(time.CLOCK_UPTIME_RAW)
    else:
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()
