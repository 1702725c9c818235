"""A backend on a virtual clock, so that tests can assert exact figures and run ten minutes in a moment."""

import heapq
from itertools import count, islice
from random import Random

from macbench.core import store
from macbench.core.backend import Chunk, Request
from macbench.core.plan import EngineSettings, Plan, Seeds, Target
from macbench.core.records import (
    FORMAT,
    BackendInfo,
    Conditions,
    Done,
    Ended,
    Machine,
    Mark,
    Prepared,
    RunRecord,
    Sizing,
    TrialRecord,
)
from macbench.workloads import arrivals
from macbench.workloads.controller import Controller
from macbench.workloads.journal import Journal

MACHINE = Machine(chip="Virtual", os="Linux", memory_bytes=2**34, cpu_cores={"All": 2})
START_NS = 10**11


class VirtualBackend:
    def __init__(self, ttft_ms=100, tpot_ms=10, slots=10**6):
        """`tpot_ms` may be a function of the seconds since the start."""
        self.now, self.ttft_ms = START_NS, ttft_ms
        self.tpot_ms = tpot_ms if callable(tpot_ms) else lambda _: tpot_ms
        self.free_at, self.future, self.order = [0] * min(slots, 4096), [], count()

    def submit(self, request):
        t_ns = max(self.now, heapq.heappop(self.free_at)) + round(self.ttft_ms * 1e6)
        for index in range(request.max_tokens):
            t_ns += round(self.tpot_ms((t_ns - START_NS) / 1e9) * 1e6) if index else 0
            heapq.heappush(self.future, (t_ns, next(self.order), Chunk(request.id, t_ns, index)))
        done = Done(request.id, t_ns, "length", None, request.prompt_tokens, request.max_tokens, 0)
        heapq.heappush(self.future, (t_ns, next(self.order), done))
        heapq.heappush(self.free_at, t_ns)

    def poll(self, until_ns):
        events = []
        while self.future and self.future[0][0] <= until_ns:
            self.now, _, event = heapq.heappop(self.future)
            events.append(event)
            if isinstance(event, Done):
                return events
        self.now = until_ns
        return events

    def cancel(self, request_id):
        self.future = sorted(entry for entry in self.future if entry[2].id != request_id)


def simulate(
    parent, points, backend=VirtualBackend, telemetry=None, machine=MACHINE, weights=None, model="model", **settings
):
    """A whole run folder. `backend()` makes each trial's backend, and `telemetry(start, end)` gives its samples."""
    target = Target(label="virtual", backend="virtual", model=model, engine=EngineSettings(), points=points)
    plan = Plan(
        **({"name": "virtual", "kind": "run", "trials": 1} | settings), targets=[target], seeds=Seeds(0, 0, 0), salt=0
    )
    record = RunRecord(format=FORMAT, created_utc="2026-01-01T00:00:00+00:00", plan=plan, machine=machine, versions={})
    folder = store.create(parent, record)
    for round_index in range(plan.trials):
        for point in points:
            writer = store.TrialWriter(
                folder, TrialRecord(target=0, point=point, round=round_index, visit=1, weights=weights)
            )
            info = BackendInfo(engine="virtual", model=model, device="unknown")
            writer.events(
                [
                    Prepared(info, Sizing(token_ids=True)),
                    Mark("idle_start", START_NS - 3 * 10**9),
                    Mark("idle_end", START_NS),
                ]
            )
            engine = backend()
            controller = Controller(
                engine, Journal(writer.events, eager=False), plan.timeout, lambda engine=engine: engine.now
            )
            requests = (
                Request(messages=[], token_ids=[n], prompt_tokens=point.prompt_tokens, max_tokens=point.output_tokens)
                for n in count()
            )
            controller.drive(
                islice(requests, point.requests),
                arrivals.for_point(point, Random(round_index)),
                "measure",
                point.duration_s,
            )
            writer.events([Mark("end", engine.now), Ended("done")])
            if telemetry:
                writer.telemetry(Conditions(t_ns=0, power_source="powermetrics", baseline_used_bytes=None))
                for sample in telemetry(START_NS, engine.now):
                    writer.telemetry(sample)
    store.write_json(folder / store.MANIFEST, store.hashes(folder))
    return folder
