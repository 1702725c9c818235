"""Generated conversations. The replies in the history are scripted, so that every backend is given the same turns."""

import json
import math
from collections.abc import Iterator
from itertools import cycle
from random import Random

from macbench.core.backend import Function, Invocation, Message, Tool, ToolCall
from macbench.core.plan import TURN_TOKENS, Point
from macbench.workloads.sources import prose
from macbench.workloads.sources.items import Item
from macbench.workloads.sources.prompts import Prompts

_ASK = " Describe in detail what to do next."
# Each tool's description, its one argument, and the kind of text that it returns.
_TOOLS = {
    "read_file": ("Return the text of one file of the project, with its indentation as it stands.", "path", "code"),
    "search": ("Return every record of the project's data that matches a regular expression.", "pattern", "records"),
    "run_tests": ("Run the tests in one file, and return the source of each one that fails.", "path", "code"),
    "read_docs": ("Return the page of the project's manual that covers a topic.", "topic", "article"),
}
_TOKENS_FOR_A_TOOL = 250  # of the first prompt, so that the tools never crowd out the rest
_RESULT_SHARES = (0.5, 1.5, 0.25, 1.75)  # of --tool-tokens


def items(point: Point, prompts: Prompts) -> list[Item]:
    return list(_agent(point, prompts) if point.tool_tokens else _chat(point, prompts))


def _text(prompts: Prompts, kind: str, tokens: int, before: str = "", after: str = "") -> str:
    return (prompts.sizer.fit(prose.words(prompts.random, kind), tokens, before, after) + after).strip()


def _chat(point: Point, prompts: Prompts) -> Iterator[Item]:
    assert point.prompt_tokens and point.output_tokens and point.turns
    messages = [Message("system", _text(prompts, "article", point.prompt_tokens, prompts.openings.next()))]
    for _ in range(point.turns):
        messages = [*messages, Message("user", _text(prompts, "story", TURN_TOKENS, after=_ASK))]
        yield Item(messages=messages)
        messages = [*messages, Message("assistant", _text(prompts, "story", point.output_tokens))]


def _agent(point: Point, prompts: Prompts) -> Iterator[Item]:
    """Early turns only append. Later ones end with a reminder that the next drops, so the cache has to rewind."""
    assert point.prompt_tokens and point.output_tokens and point.turns and point.tool_tokens
    names = list(_TOOLS)[: max(point.prompt_tokens // _TOKENS_FOR_A_TOOL, 1)]
    tools = tuple(map(_tool, names))
    # Not by the backend's count, which differs between the sides of a comparison.
    room = max(point.prompt_tokens - 60 * len(tools), 16)
    system = _text(prompts, "article", room, prompts.openings.next())
    messages = [Message("system", system), Message("user", _text(prompts, "code", TURN_TOKENS, after=_ASK))]
    for turn, name, share in zip(range(1, point.turns + 1), cycle(names), cycle(_RESULT_SHARES)):
        reminder = Message("user", f"This is step {turn} of {point.turns}.{_ASK}")
        yield Item(messages=[*messages, reminder] if turn >= math.ceil(point.turns / 2) > 1 else messages, tools=tools)
        call = _call(name, turn, prompts.random)
        thought = _text(prompts, "article", point.output_tokens)
        result = _text(prompts, _TOOLS[name][2], round(share * point.tool_tokens))
        messages = [*messages, Message("assistant", thought, (call,)), Message("tool", result, tool_call_id=call.id)]


def _tool(name: str) -> Tool:
    description, argument, _ = _TOOLS[name]
    schema = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return Tool(Function(name, description, schema))


def _call(name: str, turn: int, random: Random) -> ToolCall:
    arguments = json.dumps({_TOOLS[name][1]: prose.fill("{verb}_{field}", random)})
    return ToolCall(f"call{turn:05}", Invocation(name, arguments))
