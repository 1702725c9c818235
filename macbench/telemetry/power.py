"""Power sources: starting them, checking that they are alive, and choosing among them."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from macbench.base.children import Child
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.records import RAILS, Power
from macbench.telemetry import darwin
from macbench.telemetry.sensors import lines, powermetrics

NAMES = ("powermetrics", "macmon", "ioreport")
_FIRST_SAMPLE_S = 5.0
_LIVE_WITHIN_NS = 1_000_000_000
_REMEDY = "`macbench doctor` shows how to get power readings."


class Reader(Protocol):
    damaged: int

    def feed(self, data: bytes) -> Iterator[powermetrics.PowerSample]: ...


class Unavailable(Exception):
    """Why a source cannot be used, as the end of a sentence."""


class NeedsPassword(Unavailable):
    pass


class Sampler:
    """A program that prints power samples, read on a thread that stamps each one as it arrives."""

    def __init__(
        self, name: str, command: list[str], reader: Reader, sink: Callable[[Power], None], sudo: bool
    ) -> None:
        self.name, self.reader, self._sink = name, reader, sink
        self.recent: deque[Power] = deque(maxlen=16)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._child = Child(command, sudo=sudo, stdout=subprocess.PIPE, stderr=self._errors)
        except OSError as error:
            self._errors.close()
            raise Unavailable(f"cannot be started ({error.strerror})") from None
        self._thread = threading.Thread(target=self._read, name=name, daemon=True)
        self._thread.start()

    def _read(self) -> None:
        assert self._child.process.stdout
        with self._child.process.stdout as pipe:
            while data := os.read(pipe.fileno(), 2**17):
                now = time.monotonic_ns()
                for sample in self.reader.feed(data):
                    self.recent.append(power := Power(source=self.name, t_ns=now, **vars(sample)))
                    self._sink(power)

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def await_sample(self) -> None:
        deadline = time.monotonic() + _FIRST_SAMPLE_S
        while not self.recent:
            if not self.running:
                self._errors.seek(0)
                said = self._errors.read(2000).decode(errors="replace").strip().splitlines()
                refused = any("sudo:" in line or "sudoers" in line for line in said)
                raise (
                    NeedsPassword("needs sudo")
                    if refused
                    else Unavailable(f"stopped ({said[-1] if said else self._child.fate()})")
                )
            if time.monotonic() > deadline:
                raise Unavailable(f"gave no sample in {_FIRST_SAMPLE_S:.0f} s")
            time.sleep(0.02)

    def check_rails(self) -> None:
        """The sampler itself uses the CPU, so a CPU rail that stays at zero is a dead counter."""
        deadline = time.monotonic() + _FIRST_SAMPLE_S
        while not any(power.joules.get("cpu") for power in list(self.recent)):
            if sum(power.elapsed_ns for power in list(self.recent)) > _LIVE_WITHIN_NS or time.monotonic() > deadline:
                raise Unavailable("reads zero on its CPU rail")
            time.sleep(0.02)
        if missing := [rail.upper() for rail in RAILS if rail not in self.recent[-1].joules]:
            raise Unavailable(f"has no {' or '.join(missing)} rail")

    def await_cover(self, t_ns: int) -> None:
        """Wait for the window that holds this moment."""
        deadline = time.monotonic() + 1.5
        while self.running and self.recent[-1].t_ns < t_ns + 30_000_000 and time.monotonic() < deadline:
            time.sleep(0.02)

    def stop(self) -> None:
        self._child.stop()
        self._thread.join(2)
        self._errors.close()


def start(name: str, sink: Callable[[Power], None]) -> Sampler:
    """Start a source and wait for its first sample. Under a pinned sudoers rule no other probe would work."""
    label, sudo = f"custom ({name} stand-in)" if darwin.stand_in() else name, False
    reader: Reader
    if name == "powermetrics" and (custom := os.environ.get("MACBENCH_POWERMETRICS")):
        label, command, reader = "custom", [custom, *powermetrics.ARGUMENTS], powermetrics.PlistReader()
    elif not darwin.is_mac():
        raise Unavailable("needs macOS")
    elif name == "powermetrics":
        sudo = os.geteuid() != 0 or darwin.stand_in()
        command = [darwin.path("/usr/bin/sudo"), "-n"] * sudo + [
            darwin.path("/usr/bin/powermetrics"),
            *powermetrics.ARGUMENTS,
        ]
        reader = powermetrics.PlistReader()
    elif name == "macmon":
        if not (program := shutil.which("macmon") or shutil.which(darwin.path("/opt/homebrew/bin/macmon"))):
            raise Unavailable("is not installed")
        command, reader = [program, "pipe", "-i", str(lines.INTERVAL_MS)], lines.MacmonReader()
    else:
        major = darwin.os_version().partition(".")[0]
        if not major.isdigit() or int(major) >= 27:
            raise Unavailable("is not used from macOS 27 on, where its counters freeze")
        command, reader = [sys.executable, "-P", "-m", "macbench.telemetry.sensors.ioreport"], lines.IOReportReader()
    source = Sampler(label, command, reader, sink, sudo)
    try:
        source.await_sample()
    except BaseException:
        source.stop()
        raise
    return source


def ask_for_password() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print("Measuring energy here needs powermetrics, which runs as root. --power none goes without.", file=sys.stderr)
    return subprocess.run([darwin.path("/usr/bin/sudo"), "-v"], check=False).returncode == 0


@dataclass
class Samplers:
    energy: Sampler | None = None
    running: list[Sampler] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def stop(self) -> None:
        for source in self.running:
            source.stop()


def choose(wanted: str, sink: Callable[[Power], None], sources: Samplers) -> None:
    """Fill in `sources`, which the caller stops. A password is asked for only when no source works without one."""
    if wanted == "remote":
        return  # each point says why it has no energy
    if wanted == "none":
        sources.findings.append(codes.NO_ENERGY.of("Energy was not measured, because of --power none."))
        return
    custom = bool(os.environ.get("MACBENCH_POWERMETRICS"))
    reasons: dict[str, Unavailable] = {}

    def attempt(name: str) -> bool:
        source = None
        try:
            sources.running.append(source := start(name, sink))
            source.check_rails()
            sources.energy = source
        except Unavailable as reason:
            reasons[name] = reason
            if source and name != "macmon":  # with dead rails, macmon still gives temperatures
                sources.running.remove(source)
                source.stop()
        return bool(sources.energy)

    names = [wanted] if wanted != "auto" else NAMES[:1] if custom else NAMES
    if not any(map(attempt, names)) and isinstance(reasons.get("powermetrics"), NeedsPassword) and ask_for_password():
        attempt("powermetrics")
    if sources.energy and "macmon" not in sources.energy.name and "macmon" not in reasons and not custom:
        with contextlib.suppress(Unavailable):
            sources.running.append(start("macmon", sink))
    if not sources.energy:
        said = "; ".join(
            f"{'the custom power source' if custom else name} {reason}" for name, reason in reasons.items()
        )
        expected = not darwin.is_mac() and not custom and wanted == "auto"
        message = (
            "Energy was not measured: power readings need a Mac."
            if expected
            else f"Energy was not measured: {said}. {_REMEDY}"
        )
        sources.findings.append(codes.NO_ENERGY.of(message, level="note" if expected else "warning"))
