"""Which fields of a record make its prompt, and how much of its text they leave out."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from macbench.core.backend import Message
from macbench.workloads.sources import chats
from macbench.workloads.sources.items import Item, Skip

Row = dict[str, Any]
CONVERSATION_KEYS = ("conversations", "conversation", "messages", "contents")
PROMPT_KEYS = (
    *("prompt", "prompts", "instruction", "question", "text", "input", "query", "content"),
    *("turns", "text_input", "inputs", "problem", "user_prompt", "instructions"),
)
PASSAGE_KEYS = ("context", "contexts", "passage", "passages", "article", "document", "documents")
CONTEXT_KEYS = ("input", *PASSAGE_KEYS, "choices", "options")
_HISTORY_KEYS = ("history", "chat_history", "conversation_history")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions")
_ENVELOPES = ("body", "params", "request", "row")  # of batch files, request logs and Hugging Face's viewer
_ANSWER_KEY = re.compile(
    "answer|respons|reply|output|completion|reference|solution|target|label|chosen|rejected|summary|highlights|expected"
)
_INPUT_KEY = re.compile("tool|function|context|histor|conversation|doc|passage|previous")  # as in `tool_outputs`
_NAME = re.compile(r"[-\da-f]+|\w+://[!-~]+|[!-~]{0,200}", re.I | re.A)  # an id or an address, as against text
_SEALED = ("encrypted_content", "signature", "thoughtSignature")  # only the service that wrote them can read them
_LEAST_CHARACTERS = 60  # anything shorter is a label


def opened(row: Row) -> Row:
    """A record with lower-case keys, and the request lifted out of any envelope."""
    row = {str(key).strip().lower(): value for key, value in row.items()}
    for key in _ENVELOPES:
        if isinstance(inner := chats.parsed(row.get(key)), dict):
            del row[key]
            return row | opened(inner)
    return row


def prompt_key(row: Row) -> str | None:
    return next((key for key in (*CONVERSATION_KEYS, *PROMPT_KEYS) if row.get(key) not in (None, "")), None)


def conversation(row: Row, merge: bool = True) -> list[Message]:
    """The system text, the history and the prompt, with any recorded answer."""
    if not (key := prompt_key(row)):
        raise Skip("no prompt, messages or conversations field")
    value = chats.parsed(row[key])
    holds_turns = isinstance(value, list) and any(map(chats.is_turn, value))
    if key in CONVERSATION_KEYS or holds_turns:
        turns = chats.conversation(value, merge)
    else:
        # MT-Bench's later turns follow answers that the file does not hold.
        text = chats.text_of(value[:1] if key == "turns" and isinstance(value, list) else row[key])
        turns = [Message("user", text)] if text.strip() else []
    system = [Message("system", text) for text in _texts(row, _SYSTEM_KEYS, key, turns)]
    if turns and turns[-1].role == "user" and not holds_turns:
        turns[-1] = Message("user", "\n\n".join([turns[-1].content, *_texts(row, CONTEXT_KEYS, key, turns)]))
    messages = [*system, *(turn for name in _HISTORY_KEYS for turn in _history(chats.parsed(row.get(name)))), *turns]
    # Many templates take one system message only.
    while len(messages) > 1 and messages[0].role == messages[1].role == "system" and (merge or system):
        messages[:2] = [Message("system", f"{messages[0].content}\n\n{messages[1].content}")]
    return messages


def _texts(row: Row, keys: tuple[str, ...], used: str, turns: list[Message]) -> list[str]:
    """The text of those fields, less any that the turns already hold."""
    texts = dict.fromkeys(_all_text(row.get(key)) for key in keys if key != used)
    said = [turn.content for turn in turns]
    return [
        text
        for text in texts
        if text.strip() and not any(text == own or (len(text) >= _LEAST_CHARACTERS and text in own) for own in said)
    ]


def _all_text(value: Any, depth: int = 0) -> str:
    """Passages come in lists, with titles, and in lists of those."""
    if depth > 4 or not isinstance(value, dict | list):
        return chats.text_of(value)
    if isinstance(value, dict) and value.keys() & {"text", "parts", "type"}:
        return chats.text_of(value)
    parts = value.values() if isinstance(value, dict) else value
    return "\n".join(filter(None, (_all_text(part, depth + 1) for part in parts)))


def _history(entries: Any) -> list[Message]:
    """Turns, or else exchanges of a question and then its answer."""
    if not isinstance(entries, list):
        return []
    if all(map(chats.is_turn, entries)):
        return chats.conversation(entries)
    if all(isinstance(entry, str) for entry in entries):
        entries = [entries[start : start + 2] for start in range(0, len(entries), 2)]
    pairs = [_exchange(entry) if isinstance(entry, dict) else entry for entry in entries]
    turns = []
    for question, answer in (pair for pair in pairs if isinstance(pair, list) and len(pair) == 2):
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return chats.conversation(turns)


def _exchange(entry: Row) -> list[Any]:
    asked = [key for key in entry if chats.ROLES.get(key) == "user" or key in PROMPT_KEYS]
    answered = [key for key in entry if chats.ROLES.get(key) == "assistant" or _ANSWER_KEY.search(key)]
    return [entry[asked[0]], entry[answered[0]]] if asked and answered else []


def item(row: Row, merge: bool = True) -> Item:
    messages = chats.asked(conversation(row, merge))
    return Item(messages=messages, tools=chats.tools_of(row.get("tools") or row.get("functions")))


def coverage(row: Row, sent: Item) -> tuple[int, Counter[str]]:
    """The characters sent, and by field those left out. It goes by the text itself, and so holds for any layout."""
    answer = conversation(row)[len(sent.messages) :]
    parts = list(_strings(msgspec.to_builtins([sent.messages, sent.tools])))
    whole = {*parts, *_strings(msgspec.to_builtins(answer))}
    accounted = "\n".join([*whole, *(message.text for message in sent.messages)])
    # A field that quotes the prompt is the same record again, formatted for training.
    opening = next(message.content for message in sent.messages if message.role == "user").partition("\n")[0]
    unsent = Counter[str]()
    for key, value in row.items():
        texts = [
            text
            for text in _strings(value)
            if text not in whole and not _NAME.fullmatch(text) and text not in accounted
        ]
        size = sum(len(text) for text in texts if len(opening) < 16 or opening not in text)
        if size >= _LEAST_CHARACTERS and (_INPUT_KEY.search(key) or not _ANSWER_KEY.search(key)):
            unsent[key] = size
    return sum(map(len, parts)), unsent


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        part = chats.parsed(pending.pop())
        if isinstance(part, dict):
            pending += (field for key, field in part.items() if key not in _SEALED)
        elif isinstance(part, list | tuple):
            pending += part
        elif isinstance(part, str):
            yield chats.text_of(part)
