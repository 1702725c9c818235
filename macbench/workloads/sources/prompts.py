"""Prompt sources. No two prompts open alike unless a cache hit is planned."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from random import Random

from msgspec.structs import replace

from macbench.core.backend import Request
from macbench.core.plan import PASS_SIZE, Point
from macbench.workloads.sources import prose
from macbench.workloads.sources.openings import Openings
from macbench.workloads.sources.prefix import as_history
from macbench.workloads.sources.sizer import PromptSizer, user


@dataclass
class Prompts:
    sizer: PromptSizer
    openings: Openings
    random: Random

    def _body(self, before: str, tokens: int, kind: str) -> str:
        """What follows `before` in a prompt of `tokens` tokens, template included."""
        budget, ask = tokens - self.sizer.sizing.overhead_tokens, f"\n{prose.KINDS[kind][1]}"
        if self.sizer.count(before + ask) + 4 > budget:
            ask = ""
        return self.sizer.fit(prose.words(self.random, kind), budget, before, ask) + ask

    def exactly(self, text: str, tokens: int, output_tokens: int) -> Request:
        request = self.sizer.request(user(text), output_tokens, chat=False)
        if request.token_ids:
            # Ids can be made exact at any length, even one too short for an opening.
            tail = min(self.sizer.sizing.overhead_tokens - self.sizer.sizing.head_tokens, tokens - 1)
            cut = len(request.token_ids) - tail
            ids, ending = request.token_ids[:cut], request.token_ids[cut:]
            request.token_ids = (ids + ids[-1:] * tokens)[: tokens - tail] + ending
            request.prompt_tokens = tokens
        return request

    def fresh(self, tokens: int, output_tokens: int, kind: str = "story", bodies: int = 1) -> Iterator[Request]:
        """Each pass goes through the same bodies in a new order, under new openings."""
        opening = self.openings.next()
        pool = [self._body(opening, tokens, kind) for _ in range(bodies)]
        while True:
            for body in self.random.sample(pool, len(pool)):
                yield self.exactly(self.openings.next() + body, tokens, output_tokens)

    def cached(self, point: Point, tokens: int, shared: int) -> tuple[list[Request], Iterator[Request]]:
        """Requests that prime the cache, and prompts of `tokens` that have the first `shared` in it and no more."""
        assert point.output_tokens
        sizing, count = self.sizer.sizing, self.sizer.count
        start, opening = self.openings.next(), self.openings.next()
        tail = sizing.overhead_tokens - sizing.head_tokens
        shared = min(shared, tokens - tail - count(opening))
        history = sizing.history_tokens or 0
        is_history = bool(history) and shared >= history - tail + count(start)
        head, joint = (history - tail, "") if is_history else (sizing.head_tokens, "\n")
        prefix = start + self.sizer.fit(prose.words(self.random, point.text), shared - head, start, joint) + joint
        planned = min(head + count(prefix), tokens - 1)
        before, room = (opening, tokens - planned + sizing.head_tokens) if is_history else (prefix + opening, tokens)
        bodies = [self._body(before, room, point.text) for _ in range(min(point.requests or 8, 8))]

        def request(body: str, output_tokens: int, planned_cached: int = 0) -> Request:
            text = self.openings.next() + body
            if is_history:
                size = planned + count(text) + tail
                made = Request(messages=as_history(prefix, text), prompt_tokens=size, max_tokens=output_tokens)
            else:
                made = self.exactly(prefix + text, tokens, output_tokens)
            return replace(made, reuse=True, planned_cached=planned_cached)

        primers = [request(bodies[0], 1)]
        if is_history:
            primers.insert(0, Request(messages=as_history(prefix), prompt_tokens=planned, max_tokens=1, reuse=True))
        return primers, (request(body, point.output_tokens, planned) for body in cycle(bodies))

    def synthetic(self, point: Point) -> Iterator[Request]:
        assert point.prompt_tokens and point.output_tokens
        bodies = min(point.requests or PASS_SIZE, PASS_SIZE, max(2**19 // point.prompt_tokens, 1))
        return self.fresh(point.prompt_tokens, point.output_tokens, point.text, bodies)
