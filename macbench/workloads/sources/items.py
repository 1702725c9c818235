"""A prompt from a data set, a task or a recording, with what is needed to score its answer."""

from msgspec import Struct

from macbench.core.backend import Message, Tool


class Item(Struct, kw_only=True, omit_defaults=True):
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    scorer: str | None = None
    references: list[str] = []
    max_tokens: int = 128
    subtask: str | None = None
    key: str = ""  # the scorer's own: a database's path or script, or MRCR's prefix


class Skip(Exception):
    """Why a record cannot be used, as it should be told to the user."""
