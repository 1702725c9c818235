"""What this machine is, and how it is powered. Only named fields are copied, so nothing personal can slip in."""

import functools
import platform
import re
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from macbench.base import paths, release
from macbench.core.records import Machine
from macbench.telemetry import darwin, gpu_memory

# Memory bandwidth in GB/s. Where it depends on the variant, the key includes the GPU cores or the memory.
_BANDWIDTH = {
    "M1": 68, "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800,
    "M2": 100, "M2 Pro": 200, "M2 Max": 400, "M2 Ultra": 800,
    "M3": 100, "M3 Pro": 150, "M3 Max/30": 300, "M3 Max/40": 400, "M3 Ultra": 800,
    "M4": 120, "M4 Pro": 273, "M4 Max/32": 410, "M4 Max/40": 546,
    "M5": 153, "M5 Pro": 307, "M5 Max/32": 460, "M5 Max/40": 614, "M5 Ultra": 1228,
    "M6/16 GiB": 153, "M6/24 GiB": 170, "M6/32 GiB": 170,
    "A18 Pro": 60,  # unverified
}  # fmt: skip
_TIERS = [f"hw.perflevel{level}" for level in range(4)]


class Supply(NamedTuple):
    supply: Literal["mains", "battery"] | None
    power_mode: str | None
    adapter_w: int | None


def bandwidth_gb_s(chip: str, gpu_cores: int | None, memory_bytes: int = 0) -> float | None:
    name = chip.removeprefix("Apple ")
    keys = (name, f"{name}/{gpu_cores}", f"{name}/{memory_bytes / 2**30:.0f} GiB")
    return next((_BANDWIDTH[key] for key in keys if key in _BANDWIDTH), None)


@functools.cache
def identify() -> Machine:
    return _mac() if darwin.is_mac() else _other()


def _mac() -> Machine:
    values = darwin.sysctl(
        "machdep.cpu.brand_string", "hw.model", "hw.memsize", "kern.osversion", "sysctl.proc_translated",
        "kern.hv_vmm_present", "iogpu.wired_limit_mb",
        *(f"{tier}.{key}" for tier in _TIERS for key in ("name", "physicalcpu")),
    )  # fmt: skip

    def number(key: str) -> int | None:
        return int(values[key]) if values.get(key, "").isdigit() else None

    chip, model = values.get("machdep.cpu.brand_string", "unknown"), values.get("hw.model")
    accelerator = darwin.output("/usr/sbin/ioreg", "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator")
    gpu_cores = int(match[1]) if (match := re.search(r'"gpu-core-count" = (\d+)', accelerator)) else None
    cores = {values[f"{tier}.name"]: number(f"{tier}.physicalcpu") or 0 for tier in _TIERS if f"{tier}.name" in values}
    rosetta = number("sysctl.proc_translated") == 1
    memory_bytes, metal_bytes = number("hw.memsize") or psutil.virtual_memory().total, gpu_memory.ask_metal()
    machine = Machine(
        chip=chip,
        model=model,
        os=f"macOS {darwin.os_version()}".strip(),
        os_build=values.get("kern.osversion"),
        memory_bytes=memory_bytes,
        cpu_cores=cores or {"All": psutil.cpu_count(logical=False) or 1},
        gpu_cores=gpu_cores,
        bandwidth_gb_s=bandwidth_gb_s(chip, gpu_cores, memory_bytes),
        wired_limit_mb=number("iogpu.wired_limit_mb"),
        metal=bool(metal_bytes) if darwin.stand_in() else platform.machine() == "arm64",
        rosetta=rosetta,
        virtual="Virtual" in f"{chip} {model}" or number("kern.hv_vmm_present") == 1,
        stand_in=darwin.stand_in(),
    )
    return gpu_memory.with_limit(machine, metal_bytes)


def _other() -> Machine:
    cpuinfo = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"^model name\s*: (.+)", cpuinfo, re.M)
    return Machine(
        chip=name[1] if name else platform.machine(),
        os=platform.system(),
        os_build=platform.release().partition("-")[0],
        memory_bytes=psutil.virtual_memory().total,
        cpu_cores={"All": psutil.cpu_count() or 1},
        virtual=" hypervisor" in cpuinfo,
    )


def versions() -> dict[str, str]:
    return {
        "macbench": release.VERSION,
        "macbench source": paths.source_digest(),
        "python": platform.python_version(),
    }


def fast_cores(machine: Machine) -> int | None:
    """Apple's cores other than the efficiency ones, which would only hold a thread pool back."""
    return sum(count for tier, count in machine.cpu_cores.items() if tier not in ("Efficiency", "All")) or None


def usable_memory_bytes(machine: Machine) -> int:
    """What a model can take without paging."""
    return machine.gpu_memory_bytes or gpu_memory.with_limit(machine, None).gpu_memory_bytes or 0


def supply() -> Supply:
    drawing = re.search(r"Now drawing from '(\w+)", darwin.output("/usr/bin/pmset", "-g", "batt"))
    modes = dict(re.findall(r"^\s*(lowpowermode|powermode)\s+(\d)", darwin.output("/usr/bin/pmset", "-g"), re.M))
    mode = modes.get("powermode") or modes.get("lowpowermode")
    adapter = re.search(r"Wattage = (\d+)", darwin.output("/usr/bin/pmset", "-g", "adapter"))
    return Supply(
        None if not drawing else "mains" if drawing[1] == "AC" else "battery",
        {"0": "automatic", "1": "low", "2": "high"}.get(mode or ""),
        int(adapter[1]) if adapter else None,
    )
