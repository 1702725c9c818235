"""Takes a plan's trials in order."""

from macbench.core.plan import Point
from macbench.planning import order
from macbench.runner.rig import Rig
from macbench.runner.trial import run_trial


def supervise(rig: Rig) -> None:
    plan, ledger = rig.plan, rig.ledger

    def holds(index: int, point: Point) -> bool:
        from macbench.analysis.figures import points

        return points.holds_slo(plan, rig.supplies.machine, ledger.trials_of(index, point))

    total = sum(1 for _ in order.fixed(plan))
    if ledger.done:
        rig.progress.say(f"Resuming, with {len(ledger.done)} of {total} trials already done.")
    try:
        if "comparison" in plan.questions and plan.quality_tokens and not (rig.folder / "quality.json").exists():
            from macbench.runner import fidelity

            rig.recorder.fidelity(fidelity.measure(rig, rig.supplies.provisions))
        for number, step in enumerate(order.searching(plan, holds) if plan.order == "search" else order.fixed(plan), 1):
            if ledger.wants(step):
                label = f"{plan.targets[step.target].label} · {step.point.describe()}"
                rig.progress.trial(label, step.point, number, max(total, number))
                run_trial(rig, step)
    finally:
        rig.leave()
