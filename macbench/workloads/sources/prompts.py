"""Prompt sources. No two prompts open alike unless a cache hit is planned."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle
from random import Random

from msgspec.structs import replace

from macbench.core.backend import Message, Request, shared_length
from macbench.core.plan import PASS_SIZE, Point
from macbench.workloads.sources import prose
from macbench.workloads.sources.items import Item
from macbench.workloads.sources.prefix import as_history
from macbench.workloads.sources.sizer import PromptSizer, user

_USER_TURN_TOKENS = 48


class Openings:
    """The first words of each prompt: unique within a run, and by chance of millions to one between runs."""

    def __init__(self, sizer: PromptSizer, salt: str) -> None:
        self._random = Random(f"openings {salt}")
        words = sizer.tokenizer.words if sizer.tokenizer and sizer.exact else []
        # Each must also be one token after a space, so that every opening is equally long.
        self._words = [word for word in words[:: len(words) // 3000 + 1] if sizer.count(f"{word} {word}") == 2]
        self._firsts = cycle(self._random.sample(self._words, len(self._words)))
        self._serial = count(self._random.randrange(80**5))

    def next(self) -> str:
        if len(self._words) < 100:
            return f"{prose.made_up_word(next(self._serial), 5).title()}:"
        return f"{next(self._firsts)} {' '.join(self._random.choices(self._words, k=2))}:"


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

    def _request(self, text: str, tokens: int, output_tokens: int) -> Request:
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
                yield self._request(self.openings.next() + body, tokens, output_tokens)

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
                made = self._request(prefix + text, tokens, output_tokens)
            return replace(made, reuse=True, planned_cached=planned_cached)

        primers = [request(bodies[0], 1)]
        if is_history:
            primers.insert(0, Request(messages=as_history(prefix), prompt_tokens=planned, max_tokens=1, reuse=True))
        return primers, (request(body, point.output_tokens, planned) for body in cycle(bodies))

    def conversation(self, point: Point) -> list[Request]:
        """The replies in the history are scripted, so that every backend is given the same turns."""
        assert point.prompt_tokens and point.output_tokens and point.turns
        opening = self.openings.next()
        system = opening + self.sizer.fit(prose.words(self.random, "article"), point.prompt_tokens, opening)
        messages = [Message("system", system)]
        requests: list[Request] = []
        ask = " Describe in detail what to do next."
        for turn in range(1, point.turns + 1):
            question = self.sizer.fit(prose.words(self.random), _USER_TURN_TOKENS, after=ask)
            messages = [*messages, *user(question.strip() + ask)]
            request = self.sizer.request(messages, point.output_tokens, chat=True, reuse=True, turn=turn)
            if requests:
                last = requests[-1]
                request.planned_cached = (
                    shared_length(last.token_ids or [], request.token_ids or []) or last.prompt_tokens
                )
            requests.append(request)
            reply = self.sizer.fit(prose.words(self.random), point.output_tokens)
            messages = [*messages, Message("assistant", reply.strip())]
        return requests

    def salted(self, item: Item, output_tokens: int) -> Request:
        """A prompt of the user's. The opening keeps duplicates and repeated trials out of the cache."""
        first, *rest = item.messages
        messages = [replace(first, content=f"{self.openings.next()} {first.content}"), *rest]
        return self.sizer.request(messages, output_tokens, chat=True)

    def synthetic(self, point: Point) -> Iterator[Request]:
        assert point.prompt_tokens and point.output_tokens
        bodies = min(point.requests or PASS_SIZE, PASS_SIZE, max(2**19 // point.prompt_tokens, 1))
        return self.fresh(point.prompt_tokens, point.output_tokens, point.text, bodies)
