"""Everything that watches the machine during a run, behind one object."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from macbench.base.children import Child
from macbench.base.errors import RunError
from macbench.core.records import RAILS, Conditions, Power, Telemetry, heat_rank
from macbench.telemetry import darwin, machine, power, processes
from macbench.telemetry.heat import Heat

_READ_EVERY_S = 1.0
_PIPE_DELAY_NS = 30_000_000


class Monitor:
    def __init__(self) -> None:
        self.sources = power.Samplers(self._store)
        self.failure: RunError | None = None
        self._sink: Callable[[Telemetry], None] | None = None
        self._watcher = processes.Watcher()
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._awake: Child | None = None
        self._baseline_bytes: int | None = None

    def start(self, wanted: str, local: bool = True) -> None:
        if darwin.is_mac():
            with contextlib.suppress(OSError):  # a sleep would still be caught by the clocks
                self._awake = Child([darwin.path("/usr/bin/caffeinate"), "-i", "-s", "-w", str(os.getpid())])
        if local:  # otherwise each point says why it has no energy
            self.sources.start(wanted)
        self._watcher.note_sensors()
        threading.Thread(target=self._keep_reading, name="readings", daemon=True).start()

    def _store(self, record: Telemetry) -> None:
        try:
            if sink := self._sink:
                sink(record)
        except RunError as error:
            self.failure = error  # raised by the main thread

    def _keep_reading(self) -> None:
        while not self._stopped.wait(_READ_EVERY_S):
            with self._lock:
                if self._sink:
                    self._store(self._watcher.read())

    def record_to(self, sink: Callable[[Telemetry], None] | None) -> None:
        with self._lock:
            self._sink = sink

    def before_load(self) -> None:
        self._baseline_bytes = processes.system_memory().system_used_bytes

    def watch(self, engine_pid: int | None, loaded_by_us: bool = True) -> None:
        with self._lock:
            self._watcher.watch(engine_pid)
        self._baseline_bytes = self._baseline_bytes if loaded_by_us else None

    def read_now(self) -> None:
        with self._lock:
            self._store(self._watcher.read(thorough=True))

    def note_conditions(self, local: bool) -> None:
        source = self.sources.energy if local else None
        with self._lock:
            other_gpu_s = self._watcher.other_gpu_s()
        supply = machine.supply()._asdict()
        runs = processes.other_runs()
        self._store(
            Conditions(
                t_ns=time.monotonic_ns(),
                power_source=source.name if source else None,
                custom=source.custom if source else False,
                other_gpu_s=other_gpu_s,
                baseline_used_bytes=self._baseline_bytes,
                other_runs=runs,
                local=local,
                **supply,
            )
        )

    def await_cover(self, t_ns: int) -> None:
        """Wait for the power window that holds this moment."""
        if self.sources.energy:
            self.sources.energy.await_arrival(t_ns + _PIPE_DELAY_NS, patience_s=1.5)

    def read_gauges(self) -> None:
        """End their windows here, so that none lies across the edge of a trial or of the idle time."""
        now, gauges = time.monotonic_ns(), [source for source in self.sources.running.values() if source.on_demand]
        for source in gauges:
            source.demand()
        for source in gauges:
            source.await_arrival(now, patience_s=0.1)

    def _fresh(self) -> list[Power]:
        latest = [source.recent[-1] for source in self.sources.running.values() if source.recent]
        return [sample for sample in latest if time.monotonic_ns() - sample.t_ns < 2e9]

    def heat(self) -> Heat:
        fresh = self._fresh()
        levels = [name for name in (darwin.thermal_pressure(), *(sample.thermal for sample in fresh)) if name]
        degrees = (sample.gauge(name) for name in ("gpu_temperature_c", "temperature_c") for sample in fresh)
        return Heat(max(levels, key=heat_rank, default=None), next(filter(None, degrees), None))

    def gauges(self) -> dict[str, float]:
        """The latest of each figure that the live display shows."""
        found: dict[str, float] = {}
        for sample in reversed(self._fresh()):
            values = {"GPU MHz": sample.gpu_mhz, "°C": sample.temperature_c, "fan rpm": sample.fan_rpm}
            if self.sources.energy and sample.source == self.sources.energy.name:
                values = {"W": sum(sample.gauge(f"{rail}_w") or 0 for rail in RAILS)} | values
            found |= {name: value for name, value in values.items() if value is not None}
        return found

    def stop(self) -> None:
        self._stopped.set()
        self.sources.stop()
        if self._awake:
            self._awake.stop()
