"""How much memory the GPU may use."""

import re
import subprocess
import sys

from msgspec.structs import replace

from macbench.core.records import Machine

# Metal's limit as a share of the memory on macOS 26 and 27, from each size in GiB upwards.
_SHARES = {512: 0.906, 256: 0.87, 128: 0.84, 64: 0.81, 32: 0.78, 16: 0.74, 0: 2 / 3}
_OLDER_SHARES = {36: 0.75, 0: 2 / 3}


def ask_metal() -> int | None:
    """In a child, so that no GPU client stays open in this process, and a crash costs only the answer."""
    command = [sys.executable, "-P", "-m", "macbench.telemetry.apple.metal"]
    try:
        said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=15, check=False).stdout
        return int(said) or None
    except (ValueError, subprocess.TimeoutExpired):
        return None


def usual_bytes(memory_bytes: int, system: str) -> int:
    if not (version := re.match(r"macOS (\d+)", system)):
        return memory_bytes * 3 // 4
    shares = _SHARES if int(version[1]) >= 26 else _OLDER_SHARES
    return round(memory_bytes * next(share for gib, share in shares.items() if memory_bytes >= gib * 2**30))


def with_limit(machine: Machine, metal_bytes: int | None) -> Machine:
    if machine.wired_limit_mb:
        limit, source = machine.wired_limit_mb * 2**20, "iogpu.wired_limit_mb"
    elif metal_bytes:
        limit, source = metal_bytes, "metal"
    else:
        limit, source = usual_bytes(machine.memory_bytes, machine.os), "table"
    return replace(machine, gpu_memory_bytes=limit, gpu_memory_source=source)
