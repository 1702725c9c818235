"""The turns of a conversation as requests, each with what a perfect cache would reuse of an earlier one."""

from collections.abc import Iterator
from itertools import accumulate

from macbench.core.backend import Message, Request, shared_length
from macbench.workloads.sources.items import Item
from macbench.workloads.sources.sizer import PromptSizer


def turns(items: list[Item], sizer: PromptSizer, opening: str, output_tokens: int | None) -> Iterator[Request]:
    """One pass. All its turns have the same opening, which defeats only the caches of earlier passes."""
    count = sizer.count_message
    earlier: list[tuple[Request, list[Message]]] = []
    latest: dict[int, int] = {}  # by a hash of its first messages, the last turn that began so
    for turn, item in enumerate(items, 1):
        messages, max_tokens = item.opened(opening), output_tokens or item.max_tokens
        request = sizer.request(messages, max_tokens, chat=True, tools=item.tools, reuse=True, turn=turn)
        request.record = item.record
        # Templates put the tools at or near the front.
        parts = [Message("system", sizer.tools_text(request.tools)), *request.messages]
        keys = list(accumulate(parts, lambda key, part: hash((key, part)), initial=0))[3:]
        if earlier:
            request.follows = next((latest[key] for key in reversed(keys) if key in latest), turn - 1)
            base, before = earlier[request.follows - 1]
            same = shared_length(before, parts)
            old, new = ("".join(part.text for part in side[same : same + 1]) for side in (before, parts))
            common = sizer.count(old[: shared_length(old, new)])
            if base.token_ids and request.token_ids:
                shared = shared_length(base.token_ids, request.token_ids)
                # The same objects, so that a long history is held once.
                request.token_ids[:shared] = base.token_ids[:shared]
            elif same == len(before):
                shared = base.prompt_tokens
            else:
                kept = sizer.sizing.head_tokens + sum(map(count, before[:same])) + common
                whole = sizer.sizing.overhead_tokens + sum(map(count, before))
                shared = min(round(base.prompt_tokens * kept / max(whole, 1)), base.prompt_tokens - 1)
            request.planned_cached = min(shared, request.prompt_tokens - 1)
            if _has_new_opening(before, parts, same):
                unchanged = sum(map(count, set(before[same:]) & set(parts[same:])))
                ending = sizer.count(old[len(old) - shared_length(old[::-1], new[::-1]) :])
                request.stranded_tokens = min(unchanged + ending, base.prompt_tokens - shared)
        earlier.append((request, parts))
        latest.update(dict.fromkeys(keys, turn))
        yield request


def _has_new_opening(before: list[Message], parts: list[Message], same: int) -> bool:
    """Whether it is the same conversation, with something changed ahead of the user's first words."""
    first = next((index for index, part in enumerate(before) if part.role == "user"), 0)
    if same > first:
        return False
    # If those words are what changed, a later message has to vouch for the conversation.
    witnesses = before[first : first + 1] if same < first else before[first + 1 : -1]
    return bool(witnesses) and witnesses[0] in parts
