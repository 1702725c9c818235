"""Tries every probe for real, and says what works and how to mend what does not."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from macbench.backends import registry
from macbench.backends.servers import profiles
from macbench.backends.servers.server import program
from macbench.base import units
from macbench.base.children import Child
from macbench.base.errors import InputError
from macbench.base.text import scrubbed
from macbench.core.findings import Finding
from macbench.core.records import RAILS, Machine, Power
from macbench.telemetry import darwin, machine, processes
from macbench.telemetry.sampler import Sampler
from macbench.telemetry.sensors import powermetrics
from macbench.telemetry.sensors.registry import METERS
from macbench.telemetry.sensors.spec import NeedsPassword, Unavailable

_PHASE_S = 2.0
_AGREE_WITHIN = 0.15
# Stops by itself, and says when the load has begun.
_LOAD = """
import time
try:
    import mlx.core as mx
    square = mx.ones((2048, 2048) if mx.metal.is_available() else (128, 128))
    work = lambda: mx.eval(square @ square)
except ImportError:
    work = lambda: sum(range(10**5))
work(); print(flush=True); end = time.monotonic() + 10
while time.monotonic() < end: work()
"""


class Check(Struct):
    name: str
    status: Literal["ok", "attention", "absent"]
    detail: str
    fix: str = ""


class Diagnosis(Struct):
    machine: Machine
    versions: dict[str, str]
    checks: list[Check]


def sudoers_line() -> str:
    """With its arguments pinned: a rule for any arguments would let -o overwrite any file as root."""
    return "USER ALL=(root) NOPASSWD: /usr/bin/powermetrics " + " ".join(powermetrics.ARGUMENTS).replace(",", r"\,")


def diagnose() -> Diagnosis:
    identity = machine.identify()
    # Power comes first, while the machine is still at rest.
    metered = list(_power())
    return scrubbed(Diagnosis(identity, machine.versions(), [*_machine(identity), *_sensors(), *metered, *_engines()]))


def _machine(identity: Machine) -> Iterator[Check]:
    described = (
        f"{identity.chip}, {identity.memory_bytes / 2**30:.0f} GB, {identity.os}{', stand-in' * identity.stand_in}"
    )
    if not darwin.is_mac():
        yield Check(
            "Machine",
            "attention",
            described,
            "This is not a Mac: models run on the CPU, without power or heat readings.",
        )
        return
    fix = (
        "Install an arm64 Python; this one runs under Rosetta."
        if identity.rosetta
        else "A virtual machine has no sensors." * identity.virtual
    )
    yield Check("Machine", "attention" if fix else "ok", described, fix)
    known = f"{identity.gpu_cores} GPU cores, {identity.bandwidth_gb_s} GB/s"
    yield (
        Check("Chip", "ok", known)
        if identity.bandwidth_gb_s and identity.gpu_cores
        else Check("Chip", "absent", "its bandwidth or GPU cores are not known")
    )
    supply = machine.supply()
    fix = "Plug the Mac in. " * (supply.supply == "battery") + "Turn Low Power Mode off." * (supply.power_mode == "low")
    detail = f"{supply.supply or 'unknown supply'}, power mode {supply.power_mode or 'unknown'}"
    yield Check("Supply", "attention" if fix else "ok" if supply.supply else "absent", detail, fix.strip())
    try:
        held = (
            subprocess.run([darwin.path("/usr/bin/caffeinate"), "-i", "-t", "1"], timeout=5, check=False).returncode
            == 0
        )
    except (OSError, subprocess.TimeoutExpired):
        held = False
    yield (
        Check("Sleep", "ok", "caffeinate can hold it off")
        if held
        else Check("Sleep", "attention", "caffeinate failed", "Keep the Mac awake yourself.")
    )


def _sensors() -> Iterator[Check]:
    watcher = processes.Watcher()
    watcher.watch(os.getpid())
    reading = watcher.read()
    detail = (
        f"this process has RSS {units.size(reading.rss_bytes)}"
        + f" and footprint {units.size(reading.footprint_bytes)}" * bool(reading.footprint_bytes)
    )
    yield Check(
        "Memory",
        "attention" if darwin.is_mac() and not reading.footprint_bytes else "ok",
        f"{detail}; {units.size(reading.swap_used_bytes)} of swap in use",
    )
    if not reading.thermal:
        yield Check("Thermal pressure", "absent", "no sensor, so trials will not wait for a cool-down")
    else:
        warm = reading.thermal != "Nominal"
        yield Check(
            "Thermal pressure",
            "attention" if warm else "ok",
            reading.thermal,
            "Let the Mac cool before measuring." * warm,
        )


def _mean_w(samples: list[Power], start_ns: int, end_ns: int) -> float | None:
    inside = [sample for sample in samples if sample.t_ns - sample.elapsed_ns >= start_ns and sample.t_ns <= end_ns]
    seconds = sum(sample.elapsed_ns for sample in inside) / 1e9
    return sum(sample.joules.get(rail, 0) for sample in inside for rail in RAILS) / seconds if seconds else None


def _power() -> Iterator[Check]:
    fixes = {
        "powermetrics": (
            f"To allow it without a password, run `sudo visudo -f /etc/sudoers.d/macbench` and add: {sudoers_line()}"
        ),
        "macmon": (
            "For temperatures and fans, and for power without a password: `brew install macmon` (0.9.0 or later)."
        ),
    }
    samples: dict[str, list[Power]] = {}
    with contextlib.ExitStack() as stack:
        for sensor in METERS:
            name = sensor.name
            own: list[Power] = []
            try:
                source = Sampler(sensor.launch(), own.append)
                stack.callback(source.stop)
                source.check_rails()
                samples[name] = own
            except Unavailable as reason:
                curable = isinstance(reason, NeedsPassword) or (name == "macmon" and darwin.is_mac())
                yield Check(name, "absent", str(reason), fixes[name] if curable else "")
        if not samples:
            return
        rest = time.monotonic_ns()
        time.sleep(_PHASE_S)
        rested = time.monotonic_ns()
        load = Child([sys.executable, "-P", "-c", _LOAD], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        stack.callback(load.stop)
        assert load.process.stdout
        with load.process.stdout as pipe:
            pipe.readline()
        loaded = time.monotonic_ns()
        time.sleep(_PHASE_S)
        end = time.monotonic_ns()
    busy_w = {}
    for name, own in samples.items():
        idle, busy = _mean_w(own, rest, rested), _mean_w(own, loaded, end)
        detail = (
            f"{units.figure(idle)} W at rest, "
            f"{units.figure(busy)} W under load{', custom' * own[0].source.startswith('custom')}"
        )
        if idle is None or busy is None or busy < 1.2 * idle + 0.5:
            yield Check(
                name,
                "attention",
                detail,
                (
                    "Its power did not follow the load. "
                    "Close other programs and try again; if it stays so, do not trust it."
                ),
            )
        else:
            busy_w[name] = busy
            yield Check(name, "ok", detail)
    if len(busy_w) > 1:
        gap = max(busy_w.values()) / min(busy_w.values()) - 1
        fix = "Prefer --power powermetrics, and report this with `macbench doctor --json`." * (gap > _AGREE_WITHIN)
        yield Check("Agreement", "attention" if fix else "ok", f"the sources differ by {gap:.0%} under load", fix)


def _engines() -> Iterator[Check]:
    for name, engine in registry.ENGINES.items():
        if hint := engine.install_hint():
            yield Check(name, "absent", "not installed", hint)
            continue
        done = subprocess.run(
            [sys.executable, "-P", "-c", engine.probe], capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            yield Check(
                name,
                "attention",
                (done.stderr.strip().splitlines() or ["it crashed"])[-1],
                "Install macbench again, with an arm64 Python on macOS 14 or later.",
            )
        else:
            yield Check(name, "ok", done.stdout.strip())
    mistakes: list[Finding] = []
    servers = profiles.readable(mistakes)
    yield from (Check("Profiles", "attention", mistake.message) for mistake in mistakes)
    for name, profile in servers.items():
        if profile.tested and profile.install:
            try:
                program(name, profile)
                yield Check(name, "ok", "on the PATH")
            except InputError:
                yield Check(name, "absent", "not on the PATH; only its own backend needs it", profile.install)
