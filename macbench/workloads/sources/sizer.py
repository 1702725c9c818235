"""Counting and sizing prompts the way one backend will."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from macbench.core.backend import Message, Request, Tool
from macbench.core.records import Sizing
from macbench.models.tokenizer import Tokenizer

DEFAULT_TOKENS_PER_WORD = 1.2
_DEFAULT_TOKENS_PER_BYTE = 1 / 3  # one for each Han character
_LONGEST_WORD = 30
_BEYOND_LATIN = re.compile("[^\x00-\u036f\u2000-\u2e7f]")


def user(text: str) -> list[Message]:
    return [Message("user", text)]


def unspaced(text: str) -> list[str]:
    """The runs between spaces that are no English-like words: Chinese or Thai, say, or minified code."""
    if text.isascii():
        return [run for run in text.split() if len(run) > _LONGEST_WORD]
    return [run for run in text.split() if len(run) > _LONGEST_WORD or _BEYOND_LATIN.search(run)]


def _as_json(tools: tuple[Tool, ...]) -> str:
    return "\n".join(json.dumps(tool, ensure_ascii=False) for tool in msgspec.to_builtins(tools))


def _without_tools(messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
    """The same text in plain messages, for a server that takes no tools."""
    plain = [Message("user" if message.role == "tool" else message.role, message.text) for message in messages]
    if tools:
        plain[0] = replace(plain[0], content=f"{plain[0].content}\n\n{_as_json(tools)}")
    return plain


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
        runs = unspaced(text)
        in_words = (len(text.split()) - len(runs)) * (self.sizing.tokens_per_word or DEFAULT_TOKENS_PER_WORD)
        in_runs = len("".join(runs).encode()) * (self.sizing.tokens_per_byte or _DEFAULT_TOKENS_PER_BYTE)
        return round(in_words + in_runs)

    @cached_property
    def _count_again(self) -> Callable[[str], int]:
        """Each turn of a conversation repeats the ones before it."""
        return lru_cache(1024)(self.count)

    def count_message(self, message: Message) -> int:
        """Most templates leave out the reasoning of earlier turns."""
        calls = message.tool_calls if self.sizing.tools != "ignored" else ()
        return self._count_again(Message(message.role, message.content, calls).text)

    def tools_text(self, tools: tuple[Tool, ...]) -> str:
        """About what the model reads of them."""
        return _as_json(tools) if self.sizing.tools != "ignored" else ""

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

    def request(
        self, messages: list[Message], max_tokens: int, chat: bool, tools: tuple[Tool, ...] = (), **fields: Any
    ) -> Request:
        """Without `chat`, an in-process engine gets the bare text if it can read that; a server has its template."""
        ids, chat = None, chat or self.sizing.templated
        if self.sizing.tools == "refused":
            messages, tools = _without_tools(messages, tools), ()
        if self.sizing.token_ids and self.tokenizer:
            text = messages[0].content
            ids = self.tokenizer.encode_chat(messages, tools) if chat else self.tokenizer.encode(text, bos=True)
            tokens = len(ids)
        elif (len(messages) > 1 or tools) and self.exact and self.exact.template and self.sizing.overhead_tokens > 2:
            tokens = len(self.exact.encode_chat(messages, tools if self.sizing.tools != "ignored" else ()))
        else:
            tokens = (
                self.sizing.overhead_tokens
                + self.count(self.tools_text(tools))
                + sum(map(self.count_message, messages))
            )
        return Request(
            messages=messages, tools=tools, token_ids=ids, prompt_tokens=tokens, max_tokens=max_tokens, **fields
        )
