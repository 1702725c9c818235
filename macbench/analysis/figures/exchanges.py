"""Each request's timings and token counts, from its events."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from macbench.base.stats import Floats
from macbench.core.records import Chunks, Done, Prepared, Reply, Sent
from macbench.core.store import Trial

Times = NDArray[np.int64]


@dataclass(slots=True)
class Exchange:
    sent: Sent
    done: Done | None
    reply: Reply | None
    t_ns: Times  # one entry for each moment at which output arrived
    tokens: Floats  # how many came at each
    output_tokens: int
    counted_by: Literal["engine", "server", "tokenizer", "chunks"]
    flaw: Literal["hidden", "unstreamed", "uncountable"] | None

    @property
    def completed(self) -> bool:
        return bool(self.done and not self.done.error)

    @property
    def end_ns(self) -> int:
        return self.done.t_ns if self.done else int(self.t_ns[-1]) if len(self.t_ns) else self.sent.sent_ns

    @property
    def first_ns(self) -> int:
        """The first token, or the end of a request that had none."""
        return int(self.t_ns[0]) if len(self.t_ns) else self.end_ns

    @property
    def prompt_tokens(self) -> int:
        return (self.done.prompt_tokens if self.done else None) or self.sent.prompt_tokens

    @property
    def cached_tokens(self) -> int | None:
        return self.done.cached_tokens if self.done else None

    @property
    def _began_ns(self) -> int:
        """A snapshot serves later requests, so its time is not charged to this one."""
        return self.sent.due_ns + (self.done.snapshot_ns if self.done else 0)

    @property
    def ttft_ms(self) -> float | None:
        return (int(self.t_ns[0]) - self._began_ns) / 1e6 if len(self.t_ns) else None

    @property
    def latency_ms(self) -> float:
        return ((int(self.t_ns[-1]) if len(self.t_ns) else self.end_ns) - self._began_ns) / 1e6

    @property
    def decode_ms(self) -> float:
        return int(self.t_ns[-1] - self.t_ns[0]) / 1e6 if len(self.t_ns) else 0.0

    @property
    def decode_tokens(self) -> float:
        """Those after the first chunk, whose time belongs to the prompt."""
        return float(self.tokens[1:].sum())

    @property
    def tpot_ms(self) -> float | None:
        return self.decode_ms / self.decode_tokens if not self.flaw and self.decode_tokens > 0 else None


def exchanges(trial: Trial) -> list[Exchange]:
    prepared = trial.last(Prepared)
    by_id = bool(prepared and prepared.sizing.token_ids)
    dones = {done.id: done for done in trial.all(Done)}
    replies = {reply.id: reply for reply in trial.all(Reply)}
    arrivals: dict[int, tuple[list[int], list[int]]] = {}
    for chunks in trial.all(Chunks):
        if len(chunks.t_ns) == len(chunks.sizes):
            times, sizes = arrivals.setdefault(chunks.id, ([], []))
            times += chunks.t_ns
            sizes += chunks.sizes
    return [
        _exchange(sent, dones.get(sent.id), replies.get(sent.id), *arrivals.get(sent.id, ([], [])), by_id)
        for sent in trial.all(Sent)
    ]


def _exchange(
    sent: Sent, done: Done | None, reply: Reply | None, times: list[int], sizes: list[int], by_id: bool
) -> Exchange:
    events = len(times)
    result = Exchange(sent, done, reply, np.array(times, np.int64), np.ones(events), events, "engine", None)
    if not by_id:
        _count(result, np.maximum(np.array(sizes, np.float64), 1))
    if events:
        # Events that came in one read, or from one speculative step, are one chunk.
        result.t_ns, places = np.unique(result.t_ns, return_inverse=True)
        result.tokens = np.bincount(places, result.tokens).astype(np.float64)
        # A proxy that holds an answer back delivers it far faster than any model writes.
        burst = result.decode_ms < min(0.05 * result.decode_tokens, 0.02 * result.latency_ms)
        if not by_id and not result.flaw and result.output_tokens > 5 and (len(result.t_ns) == 1 or burst):
            result.flaw = "unstreamed"
    return result


def _count(exchange: Exchange, lengths: Floats) -> None:
    """Chunks are not tokens. Take the server's total where it is believable, and spread it over the chunks."""
    done, reply, events = exchange.done, exchange.reply, len(lengths)
    reported = (done.output_tokens if done else None) or 0
    if reported and reported >= (reply.least_tokens // 2 if reply else 0):
        total, exchange.counted_by = reported, "server"
        seen = max(reply.tokens or reply.most_tokens, events) if reply else max(lengths.sum() * 3, events)
        if (done and done.hidden_tokens) or reported > 1.25 * seen + 3:
            exchange.flaw = "hidden"
    elif reply and reply.tokens:
        total, exchange.counted_by = reply.tokens, "tokenizer"
    else:
        total, exchange.counted_by = max(events, reply.least_tokens if reply else 0), "chunks"
        # An answer that stopped at the cap was as long as the cap, so a count far short of it is known to be wrong.
        if done and done.finish == "length" and total < 0.9 * exchange.sent.max_tokens:
            exchange.flaw = "uncountable"
    exchange.output_tokens = total
    # Most servers count the end token, which has no text.
    streamed = total - bool(done and done.finish == "stop" and exchange.counted_by == "server" and total == events + 1)
    if not events or streamed == events:
        return
    if reply and reply.first_tokens and events > 1 and reply.first_tokens < streamed and reply.tokens:
        exchange.tokens = np.concatenate(
            [[reply.first_tokens], (streamed - reply.first_tokens) * lengths[1:] / lengths[1:].sum()]
        )
    elif 0.75 * streamed <= events < streamed:
        exchange.tokens = 1 + (streamed - events) * lengths / lengths.sum()  # nearly one to a chunk
    else:
        exchange.tokens = streamed * lengths / lengths.sum()
