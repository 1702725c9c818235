"""The requests of one trial, built before its clock starts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, cycle, islice

from macbench.base import units
from macbench.base.errors import InputError
from macbench.core import codes
from macbench.core.backend import Request
from macbench.core.findings import Finding
from macbench.core.plan import Point
from macbench.workloads.journal import prompt_sha256
from macbench.workloads.sources.items import Item
from macbench.workloads.sources.prefix import mark_checkpoints
from macbench.workloads.sources.prompts import Prompts
from macbench.workloads.sources.sizer import user
from macbench.workloads.tasks import ruler, scoring
from macbench.workloads.tasks.quizzes import QUIZZES

# A timed trial starts with this much in hand, and builds any more as it goes.
_REQUESTS_AHEAD = 512
_TOKENS_AHEAD = 2**20


@dataclass
class Script:
    requests: Iterator[Request]
    longest_tokens: int  # prompt and answer together
    primers: list[Request] = field(default_factory=list)  # sent off the clock, to fill the cache
    findings: list[Finding] = field(default_factory=list)


def script(point: Point, prompts: Prompts, items: list[Item], round_index: int, context_tokens: int | None) -> Script:
    primers, findings = list[Request](), list[Finding]()
    start = round_index * (point.requests or _REQUESTS_AHEAD)
    source: Iterator[Request]
    if items:
        items = _fitting(point, prompts, items, context_tokens, findings)
        source = (_from_item(point, prompts, item) for item in islice(cycle(items), start % len(items), None))
    elif point.task in QUIZZES:
        source = (_from_item(point, prompts, QUIZZES[point.task](prompts.random)) for _ in count())
    elif point.task:
        generated = ruler.items(point.task, prompts.sizer, prompts.random, point.prompt_tokens or 4000, start)
        source = (_from_item(point, prompts, item) for item in generated)
    elif point.turns:
        source = iter(prompts.conversation(point))
    elif point.cache_hit:
        assert point.prompt_tokens
        primers, source = prompts.cached(point, point.prompt_tokens, round(point.cache_hit * point.prompt_tokens))
    else:
        source = prompts.synthetic(point)

    source, ready, tokens = islice(source, point.requests), [], 0
    for request in source:
        request.sha256 = prompt_sha256(request)
        ready.append(request)
        tokens += request.prompt_tokens
        if len(ready) >= (point.concurrency or 1) and (
            tokens > _TOKENS_AHEAD or len(ready) >= (point.requests or _REQUESTS_AHEAD)
        ):
            break
    mark_checkpoints([*primers, *ready])
    # Prompts that are built later may run a little longer than any so far.
    spare = 0 if len(ready) == point.requests or not (point.task or items) else 64
    sized = chain(ready, (_from_item(point, prompts, item) for item in (items if spare else [])))
    longest = max(request.prompt_tokens + request.max_tokens for request in sized)
    if context_tokens and longest > context_tokens:
        raise InputError(beyond_context(longest, context_tokens))
    return Script(chain(ready, source), longest + spare, primers, findings)


def beyond_context(tokens: int, context_tokens: int) -> str:
    return f"Prompt and answer take {tokens:,} tokens, beyond the context of {context_tokens:,}. Lower --prompt-tokens."


def _from_item(point: Point, prompts: Prompts, item: Item) -> Request:
    output_tokens = point.output_tokens or item.max_tokens
    if not item.scorer:
        return prompts.salted(item, output_tokens)
    score = partial(scoring.score, item)
    return prompts.sizer.request(
        item.messages, output_tokens, chat=True, exact=False, score=score, subtask=item.subtask
    )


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
