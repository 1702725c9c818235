"""How long a replay will take, said before it starts."""

from pathlib import Path

from macbench.base.units import clock, plural
from macbench.core import store
from macbench.core.plan import Point
from macbench.core.records import Prepared


def sentence(point: Point, trials: int, folder: Path) -> str | None:
    """From the speeds of the requests that prepared the trial. Both fall as a context grows, so these are floors."""
    from macbench.analysis.figures.trials import Measured

    trial = store.read_trial(folder)
    if not (prepared := trial.last(Prepared)) or not (work := prepared.work) or not point.requests:
        return None
    played = plural(point.requests, "turn" if point.is_conversation else "request")
    done = [exchange for exchange in Measured(trial).everything if exchange.completed and exchange.ttft_ms]
    primed = sorted((e for e in done if e.sent.phase == "prime"), key=lambda exchange: exchange.prompt_tokens)
    if work.last_due_s is not None:
        text = f"{played} arrive over {clock(work.last_due_s)}"
    elif primed:
        fixed_ms, longest = primed[0].ttft_ms or 0, primed[-1]
        read_ms = max((longest.ttft_ms or 0) - fixed_ms, 0) / max(longest.prompt_tokens - primed[0].prompt_tokens, 1)
        written = [exchange for exchange in done if exchange.tpot_ms]
        write_ms = sum(e.decode_ms for e in written) / max(sum(e.decode_tokens for e in written), 1)
        base_ms = point.requests * fixed_ms + work.output_tokens * write_ms
        best, worst = (clock((base_ms + tokens * read_ms) / 1e3) for tokens in (work.new_tokens, work.prompt_tokens))
        text = f"{played} will take about {best} or more if the cache works, and {worst} or more if not"
    else:
        return None
    again = f", in each of {trials} trials" if trials > 1 else ""
    limit = (
        f"It stops after {clock(point.duration_s)}." if point.duration_s else "--requests or --duration cuts it short."
    )
    return f"{text}{again}. {limit}"
