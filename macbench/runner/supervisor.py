"""Takes a plan's trials in order, and sees that whatever is measured reaches the disk."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from macbench.base import units
from macbench.base.errors import InputError, MacbenchError, RunError
from macbench.base.text import scrub, scrubbed
from macbench.core import codes, store
from macbench.core.findings import Finding
from macbench.core.plan import IN_PROCESS, Plan, Point
from macbench.core.progress import Progress
from macbench.core.records import Done, Ended, Event, Machine, Mark, Noted, Prepared, Status, TrialRecord
from macbench.core.store import TrialWriter
from macbench.planning import order
from macbench.planning.order import Step
from macbench.planning.resolve import Private
from macbench.runner.provision import DoesNotFit, Provision, tokens_of
from macbench.runner.visit import LONG_PATIENCE_S, Visit
from macbench.runner.worker.commands import Finish, Measure, Prepare, Recheck
from macbench.telemetry.monitor import Monitor
from macbench.workloads.sources.items import Item

_SETTLE_S = 0.5
_IDLE_S = 2.0
_GRACE_S = 5.0


@dataclass
class Supplies:
    """What was made ready before the first trial."""

    machine: Machine
    private: Private
    provisions: dict[int, Provision] = field(default_factory=dict)
    failures: dict[int, MacbenchError] = field(default_factory=dict)
    items: dict[tuple[str | None, str | None], list[Item]] = field(default_factory=dict)  # by data set and task


class Supervisor:
    def __init__(self, plan: Plan, folder: Path, supplies: Supplies, monitor: Monitor, progress: Progress) -> None:
        self._plan, self._folder, self._supplies, self._monitor, self._progress = (
            plan,
            folder,
            supplies,
            monitor,
            progress,
        )
        earlier = store.read(folder).trials
        self._done = {trial.key for trial in earlier if trial.ended.status == "done"}
        self._visits = max((trial.record.visit for trial in earlier), default=0)
        self._visit: Visit | None = None
        self._writer: TrialWriter | None = None
        self._given_up: set[tuple[int, Point]] = set()
        self._too_long: dict[int, int] = {}  # by target, the prompt length at which a walk failed
        self._folders: dict[tuple[int, Point], list[Path]] = {}
        for trial in (trial for trial in earlier if trial.key in self._done):
            self._folders.setdefault(trial.key[:2], []).append(folder / "trials" / trial.name)
        self._last_error: str | None = None
        self._routed: set[int] = set()
        self._ticked = 0.0
        self._start_heat = monitor.heat()
        self.bad_input: InputError | None = None

    def run(self) -> None:
        plan = self._plan
        total = sum(1 for _ in order.fixed(plan))
        if self._done:
            self._progress.say(f"Resuming, with {len(self._done)} of {total} trials already done.")
        try:
            if plan.kind == "compare" and plan.quality_tokens and not (self._folder / "quality.json").exists():
                self._measure_fidelity()
            for number, step in enumerate(order.searching(plan, self._holds) if plan.search else order.fixed(plan), 1):
                if (
                    Step(step.target, scrubbed(step.point), step.round) not in self._done
                    and step[:2] not in self._given_up
                ):
                    label = f"{plan.targets[step.target].label} · {step.point.describe()}"
                    self._progress.trial(label, step.point, number, max(total, number))
                    self._trial(step)
        finally:
            self._leave()

    def _trial(self, step: Step) -> None:
        provision = self._supplies.provisions.get(step.target)
        if self._visit and (self._visit.provision is not provision or self._plan.kind == "compare"):
            self._leave()
        self._visits += not self._visit
        weights = provision.weights if provision else None
        weights = weights and scrubbed(replace(weights, path=Path(weights.path).name))
        record = TrialRecord(
            target=step.target, point=scrubbed(step.point), round=step.round, visit=self._visits, weights=weights
        )
        self._writer = writer = TrialWriter(self._folder, record)
        self._folders.setdefault(step[:2], []).append(writer.folder)
        self._monitor.record_to(writer.telemetry)
        status: Status = "interrupted"
        reason: str | None = "The run was interrupted."
        try:
            if obstacle := self._obstacle(step):
                status, reason = obstacle
            else:
                self._measure(step)
                status, reason = "done", None
        except MacbenchError as error:
            if isinstance(error, store.DiskError):
                raise
            status, reason = "failed", str(error)
            self.bad_input = error if isinstance(error, InputError) else self.bad_input
            if self._plan.walk and step.point.prompt_tokens:
                self._too_long[step.target] = min(step.point.prompt_tokens, self._too_long.get(step.target, 2**30))
        finally:
            visit = self._visit
            if status in ("failed", "interrupted"):
                self._leave()
            self._monitor.record_to(None)
            self._writer = None
            if visit and (log := visit.new_log()):
                writer.append("worker.log", self._clean(log).encode())
            writer.events([Ended(status, reason and self._clean(reason))])
        if status != "done":
            self._given_up.add(step[:2])

    def _obstacle(self, step: Step) -> tuple[Status, str] | None:
        if failure := self._supplies.failures.get(step.target):
            return "skipped" if isinstance(failure, DoesNotFit) else "failed", str(failure)
        if (step.point.prompt_tokens or 0) >= (limit := self._too_long.get(step.target, 2**30)):
            return "skipped", f"A prompt of {limit:,} tokens had already failed."
        if misfit := self._supplies.provisions[step.target].misfit(step.point, self._supplies.machine):
            if self._skips_misfits:
                return "skipped", misfit
            self._note(codes.MAY_NOT_FIT.of(misfit))
        return None

    @property
    def _skips_misfits(self) -> bool:
        return self._plan.walk or self._plan.is_matrix

    def _measure(self, step: Step) -> None:
        plan, point, monitor = self._plan, step.point, self._monitor
        provision, arriving = self._supplies.provisions[step.target], not self._visit
        self._cool_down()
        if not self._visit:
            self._arrive(step.target, provision)
        visit, patience_s = self._visit, plan.timeout + _GRACE_S
        assert visit and self._writer
        for finding in provision.findings:
            self._note(finding)
        # Engines in this process are given the same ids. A server may be shared, so it never gets a prompt twice.
        in_process = provision.target.backend in IN_PROCESS
        salt = f"{plan.salt} {point.seed_key} {step.round}" if in_process else f"{plan.salt} {self._writer.folder.name}"
        items = self._supplies.items.get((point.dataset, point.task), [])
        self._progress.doing("warming up")
        visit.call(
            Prepare(point, step.round, salt, plan.warmup, items),
            patience_s + (point.prompt_tokens or 0) / 1000 + len(items) / 20,
        )
        metered = bool(monitor.sources.energy) and visit.local
        monitor.note_conditions(visit.local)
        monitor.read_now()
        if metered:
            # Quiet on both sides of a trial lets the windows that straddle its ends be split.
            self._pause(_SETTLE_S)
            if arriving:
                self._progress.doing("measuring idle power")
                self._store([Mark("idle_start", time.monotonic_ns())])
                self._pause(_IDLE_S)
                self._store([Mark("idle_end", time.monotonic_ns())])
        self._progress.doing("measuring")
        self._last_error = None
        visit.call(Measure(), patience_s)
        if metered:
            monitor.await_cover(time.monotonic_ns())
        monitor.read_now()
        monitor.note_conditions(visit.local)
        if plan.recovery:
            self._await_recovery(visit, point)
        self._progress.doing("reading the answers")
        visit.call(Finish(self._route_batch(step.target, provision)), LONG_PATIENCE_S)
        if (self._last_error or "").startswith("cannot connect"):
            error = RunError(f"The server stopped answering ({self._last_error}). Check its log, then use --resume.")
            self._supplies.failures[step.target] = error
            raise error

    def _arrive(self, index: int, provision: Provision) -> None:
        self._progress.doing("connecting" if provision.server else "loading the model")
        self._monitor.before_load()
        self._visit = Visit(provision, self._store, self._on_wait)
        try:
            self._open(self._visit)
        except MacbenchError as error:
            self._supplies.failures[index] = error
            raise

    def _open(self, visit: Visit) -> None:
        provision, supplies = visit.provision, self._supplies
        engine = provision.target.engine
        points = [
            p for p in provision.target.points if not (self._skips_misfits and provision.misfit(p, supplies.machine))
        ]
        context = max(self._context_for(point) for point in points)
        first = supplies.provisions.get(0) if self._plan.kind == "compare" else None
        slots = max(engine.slots_for(point) for point in points)
        visit.open(
            self._plan,
            supplies.private,
            supplies.machine,
            slots,
            min(context, provision.context_tokens or context),
            first.tokenizer if first else None,
        )
        self._monitor.watch(visit.engine_pid, loaded_by_us=not provision.server)
        visit.load()

    def _context_for(self, point: Point) -> int:
        items = self._supplies.items.get((point.dataset, point.task), [])
        sizes = (
            min(sum(len(m["content"].encode()) for m in item.messages) // 2, point.prompt_tokens or 2**30)
            + (point.output_tokens or item.max_tokens)
            for item in items
        )
        return tokens_of(point) or max(sizes, default=512 + (point.output_tokens or 0))

    def _leave(self) -> None:
        visit, self._visit = self._visit, None
        if visit:
            visit.close()

    def _route_batch(self, index: int, provision: Provision) -> int:
        """Routing is traced once for a mixture of experts on MLX, after a trial's clock has stopped."""
        target = provision.target
        if index in self._routed or target.backend != "mlx" or not (provision.weights and provision.weights.experts):
            return 0
        self._routed.add(index)
        return min(max(4, *(point.concurrency or 1 for point in target.points)), 64)

    def _cool_down(self) -> None:
        deadline = time.monotonic() + self._plan.cooldown
        while (reason := self._monitor.heat().above(self._start_heat)) and (left := deadline - time.monotonic()) > 0:
            self._progress.doing(f"cooling down, at most {units.clock(self._plan.cooldown)}: {reason}")
            self._pause(min(1.0, left))
        if reason:
            self._note(codes.STARTED_WARM.of(f"A trial began before the machine had cooled ({reason})."))

    def _await_recovery(self, visit: Visit, point: Point) -> None:
        from macbench.analysis.questions import soak

        assert self._writer
        deadline = time.monotonic() + self._plan.recovery_limit
        self._progress.doing(f"resting until the burst speed is back, at most {units.clock(self._plan.recovery_limit)}")
        # Checks are brief and far apart, so that they do not keep the chip warm.
        rest_s = min(max((point.duration_s or 0) / 30, 1.0), 20.0)
        while (left := deadline - time.monotonic()) > 0:
            self._pause(min(rest_s, left))
            visit.call(Recheck(), self._plan.timeout + _GRACE_S)
            if soak.has_recovered(store.read_trial(self._writer.folder)):
                return

    def _holds(self, index: int, point: Point) -> bool:
        from macbench.analysis.figures import points

        trials = [store.read_trial(folder) for folder in self._folders.get((index, point), [])]
        return points.holds_slo(self._plan, self._supplies.machine, trials)

    def _measure_fidelity(self) -> None:
        from macbench.runner import fidelity

        def start(provision: Provision, name: str) -> Visit:
            self._leave()
            self._progress.say(f"Measuring the quality of {name}")
            self._visit = Visit(provision, self._store, self._on_wait)
            self._open(self._visit)
            return self._visit

        try:
            record = fidelity.measure(self._plan, self._supplies.provisions, self._supplies.machine, start)
        finally:
            self._leave()
        record.findings = [replace(finding, message=self._clean(finding.message)) for finding in record.findings]
        store.write_json(self._folder / "quality.json", record)

    def _clean(self, text: str) -> str:
        return scrub(text, self._supplies.private.secrets)

    def _note(self, finding: Finding) -> None:
        self._progress.warn(finding)
        self._store([Noted(replace(finding, message=self._clean(finding.message)))])

    def _store(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Done):
                event.error = self._last_error = event.error and self._clean(event.error)
            elif isinstance(event, Prepared):
                event.info = scrubbed(event.info, self._supplies.private.secrets)
        if self._writer:
            self._writer.events(events)
            self._progress.records(events)

    def _on_wait(self) -> None:
        if self._monitor.failure:
            raise self._monitor.failure
        if time.monotonic() - self._ticked >= 1:
            self._ticked = time.monotonic()
            self._progress.tick(self._monitor.gauges(), self._monitor.heat().thermal)

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._on_wait()
            time.sleep(min(left, 1.0))
