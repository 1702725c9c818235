"""Counting and sizing prompts the way one backend will."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from macbench.core.backend import Message, Request
from macbench.core.records import Sizing
from macbench.models.tokenizer import Tokenizer

DEFAULT_TOKENS_PER_WORD = 1.2


def user(text: str) -> list[Message]:
    return [Message("user", text)]


@dataclass
class PromptSizer:
    tokenizer: Tokenizer | None
    sizing: Sizing

    @property
    def exact(self) -> Tokenizer | None:
        """The tokenizer, if the backend is known to count as it does."""
        return self.tokenizer if self.sizing.tokens_per_word is None else None

    def count(self, text: str) -> int:
        if self.exact:
            return self.exact.count(text)
        return round(len(text.split()) * (self.sizing.tokens_per_word or DEFAULT_TOKENS_PER_WORD))

    def fit(self, words: Iterator[str], tokens: int, before: str = "", after: str = "") -> str:
        """Text that brings `before` and `after` to `tokens` in all; empty if they are already that long."""
        pool = list(islice(words, max(tokens, 0)))

        def size(text: str) -> int:
            return self.count(before + text + after)

        # Interpolation needs only a few passes over a long text, where bisection would need twenty.
        low, high, low_size, high_size = 0, len(pool), size(""), size("".join(pool))
        if high_size <= tokens:
            low, low_size = high, high_size
        while high - low > 1 and low_size < tokens:
            guess = low + (tokens - low_size) * (high - low) // (high_size - low_size)
            guess = min(max(guess, low + 1), high - 1)
            if (guess_size := size("".join(pool[:guess]))) <= tokens:
                low, low_size = guess, guess_size
            else:
                high, high_size = guess, guess_size
        text = "".join(pool[:low])
        for _ in range(16 if self.exact else 0):
            if low_size >= tokens or (longer := size(text + " a")) > tokens:
                break
            text, low_size = text + " a", longer
        return text

    def request(self, messages: list[Message], max_tokens: int, chat: bool, **fields: Any) -> Request:
        """Without `chat`, an in-process engine gets the bare text if it can read that; a server has its template."""
        ids, chat = None, chat or self.sizing.templated
        if self.sizing.token_ids and self.tokenizer:
            text = messages[0].content
            ids = self.tokenizer.encode_chat(messages) if chat else self.tokenizer.encode(text, bos=True)
            tokens = len(ids)
        elif len(messages) > 1 and self.exact and self.exact.template and self.sizing.overhead_tokens > 2:
            tokens = len(self.exact.encode_chat(messages))
        else:
            tokens = self.sizing.overhead_tokens + sum(self.count(message.text) for message in messages)
        return Request(messages=messages, token_ids=ids, prompt_tokens=tokens, max_tokens=max_tokens, **fields)
