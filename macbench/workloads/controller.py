"""The one loop. It submits, stamps and stores; everything else waits until the clock has stopped."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from macbench.base.errors import RunError
from macbench.core.backend import Backend, Chunk, Request
from macbench.core.records import Done, Failure, Phase
from macbench.workloads.arrivals import Arrivals
from macbench.workloads.journal import Journal

_LONGEST_POLL_NS = 250_000_000
_FAILURES_IN_A_ROW = 16


@dataclass
class Controller:
    backend: Backend
    journal: Journal
    timeout_s: float
    clock: Callable[[], int] = time.monotonic_ns

    def drive(
        self, requests: Iterator[Request], arrivals: Arrivals, phase: Phase, duration_s: float | None = None
    ) -> list[Done]:
        """Send until the requests run out or the time is up, then wait for those in flight. Nothing is retried."""
        deadlines: dict[int, int] = {}  # in the order they fall due
        results: list[Done] = []
        upcoming = next(requests, None)
        stop_ns = self.clock() + round(duration_s * 1e9) if duration_s else None
        failures = most_in_flight = 0
        while upcoming or deadlines:
            due = None
            while upcoming:
                now = self.clock()
                due = arrivals.due_ns(now, len(deadlines))
                if stop_ns and due is not None and due >= stop_ns:
                    upcoming = due = None
                if upcoming is None or due is None or due > now:
                    break
                self.journal.sent(upcoming, phase, due, now)
                self.backend.submit(upcoming)
                arrivals.sent()
                deadlines[upcoming.id] = due + round(self.timeout_s * 1e9)
                upcoming, due = next(requests, None), None
            if not upcoming and not deadlines:
                break
            most_in_flight = max(most_in_flight, len(deadlines))
            limits = (due, next(iter(deadlines.values()), None), self.clock() + _LONGEST_POLL_NS)
            events = self.backend.poll(min(limit for limit in limits if limit is not None))
            ended = self.journal.record(events)
            for done in ended:
                del deadlines[done.id]
            for done in ended + self.journal.record(self._expire(deadlines)):
                results.append(done)
                failures = failures + 1 if done.error else 0
            self.journal.flush_if_due(self.clock())
            if failures >= max(_FAILURES_IN_A_ROW, 2 * most_in_flight) and upcoming:
                raise RunError(f"{failures} requests failed in a row ({results[-1].error}). Check the server's log.")
        self.journal.flush()
        return results

    def _expire(self, deadlines: dict[int, int]) -> list[Chunk | Done]:
        expired: list[Chunk | Done] = []
        now = self.clock()
        while deadlines and deadlines[oldest := next(iter(deadlines))] <= now:
            del deadlines[oldest]
            self.backend.cancel(oldest)
            error = f"no complete answer within the --timeout of {self.timeout_s:g} s"
            expired.append(Done(oldest, now, error=error, failure=Failure("timeout")))
        return expired
