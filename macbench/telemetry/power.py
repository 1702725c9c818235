"""Choosing the sensors of a run."""

import contextlib
import subprocess
import sys
from collections.abc import Callable

from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.records import Power
from macbench.telemetry import darwin
from macbench.telemetry.sampler import Sampler
from macbench.telemetry.sensors import powermetrics
from macbench.telemetry.sensors.registry import GAUGES, METERS
from macbench.telemetry.sensors.spec import NeedsPassword, SensorSpec, Unavailable


def ask_for_password() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print("Measuring energy here needs powermetrics, which runs as root. --power none goes without.", file=sys.stderr)
    return subprocess.run([darwin.path("/usr/bin/sudo"), "-v"], check=False).returncode == 0


class Samplers:
    def __init__(self, sink: Callable[[Power], None]) -> None:
        self.energy: Sampler | None = None
        self.running: dict[SensorSpec, Sampler] = {}
        self.findings: list[Finding] = []
        self._sink = sink

    def start(self, wanted: str) -> None:
        """`wanted` names the source of energy. Clock and heat are read whichever it is: the cool-down needs them."""
        for sensor in GAUGES:
            with contextlib.suppress(Unavailable):
                self._start(sensor)
        if wanted == "none":
            self.findings.append(codes.NO_ENERGY.of("Energy was not measured, because of --power none."))
        else:
            self._choose_energy(wanted)
        self._drop_needless()
        if self.energy and not powermetrics.custom_program():
            for sensor in METERS:
                if self._adds_to(sensor, list(self.running)):
                    with contextlib.suppress(Unavailable):
                        self._start(sensor)
            self._drop_needless()

    def _start(self, sensor: SensorSpec) -> Sampler:
        self.running[sensor] = Sampler(sensor.launch(), self._sink)
        return self.running[sensor]

    def _choose_energy(self, wanted: str) -> None:
        """A password is asked for only when no source works without one."""
        custom = powermetrics.custom_program()
        reasons: dict[SensorSpec, Unavailable] = {}

        def attempt(sensor: SensorSpec) -> bool:
            self._drop(sensor)
            try:
                self._start(sensor).check_rails()
                self.energy = self.running[sensor]
            except Unavailable as reason:
                reasons[sensor] = reason
                if "temperature" not in sensor.provides:
                    self._drop(sensor)
            return bool(self.energy)

        if wanted != "auto":
            sensors = [sensor for sensor in METERS if sensor.name == wanted]
        else:
            sensors = METERS[:1] if custom else METERS
        if any(map(attempt, sensors)):
            return
        locked = [sensor for sensor, reason in reasons.items() if isinstance(reason, NeedsPassword)]
        if locked and ask_for_password() and any(map(attempt, locked)):
            return
        if not darwin.is_mac() and not custom and wanted == "auto":
            self.findings.append(codes.NO_ENERGY.of("Energy was not measured: power readings need a Mac."))
            return
        said = "; ".join(f"{'the custom power source' if custom else s.name} {why}" for s, why in reasons.items())
        remedy = "`macbench doctor` shows how to get power readings."
        self.findings.append(codes.NO_ENERGY.of(f"Energy was not measured: {said}.", remedy, "warning"))

    @staticmethod
    def _adds_to(sensor: SensorSpec, others: list[SensorSpec]) -> bool:
        """Whether a meter is worth running only for its thermometers."""
        return "temperature" in sensor.provides and not any("temperature" in other.provides for other in others)

    def _drop_needless(self) -> None:
        for sensor, sampler in list(self.running.items()):
            try:
                sampler.await_sample()
            except Unavailable:
                self._drop(sensor)
                continue
            others = [other for other in self.running if other is not sensor]
            if sensor in METERS and sampler is not self.energy and not self._adds_to(sensor, others):
                self._drop(sensor)

    def _drop(self, sensor: SensorSpec) -> None:
        if sampler := self.running.pop(sensor, None):
            sampler.stop()

    def stop(self) -> None:
        for sensor in list(self.running):
            self._drop(sensor)
