"""Generated prompts with the lengths and the shared prefixes that a trace records."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, count, islice
from random import Random

from macbench.core.backend import Request
from macbench.workloads.sources import prose
from macbench.workloads.sources.items import Item
from macbench.workloads.sources.prompts import Prompts

_BODIES = 64
_LEAST_TOKENS = 8  # room for a block's opening


def requests(items: list[Item], prompts: Prompts, kind: str, output_tokens: int | None) -> Iterator[Request]:
    """One pass. A block's text is an opening of its own on one of a few bodies, so that a prompt is quick to make."""
    sizer, sizing, sample = prompts.sizer, prompts.sizer.sizing, prompts.openings.next()
    seed, serial = prompts.random.random(), count()

    def new_block() -> tuple[str, int]:
        return prompts.openings.next(), next(serial) % _BODIES

    blocks = defaultdict[str, tuple[str, int]](new_block)
    longest: dict[int, int] = {}  # by a hash of its first blocks, the longest prompt so far that began so

    @cache
    def words(number: int, most: int) -> list[str]:
        return list(islice(prose.words(Random(f"{seed} {number}"), kind), most))

    @cache
    def whole(number: int, tokens: int) -> str:
        return sizer.fit(iter(words(number, tokens)), tokens, sample, "\n") + "\n"

    for item in items:
        assert item.arrival
        names, size = item.arrival.blocks, item.arrival.block_tokens
        text, left = "", item.recorded_tokens - sizing.overhead_tokens
        for place in count():
            opening, number = blocks[names[place]] if place < len(names) else new_block()
            tokens = max(size - sizing.head_tokens, _LEAST_TOKENS) if place == 0 else size
            if left - tokens < _LEAST_TOKENS:
                break
            text, left = text + opening + whole(number, tokens), left - tokens
        if not sizer.exact:  # rounding adds up
            left = item.recorded_tokens - sizing.overhead_tokens - sizer.count(text)
        text += opening + sizer.fit(iter(words(number, 2 * size)), left, opening)
        request = prompts.exactly(text, item.recorded_tokens, output_tokens or item.max_tokens)
        for depth, key in enumerate(islice(accumulate(names, lambda key, name: hash((key, name)), initial=0), 1, None)):
            if key in longest:
                request.planned_cached = min((depth + 1) * size, longest[key], item.recorded_tokens - 1)
            longest[key] = max(longest.get(key, 0), item.recorded_tokens)
        request.reuse, request.record = bool(names), item.record
        yield request
