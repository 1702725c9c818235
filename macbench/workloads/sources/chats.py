"""Conversations and tools as OpenAI, Anthropic, Gemini and ShareGPT write them, read by role and not by position."""

import ast
import contextlib
import json
import unicodedata
from collections.abc import Iterator
from itertools import count, dropwhile
from typing import Any

from msgspec.structs import replace

from macbench.core.backend import Function, Invocation, Message, Role, Tool, ToolCall
from macbench.workloads.sources.items import Skip

_NAMES: dict[Role, tuple[str, ...]] = {
    "user": ("human", "user", "prompter"),
    "system": ("system", "developer"),
    "assistant": ("gpt", "chatgpt", "assistant", "bing", "bard", "model", "bot", "ai"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
}
ROLES = {name: role for role, names in _NAMES.items() for name in names}
_CALLS = ("function_call", "tool_call", "tool_use", "custom_tool_call")
_RESULTS = ("function_call_output", "tool_result", "custom_tool_call_output")


def text_of(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("text", value.get("parts"))
    if isinstance(value, list):
        return "\n".join(filter(None, (text_of(part) for part in value if isinstance(part, str | dict))))
    # Half an emoji, which JSON allows, cannot be sent or tokenized.
    return "" if value is None else str(value).encode(errors="replace").decode()


def parsed(value: Any) -> Any:
    """The list or object that a cell or a string holds as JSON, or else the value itself."""
    if isinstance(value, str) and value.startswith("[{'"):  # as pandas writes turns into a CSV file
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value)))
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & value.keys() or value.get("type") in _CALLS + _RESULTS)


def conversation(turns: Any, merge: bool = True) -> list[Message]:
    """Every turn. `merge` joins neighbours of one role, since many templates want the speakers to alternate."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Skip("a conversation that is not a list of turns")
    # ShareGPT cuts long chats into parts, which may open with an answer. Many templates refuse that.
    turns = list(dropwhile(lambda turn: turn.get("from") in _NAMES["assistant"], turns))
    messages: list[Message] = []
    unanswered: list[str] = []
    ids = (f"call{number:05}" for number in count())  # for layouts that pair calls and results by their order
    for message in (message for turn in turns for message in _messages(turn)):
        if message.tool_calls:
            named = tuple(replace(call, id=call.id or next(ids)) for call in message.tool_calls)
            message = replace(message, tool_calls=named)
            unanswered += [call.id for call in named]
        if message.role == "tool" and not message.tool_call_id:
            message = replace(message, tool_call_id=unanswered.pop(0) if unanswered else next(ids))
        same_speaker = messages and messages[-1].role == message.role != "tool"
        if same_speaker and (merge or message.tool_calls):
            last = messages.pop()
            content = "\n\n".join(filter(None, [last.content, message.content]))
            message = replace(last, content=content, tool_calls=last.tool_calls + message.tool_calls)
        messages.append(message)
    return messages


def asked(messages: list[Message]) -> list[Message]:
    """Without the answer at its end, which is what a model would be asked to write."""
    if not any(message.role == "user" for message in messages):
        raise Skip("no turn by the user")
    last = max(index for index, message in enumerate(messages) if message.role != "assistant")
    return messages[: last + 1]


def _messages(turn: dict[str, Any]) -> Iterator[Message]:
    kind = turn.get("type")
    unnamed = "user" if "parts" in turn else kind  # Gemini's default
    name = unicodedata.normalize("NFKC", str(turn.get("from") or turn.get("role") or unnamed)).strip(" .:").lower()
    content = turn.get("value", turn.get("content", turn.get("parts", turn.get("text"))))
    if name in _CALLS:
        call = turn if kind in _CALLS else parsed(content)
        calls = tuple(map(_call, call if isinstance(call, list) else [call]))
        yield Message("assistant", "", calls)
    elif name in _RESULTS:
        call_id = text_of(turn.get("call_id") or turn.get("tool_use_id"))
        yield Message("tool", _result(turn.get("output", content)), tool_call_id=call_id)
    elif ROLES.get(name) == "tool":
        call_id, tool = text_of(turn.get("tool_call_id")), text_of(turn.get("name"))
        yield Message("tool", _result(content), tool_call_id=call_id, name=tool or None)
    elif name in ROLES:
        yield from _spoken(ROLES[name], content, turn)
    elif name != "reasoning":  # sealed by the service that wrote it
        raise Skip("a turn whose role is missing or unknown")


def _spoken(role: Role, content: Any, turn: dict[str, Any]) -> Iterator[Message]:
    """Anthropic and Gemini keep calls, results and thinking among the blocks of a turn; OpenAI keeps them beside it."""
    blocks = [block for block in _listed(content) if isinstance(block, dict)]
    for block in blocks:
        if block.get("type") in _RESULTS:
            yield from _messages(block)
        elif isinstance(result := block.get("functionResponse"), dict):
            yield Message("tool", _result(result.get("response")))
    calls = [block for block in blocks if block.get("type") in _CALLS]
    calls += [block["functionCall"] for block in blocks if "functionCall" in block]
    calls += _listed(parsed(turn.get("tool_calls") or turn.get("function_call")))
    thinking = text_of(turn.get("reasoning_content") or [block.get("thinking") for block in blocks])
    text = text_of(content)
    if text.strip() or calls:
        yield Message(role, text, tuple(map(_call, calls)), reasoning_content=thinking or None)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _as_json(value: Any) -> str:
    return text_of(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _result(value: Any) -> str:
    return text_of(value) or (_as_json(value) if isinstance(value, dict) else "")


def _call(call: Any) -> ToolCall:
    if not isinstance(call, dict):
        return ToolCall("", Invocation("tool", _as_json({"input": call})))
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = function.get("arguments", function.get("input", function.get("args", {})))
    invocation = Invocation(text_of(function.get("name")) or "tool", _as_json(arguments))
    return ToolCall(text_of(call.get("call_id") or call.get("id")), invocation)


def tools_of(value: Any) -> tuple[Tool, ...]:
    """Those with a name. A service's built-in tools have none, and no text to send."""
    tools = []
    groups = [entry for entry in _listed(parsed(value)) if isinstance(entry, dict)]
    for entry in (own for group in groups for own in _listed(group.get("functionDeclarations", group))):
        given = entry.get("function") or entry if isinstance(entry, dict) else None
        if isinstance(given, dict) and given.get("name"):
            schema, strict = parsed(given.get("parameters", given.get("input_schema"))), given.get("strict")
            function = Function(
                text_of(given["name"]),
                text_of(given.get("description")) or None,
                schema if isinstance(schema, dict) else None,
                strict if isinstance(strict, bool) else None,
            )
            tools.append(Tool(function))
    return tuple(tools)
