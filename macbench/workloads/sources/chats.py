"""Conversations and prompts in the layouts that people have, read by role rather than by position."""

import contextlib
import json
import unicodedata
from pathlib import Path
from typing import Any

from macbench.core.backend import Message, Role
from macbench.workloads.sources.items import Item, Skip

_ROLES: dict[str, Role] = dict.fromkeys(("human", "user", "prompter"), "user")
_ROLES |= {"system": "system", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "assistant", "bing", "bard", "model", "bot"), "assistant")
_TOOL_ROLES = ("tool", "function", "observation", "ipython")  # left out, since no tools are offered
CONVERSATION_KEYS = ("conversations", "conversation", "messages")
PROMPT_KEYS = ("prompt", "prompts", "instruction", "question", "text", "input", "query", "content")


def text_of(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("text")
    if isinstance(value, list):
        return "\n".join(
            part if isinstance(part, str) else str(part.get("text") or "")
            for part in value
            if isinstance(part, str | dict)
        )
    # Half an emoji, which JSON allows, cannot be sent or tokenized.
    return "" if value is None else str(value).encode(errors="replace").decode()


def messages_of(turns: Any, merge: bool = True) -> list[Message]:
    """The conversation up to the user's last turn, which is what a model would be asked to answer."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Skip("a conversation that is not a list of turns")
    messages: list[Message] = []
    for turn in turns:
        name = unicodedata.normalize("NFKC", str(turn.get("from") or turn.get("role"))).strip(" .:").lower()
        if not (role := _ROLES.get(name)) and not name.startswith(_TOOL_ROLES):
            raise Skip("a turn whose role is missing or unknown")
        content = text_of(turn.get("value", turn.get("content"))).strip()
        begun = any(message.role == "user" for message in messages)
        if not role or not content or (role == "assistant" and not begun) or (role == "system" and begun):
            continue
        if merge and messages and messages[-1].role == role:
            messages[-1] = Message(role, f"{messages[-1].content}\n\n{content}")
        else:
            messages.append(Message(role, content))
    while messages and messages[-1].role != "user":
        messages.pop()
    if not messages:
        raise Skip("no turn by the user")
    return messages


def prompt(row: dict[str, Any], folder: Path) -> Item:
    if isinstance(row.get("body"), dict):  # a line of an OpenAI batch file
        row = row["body"]
    key = next((key for key in (*CONVERSATION_KEYS, *PROMPT_KEYS) if row.get(key) not in (None, "")), None)
    if not key:
        raise Skip("no prompt, messages or conversations field")
    value = row[key]
    if key in CONVERSATION_KEYS and isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if key not in CONVERSATION_KEYS and not (isinstance(value, list) and value and isinstance(value[0], dict)):
        text = "\n\n".join(filter(None, [text_of(value), text_of(row.get("input")) if key == "instruction" else ""]))
        value = [{"role": "user", "content": text}]
    system = [{"role": "system", "content": row["system"]}] if row.get("system") and isinstance(value, list) else []
    return Item(messages=messages_of([*system, *value] if system else value))
