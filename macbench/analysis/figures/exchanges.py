"""A request's timings and token counts."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from macbench.base.stats import Floats
from macbench.core.records import Done, Reply, Sent

Times = NDArray[np.int64]


@dataclass(slots=True)
class Exchange:
    sent: Sent
    done: Done | None
    reply: Reply | None
    t_ns: Times  # one entry for each moment at which output arrived
    tokens: Floats  # how many came at each
    events: Floats  # in how many events
    sizes: Floats  # and of how many characters
    output_tokens: int
    prompt_tokens: int
    cached_tokens: int | None
    counted_by: Literal["engine", "server", "tokenizer", "chunks"] = "engine"
    flaw: Literal["hidden", "unstreamed", "held", "uncountable"] | None = None
    left_out: set[Literal["prompt", "output"]] = field(default_factory=set)  # where the server's usage was partial
    foreign_chunks: int = 0  # of text ahead of the first token that was not the model's
    foreign_characters: int = 0
    foreign_until_ns: int | None = None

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
    def model(self) -> str | None:
        """The model that answered, if it goes by another name than was asked for."""
        return self.done.model if self.done else None

    @property
    def counted_exactly(self) -> bool:
        return self.counted_by in ("engine", "server") and not self.left_out

    @property
    def shows_prefill(self) -> bool:
        """Whether the first output came when the prompt had been read."""
        return bool(self.ttft_ms) and self.flaw in (None, "uncountable")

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
