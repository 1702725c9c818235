"""Whether the machine has cooled enough for a trial."""

from collections import deque
from typing import NamedTuple

from macbench.core.records import HOT_C, heat_rank

_COOL_C = 50.0
_NEAR_C = 5.0
_NEAR_COLD_C = 2.0


class Heat(NamedTuple):
    thermal: str | None
    temperature_c: float | None  # the GPU's, if it has a thermometer


class _Slope(NamedTuple):
    """A temperature has levelled off when it falls by less than this."""

    drop_c: float
    within_s: float


# A hot machine is waited for until it has all but stopped cooling. A warm one only sheds the die's own heat.
_LEVEL_WHEN_HOT = _Slope(0.8, 8.0)
_LEVEL_WHEN_WARM = _Slope(1.0, 1.0)
_LEVEL_WHEN_COLD = _Slope(0.5, 30.0)


class Cooling:
    """A run's cool-downs. It learns the temperature at which this machine rests."""

    def __init__(self, start: Heat, cold: bool = False) -> None:
        """A soak times the case filling with heat, so it needs a `cold` start, not just a cool die."""
        self._cold, self._thermal = cold, "Nominal" if cold else start.thermal
        rested = start.temperature_c and start.temperature_c < (_COOL_C if cold else HOT_C)
        self._rests_at_c = start.temperature_c if start.temperature_c and rested else 0.0
        self.begin()

    def begin(self) -> None:
        self._seen: deque[tuple[float, float]] = deque()
        self._was_hot = False

    def obstacle(self, heat: Heat, now_s: float) -> str | None:
        """Why to wait longer."""
        falling = heat.temperature_c is not None and self._is_falling(heat.temperature_c, now_s)
        if self._pressure_is_up(heat):
            return f"thermal pressure is {heat.thermal}, not {self._thermal}"
        return f"the chip is at {heat.temperature_c:.0f} °C" if falling else None

    def matters(self, heat: Heat) -> bool:
        """Whether cutting the wait short is worth a warning."""
        if self._cold and self._rests_at_c and (heat.temperature_c or 0) > self._rests_at_c + _NEAR_C:
            return True
        return self._pressure_is_up(heat) or (heat.temperature_c or 0) >= HOT_C

    def _pressure_is_up(self, heat: Heat) -> bool:
        return bool(heat.thermal and self._thermal and heat_rank(heat.thermal) > heat_rank(self._thermal))

    def _is_falling(self, celsius: float, now_s: float) -> bool:
        """Taken to be so until it has been watched for long enough to tell."""
        self._rests_at_c = min(self._rests_at_c, celsius)
        if celsius <= (self._rests_at_c + _NEAR_COLD_C if self._cold else max(self._rests_at_c + _NEAR_C, _COOL_C)):
            return False
        self._was_hot = self._was_hot or celsius >= HOT_C
        level, seen = _LEVEL_WHEN_HOT if self._was_hot else _LEVEL_WHEN_WARM, self._seen
        level = _LEVEL_WHEN_COLD if self._cold else level
        seen.append((now_s, celsius))
        while len(seen) > 1 and now_s - seen[1][0] >= level.within_s:
            seen.popleft()
        # The peak, because a thermometer goes on rising for a moment after the load has ended.
        if now_s - seen[0][0] < level.within_s or max(past for _, past in seen) - celsius >= level.drop_c:
            return True
        if self._was_hot or self._cold:
            self._rests_at_c = celsius
        return False
