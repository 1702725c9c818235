"""Whether the backend did the work that was asked of it."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median

from macbench.analysis.figures.exchanges import Exchange
from macbench.analysis.figures.spans import most_at_once
from macbench.analysis.figures.trials import Measured, first_prepared
from macbench.base import units
from macbench.core import codes
from macbench.core.findings import Finding, Level
from macbench.core.plan import Point
from macbench.core.records import Prepared

# Openings of different prompts can share a token or two.
_CACHE_SLACK_TOKENS = 8


def peak_overlap(trials: list[Measured]) -> int:
    """The most answers that were being written at one moment."""
    return max(most_at_once((int(e.t_ns[0]), int(e.t_ns[-1])) for e in m.requests if len(e.t_ns)) for m in trials)


def findings(point: Point, trials: list[Measured]) -> Iterator[Finding]:
    completed = [exchange for measured in trials for exchange in measured.completed]
    prepared = first_prepared(trials)
    yield from _outcomes(trials)
    if not completed or not prepared:
        return
    advice = prepared.info.notes
    yield from _answers(point, completed)
    yield from _cache(point, completed, prepared.sizing.head_tokens if not prepared.sizing.token_ids else 0)
    if point.rate:
        yield from _overload(point, trials)
    if not prepared.sizing.token_ids:
        yield from _prompts(point, completed, prepared, advice)
        yield from _counts(completed)
        yield from _delivery(completed)
    if not point.task:
        yield from _overlap(point, trials, completed, prepared)


def _share(part: list[Exchange], whole: list[Exchange]) -> str:
    return f"{len(part):,} of {units.plural(len(whole), 'request')}"


def _gravity(part: list[Exchange], whole: list[Exchange], share: float) -> Level:
    return "invalid" if len(part) >= share * len(whole) else "warning"


def _outcomes(trials: list[Measured]) -> Iterator[Finding]:
    for ended in (measured.trial.ended for measured in trials):
        if ended.status == "failed":
            yield codes.TRIAL_FAILED.of(ended.reason or "A trial failed.")
        elif ended.status == "interrupted":
            yield codes.PARTIAL.of("A trial was interrupted, so these figures are partial.")
    requests = [exchange for measured in trials for exchange in measured.requests]
    if failed := [exchange for measured in trials for exchange in measured.failed]:
        errors = Counter(exchange.done.error if exchange.done else "the engine stopped" for exchange in failed)
        message = f"{_share(failed, requests)} failed, mostly with: {errors.most_common(1)[0][0]}."
        yield codes.REQUESTS_FAILED.of(message)
    unmeasured = [
        e for m in trials for e in m.everything if e.sent.phase in ("warmup", "prime") and e.done and e.done.error
    ]
    if unmeasured and unmeasured[0].done:
        yield codes.WARMUP_FAILED.of(
            f"A request before the measurement failed ({unmeasured[0].done.error}). The first ones may be cold."
        )
    if not requests and all(measured.trial.ended.status == "done" for measured in trials):
        yield codes.NO_REQUESTS.of("No request was sent.")


def _answers(point: Point, completed: list[Exchange]) -> Iterator[Finding]:
    counted = [
        exchange
        for exchange in completed
        if exchange.counted_by != "chunks" or (exchange.done and exchange.done.finish != "length")
    ]
    if over := [
        e for e in completed if (e.done and e.done.finish == "cut") or e.output_tokens > 1.1 * e.sent.max_tokens + 2
    ]:
        message = f"The server ignored the output cap in {_share(over, completed)}; any that ran on were cut off."
        yield codes.CAP_IGNORED.of(message)
    if unanswered := [exchange for exchange in completed if exchange.reply and exchange.reply.only_reasoning]:
        message = f"{_share(unanswered, completed)} ran out of tokens while reasoning, and so scored zero."
        yield codes.ONLY_REASONING.of(message, level=_gravity(unanswered, completed, 0.5))
    if point.task:
        return
    if empty := [exchange for exchange in completed if not len(exchange.t_ns) and exchange.sent.max_tokens > 2]:
        yield codes.EMPTY_ANSWERS.of(f"{_share(empty, completed)} gave no text at all.")
    # A recount of the text can differ a little from the tokens that made it.
    if short := [
        e
        for e in counted
        if e.output_tokens < e.sent.max_tokens * (1 if e.counted_by in ("engine", "server") else 0.85)
    ]:
        achieved = sum(e.output_tokens for e in counted) / sum(e.sent.max_tokens for e in counted)
        message = f"{_share(short, completed)} stopped early; answers reached {achieved:.0%} of the asked length."
        yield codes.SHORT_ANSWERS.of(
            f"{message} Rates use the true counts.", level="invalid" if achieved < 0.4 else "warning"
        )
    if looping := [exchange for exchange in completed if exchange.reply and exchange.reply.looping]:
        message = (
            f"{_share(looping, completed)} repeated themselves, which flatters draft models and mixtures of experts."
        )
        yield codes.LOOPING_OUTPUT.of(message)


def _prompts(point: Point, completed: list[Exchange], prepared: Prepared, advice: str) -> Iterator[Finding]:
    told = [exchange for exchange in completed if exchange.done and exchange.done.prompt_tokens]
    estimated = prepared.sizing.tokens_per_word is not None
    # A conversation may be rendered by another template than the model's own.
    least = 0.8 if estimated or point.turns or point.dataset or point.task else 0.98
    if cut := [e for e in told if e.prompt_tokens < least * e.sent.prompt_tokens - 8]:
        message = (
            f"The server read {cut[0].prompt_tokens:,} of "
            f"{'about ' * estimated}{cut[0].sent.prompt_tokens:,} prompt tokens"
        )
        yield codes.PROMPT_CUT.of(f"{message} ({_share(cut, completed)}).", advice or None)
    elif point.prompt_tokens and not (point.task or point.dataset or point.turns):
        mean = fmean(exchange.prompt_tokens for exchange in completed)
        if abs(mean - point.prompt_tokens) > max(0.1 * point.prompt_tokens, 4):
            remedy = (
                "Its template alone is nearly that long."
                if point.prompt_tokens < prepared.sizing.overhead_tokens + 8
                else None
            )
            yield codes.PROMPT_LENGTH.of(f"Prompts came to {mean:,.0f} tokens, not {point.prompt_tokens:,}.", remedy)


def _cache(point: Point, completed: list[Exchange], head_tokens: int) -> Iterator[Finding]:
    told = [exchange for exchange in completed if exchange.cached_tokens is not None]
    planned = any(exchange.sent.planned_cached for exchange in completed)
    if planned and not told:
        yield codes.CACHE_UNREPORTED.of("The server does not report cached tokens, so the hit is unconfirmed.")

    def excess(exchange: Exchange) -> float:
        gap = (exchange.cached_tokens or 0) - (exchange.sent.planned_cached or head_tokens)
        return (
            gap if abs(gap) > max(_CACHE_SLACK_TOKENS, (0.15 if point.turns else 0.05) * exchange.prompt_tokens) else 0
        )

    if hits := [exchange for exchange in told if excess(exchange) > 0]:
        message = (
            f"{_share(hits, completed)} found more of the prompt "
            f"cached than planned ({hits[0].cached_tokens:,} tokens)."
        )
        # A task's prompts are sent as they are, and its score does not depend on the cache.
        yield codes.UNPLANNED_CACHE_HIT.of(message, level="warning" if point.task else "invalid")
    if misses := [exchange for exchange in told if exchange.sent.planned_cached and excess(exchange) < 0]:
        message = f"{_share(misses, completed)} reused less of the prompt than planned"
        yield codes.CACHE_MISSED.of(f"{message}.")


def _counts(completed: list[Exchange]) -> Iterator[Finding]:
    def flawed(flaw: str) -> list[Exchange]:
        return [exchange for exchange in completed if exchange.flaw == flaw]

    if guessed := [exchange for exchange in completed if exchange.counted_by in ("tokenizer", "chunks")]:
        how = "the text, by the tokenizer" if guessed[0].counted_by == "tokenizer" else "chunks and words"
        remedy = "" if guessed[0].counted_by == "tokenizer" else None
        yield codes.TOKENS_ESTIMATED.of(
            f"The server sent no usable token counts, so they are estimates from {how}.", remedy
        )
    if lost := flawed("uncountable"):
        message = f"In {_share(lost, completed)} the chunks held several tokens each and there was no count"
        yield codes.TOKENS_UNCOUNTABLE.of(f"{message}, so token rates are withheld.")
    if hidden := flawed("hidden"):
        message = f"In {_share(hidden, completed)} the server counted tokens that it never streamed"
        yield codes.TOKENS_HIDDEN.of(f"{message}, so TTFT is late and decode speed is withheld.")
    if whole := flawed("unstreamed"):
        message = (
            f"{_share(whole, completed)} arrived all at once, so TTFT is the whole wait and there is no decode speed."
        )
        yield codes.NOT_STREAMED.of(message, level=_gravity(whole, completed, 0.5))


def _overlap(point: Point, trials: list[Measured], completed: list[Exchange], prepared: Prepared) -> Iterator[Finding]:
    streams, overlap = point.concurrency or 0, peak_overlap(trials)
    # An engine says how many it can run. Of a server there is only the timing, and short answers may miss each other.
    if slots := prepared.sizing.token_ids and prepared.info.settings.get("slots"):
        waited = slots < streams
    else:
        waited = median(len(exchange.t_ns) for exchange in completed) >= 4
    if waited and 0 < overlap < streams:
        message = f"At most {overlap} of {streams} answers were being written at once; the rest waited."
        # Waiting for a slot is part of serving; but a batch that was served one by one was no batch.
        level: Level | None = "invalid" if overlap == 1 and point.scenario == "batch" else None
        yield (codes.QUEUED if overlap > 1 else codes.NO_OVERLAP).of(message, prepared.info.notes or None, level=level)


def _delivery(completed: list[Exchange]) -> Iterator[Finding]:
    # TCP tries a refused handshake again after a second.
    if delayed := [exchange for exchange in completed if exchange.done and (exchange.done.connect_ns or 0) > 9e8]:
        message = f"{_share(delayed, completed)} waited a second or more to connect, which is inside their TTFT."
        yield codes.SLOW_CONNECT.of(message, level=_gravity(delayed, completed, 0.05))
    lags = sorted((exchange.sent.sent_ns - exchange.sent.due_ns) / 1e6 for exchange in completed)
    ttft_ms, late_ms = (
        median(exchange.ttft_ms or exchange.latency_ms for exchange in completed),
        lags[int(0.95 * (len(lags) - 1))],
    )
    if late_ms > max(10, 0.1 * ttft_ms):
        message = (
            f"macbench sent requests up to {units.millis(lags[-1])} after they were due, which is inside their TTFT."
        )
        yield codes.CLIENT_LAG.of(message, level="invalid" if median(lags) > max(5, 0.1 * ttft_ms) else "warning")


def overloaded(measured: Measured) -> bool:
    """Whether requests came faster than they were served, so that the wait kept growing."""
    waits = [exchange.latency_ms for exchange in measured.completed]
    third = len(waits) // 3
    if third < 4:
        return False
    early, middle, late = (median(part) for part in (waits[:third], waits[third:-third], waits[-third:]))
    span_ms = (measured.completed[-1].sent.due_ns - measured.start_ns) / 1e6
    return early < middle < late and late > 1.5 * early and late - early > 0.1 * span_ms


def _overload(point: Point, trials: list[Measured]) -> Iterator[Finding]:
    if any(map(overloaded, trials)):
        yield codes.OVERLOADED.of(
            f"The queue kept growing at {point.rate:g} requests a second, so latency depends on how long the trial ran."
        )
