"""The waits around a trial: cooling before it, idle power beside it, and rest after a soak."""

import time
from collections.abc import Callable

from macbench.base import units
from macbench.core import codes
from macbench.core.plan import Plan, Point
from macbench.core.progress import Progress
from macbench.core.records import Mark
from macbench.runner.recorder import Recorder
from macbench.telemetry.monitor import Monitor

_SETTLE_S = 0.5
_IDLE_S = 2.0


class Pacer:
    def __init__(self, plan: Plan, monitor: Monitor, recorder: Recorder, progress: Progress) -> None:
        self._plan, self._monitor, self._recorder, self._progress = plan, monitor, recorder, progress
        self._start_heat, self._ticked = monitor.heat(), 0.0

    def cool(self) -> None:
        deadline = time.monotonic() + self._plan.cooldown
        while (reason := self._monitor.heat().above(self._start_heat)) and (left := deadline - time.monotonic()) > 0:
            self._progress.doing(f"cooling down, at most {units.clock(self._plan.cooldown)}: {reason}")
            self._pause(min(1.0, left))
        if reason:
            self._recorder.note(codes.STARTED_WARM.of(f"A trial began before the machine had cooled ({reason})."))

    def idle(self, arriving: bool) -> None:
        """Quiet on both sides of a trial lets the windows that straddle its ends be split."""
        self._pause(_SETTLE_S)
        if arriving:
            self._progress.doing("measuring idle power")
            self._recorder.store([Mark("idle_start", time.monotonic_ns())])
            self._pause(_IDLE_S)
            self._recorder.store([Mark("idle_end", time.monotonic_ns())])

    def rest(self, point: Point, has_recovered: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._plan.recovery_limit
        self._progress.doing(f"resting until the burst speed is back, at most {units.clock(self._plan.recovery_limit)}")
        # Checks are brief and far apart, so that they do not keep the chip warm.
        rest_s = min(max((point.duration_s or 0) / 30, 1.0), 20.0)
        while (left := deadline - time.monotonic()) > 0:
            self._pause(min(rest_s, left))
            if has_recovered():
                return

    def on_wait(self) -> None:
        if self._monitor.failure:
            raise self._monitor.failure
        if time.monotonic() - self._ticked >= 1:
            self._ticked = time.monotonic()
            self._progress.tick(self._monitor.gauges(), self._monitor.heat().thermal)

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.on_wait()
            time.sleep(min(left, 1.0))
