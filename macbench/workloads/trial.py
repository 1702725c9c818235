"""The requests of one trial, built before its clock starts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, cycle, islice

from msgspec.structs import replace

from macbench.base import units
from macbench.base.errors import InputError
from macbench.core import codes
from macbench.core.backend import Request
from macbench.core.findings import Finding, Level
from macbench.core.plan import Point
from macbench.core.records import Work
from macbench.workloads.journal import prompt_sha256
from macbench.workloads.sources import conversations, replay, traces
from macbench.workloads.sources.items import Item
from macbench.workloads.sources.prefix import mark_checkpoints
from macbench.workloads.sources.prompts import Prompts
from macbench.workloads.sources.sizer import PromptSizer, user
from macbench.workloads.tasks import ruler, scoring
from macbench.workloads.tasks.quizzes import QUIZZES

# A timed trial starts with this much in hand, and builds any more as it goes.
_REQUESTS_AHEAD = 512
_TOKENS_AHEAD = 2**20
_REPLAYED_TOKENS_AHEAD = 2**23
_COLD_PROMPT_TOKENS = 512
_UNREAD_SHARE = 0.1


@dataclass
class Script:
    requests: Iterator[Request]
    longest_tokens: int  # prompt and answer together
    primers: list[Request] = field(default_factory=list)  # sent off the clock, to fill the cache
    findings: list[Finding] = field(default_factory=list)
    times_s: list[float] | None = None  # of a trace's requests
    work: Work | None = None


def script(point: Point, prompts: Prompts, items: list[Item], round_index: int, context_tokens: int | None) -> Script:
    primers, findings = list[Request](), list[Finding]()
    # A score gains from new questions. A speed needs the same prompts, or its interval would measure their lengths.
    start = round_index * (point.requests or _REQUESTS_AHEAD) if point.task else 0
    source: Iterator[Request]
    if point.turns:
        items = conversations.items(point, prompts)
    findings += _tools_unread(prompts.sizer, items)
    if point.is_played:
        return _played(point, prompts, items, context_tokens, findings)
    if items:
        items = _fitting(point, prompts, items, context_tokens, findings)
        source = (_from_item(point, prompts, item) for item in islice(cycle(items), start % len(items), None))
    elif point.task in QUIZZES:
        source = (_from_item(point, prompts, QUIZZES[point.task](prompts.random)) for _ in count())
    elif point.task:
        generated = ruler.items(point.task, prompts.sizer, prompts.random, point.prompt_tokens or 4000, start)
        source = (_from_item(point, prompts, item) for item in generated)
    elif point.cache_hit or point.depth:
        assert point.prompt_tokens
        shared = point.depth or round(point.cache_hit * point.prompt_tokens)
        primers, source = prompts.cached(point, point.prompt_tokens + (point.depth or 0), shared)
    else:
        source = prompts.synthetic(point)

    source = islice(source, point.requests)
    ready = _ahead(point, source, _REQUESTS_AHEAD, _TOKENS_AHEAD)
    mark_checkpoints([*primers, *ready])
    # Prompts that are built later may run a little longer than any so far.
    spare = 0 if len(ready) == point.requests or not (point.task or items) else 64
    sized = chain(ready, (_from_item(point, prompts, item) for item in (items if spare else [])))
    longest = max(request.prompt_tokens + request.max_tokens for request in sized)
    if context_tokens and longest > context_tokens:
        raise InputError(beyond_context(point, longest, context_tokens))
    return Script(chain(ready, source), longest + spare, primers, findings)


def _ahead(point: Point, source: Iterator[Request], most_requests: int, most_tokens: int) -> list[Request]:
    ready, tokens = [], 0
    for request in source:
        request.sha256 = prompt_sha256(request)
        ready.append(request)
        tokens += request.prompt_tokens
        if len(ready) >= (point.concurrency or 1) and (
            tokens > most_tokens or len(ready) >= (point.requests or most_requests)
        ):
            break
    return ready


def _played(
    point: Point, prompts: Prompts, items: list[Item], context_tokens: int | None, findings: list[Finding]
) -> Script:
    """A conversation or a trace, in its own order. With no count of requests it starts again when it ends."""
    items = items[: point.requests]

    def one_pass() -> Iterator[Request]:
        if not point.is_conversation:
            return traces.requests(items, prompts, point.text, point.output_tokens)
        opening = "" if point.verbatim else prompts.openings.next()
        return replay.turns(items, prompts.sizer, opening, point.output_tokens)

    source = islice(chain.from_iterable(one_pass() for _ in count()), point.requests)
    ready = _ahead(point, source, max(len(items), _REQUESTS_AHEAD), _REPLAYED_TOKENS_AHEAD)
    mark_checkpoints(ready)
    sizes = [
        (item.recorded_tokens or item.size_bytes // 3) + (point.output_tokens or item.max_tokens) for item in items
    ]
    for index, (item, request) in enumerate(zip(items, ready, strict=False)):
        # Without a tokenizer, the recorded count is the better estimate.
        known = request.prompt_tokens if prompts.sizer.exact else max(request.prompt_tokens, item.recorded_tokens)
        sizes[index] = known + request.max_tokens
    if context_tokens and max(sizes) > context_tokens:
        fit = next(index for index, size in enumerate(sizes) if size > context_tokens)
        if point.turns:
            raise InputError(beyond_context(point, max(sizes), context_tokens))
        problem = f"The replay needs a context of {max(sizes):,} tokens, and there are {context_tokens:,}."
        if not fit or not point.duration_s:
            shorter = f", or play the first {fit} with --requests {fit}" if fit else ""
            raise InputError(f"{problem} Use a longer context{shorter}.")
        findings.append(codes.RECORDS_TOO_LONG.of(f"{problem} Only its first {fit:,} requests are played."))
        return _played(replace(point, requests=point.requests and fit), prompts, items[:fit], None, findings)
    # A prompt that no cache can hold shows what reading costs, and so what a turn's TTFT says of the cache.
    cold = prompts.fresh(min(max(ready[0].prompt_tokens, 32), _COLD_PROMPT_TOKENS), 2)
    primers = [next(cold)] if point.is_conversation else []
    times_s = [item.arrival.at_s for item in items if item.arrival]
    script = Script(chain(ready, source), max(sizes) + 32, primers, findings, times_s)
    if point.replay:
        tokens, reusable = sum(r.prompt_tokens for r in ready), sum(r.planned_cached for r in ready)
        script.work = Work(tokens, tokens - reusable, sum(r.max_tokens for r in ready), max(times_s, default=None))
    return script


def _tools_unread(sizer: PromptSizer, items: list[Item]) -> Iterator[Finding]:
    if sizer.sizing.tools in (None, "read"):
        return
    if sizer.sizing.tools == "refused":
        yield codes.TOOLS_AS_TEXT.of("The server refused tools, so they and their calls were sent as plain text.")
        return
    read = sum(len(message.content.encode()) for item in items for message in item.messages)
    share = 1 - read / sum(item.size_bytes for item in items)
    amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
    message = f"The chat template leaves out `tools` and `tool_calls`, which are {amount} of the text."
    level: Level = "warning" if share > _UNREAD_SHARE else "note"
    yield codes.TEXT_UNSENT.of(message, "Use a model that can call tools.", level=level)


def beyond_context(point: Point, tokens: int, context_tokens: int) -> str:
    sizes = {
        "--turns": point.turns,
        "--tool-tokens": point.tool_tokens,
        "--depth": point.depth,
        "--prompt-tokens": True,
        "--output-tokens": (point.output_tokens or 0) > context_tokens / 2,
    }
    flags = " or ".join(flag for flag, counts in sizes.items() if counts)
    return f"Prompt and answer take {tokens:,} tokens, beyond the context of {context_tokens:,}. Lower {flags}."


def _from_item(point: Point, prompts: Prompts, item: Item) -> Request:
    output_tokens = point.output_tokens or item.max_tokens
    request = partial(prompts.sizer.request, chat=True, tools=item.tools, record=item.record)
    if not item.scorer:
        # The opening keeps duplicates and repeated trials out of the cache.
        return request(item.opened("" if point.verbatim else prompts.openings.next()), output_tokens)
    return request(item.messages, output_tokens, exact=False, score=partial(scoring.score, item), subtask=item.subtask)


def _fitting(
    point: Point, prompts: Prompts, items: list[Item], context_tokens: int | None, findings: list[Finding]
) -> list[Item]:
    kept, cut = [], 0
    for item in items:
        request = _from_item(point, prompts, item)
        limit = min(point.prompt_tokens or 2**30, (context_tokens or 2**30) - request.max_tokens)
        cut += item.scorer == "longbench" and request.prompt_tokens > limit
        # LongBench's own rule: an oversized prompt loses its middle.
        while item.scorer == "longbench" and request.prompt_tokens > limit > 64:
            text = item.messages[0].content
            half = int(len(text) * 0.99 * limit / request.prompt_tokens) // 2
            item.messages = user(text[:half] + text[len(text) - half :])
            request = _from_item(point, prompts, item)
        if request.prompt_tokens <= limit:
            kept.append(item)
    if not kept:
        raise InputError("Every sampled record is longer than the context or --prompt-tokens. Use shorter records.")
    if skipped := len(items) - len(kept):
        message = (
            f"{units.plural(skipped, 'sampled record')} did not fit the context or --prompt-tokens and went unused."
        )
        findings.append(codes.RECORDS_TOO_LONG.of(message))
    if cut:
        findings.append(
            codes.RECORDS_CUT.of(f"{units.plural(cut, 'record')} lost their middle to fit, by LongBench's rule.")
        )
    return kept
