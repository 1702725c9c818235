"""A prompt from a data set, a task or a recording, with what is needed to score its answer."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from macbench.core.backend import Message, Tool


class Arrival(Struct):
    """When a request of a trace came, and the names of the blocks that its prompt was made of."""

    at_s: float
    blocks: list[str]
    block_tokens: int


class Item(Struct, kw_only=True, omit_defaults=True):
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    scorer: str | None = None
    references: list[str] = []
    max_tokens: int = 128
    subtask: str | None = None
    key: str = ""  # the scorer's own: a database's path or script, or MRCR's prefix
    recorded_tokens: int = 0  # the prompt's length when it was recorded
    arrival: Arrival | None = None
    record: int | None = None  # its place in its file, from 1, counting the records that were skipped

    @property
    def size_bytes(self) -> int:
        return sum(len(message.text.encode()) for message in self.messages) + len(msgspec.json.encode(self.tools))

    @property
    def most_tokens(self) -> int:
        """Enough room for the prompt, whatever the tokenizer."""
        if self.arrival:
            return round(1.1 * self.recorded_tokens)
        return min(self.size_bytes // 2, round(1.5 * self.recorded_tokens) or 2**30)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(message.tool_calls for message in self.messages)

    def opened(self, opening: str) -> list[Message]:
        first, *rest = self.messages
        return [replace(first, content=f"{opening} {first.content}"), *rest] if opening else self.messages


class Skip(Exception):
    """Why a record cannot be used, as it should be told to the user."""
