"""Reads one reply of an OpenAI-compatible server, in whatever shape it comes."""

import json
import re
from typing import Any

import msgspec

from macbench.core.backend import Chunk
from macbench.core.records import Done

MAX_EVENT_BYTES = 4 * 2**20
# Each further line of an unfinished event means parsing it again, so that stops early.
_MAX_SPANNING_BYTES = 2**16
_LINE_END = re.compile(rb"\r\n|\r")
_FAILED_FINISH = ("error", "abort", "aborted", "cancelled", "canceled", "timeout")
_decode = msgspec.json.Decoder().decode


class ReplyReader:
    """Takes the body's bytes as they arrive, and appends a Chunk for each event that carries generated text."""

    def __init__(self, request_id: int, out: list[Chunk | Done]) -> None:
        self._out = out
        self._done = Done(request_id, 0)
        self._rest = b""  # an unfinished line
        self._data = b""  # lines of an event that are not yet a whole JSON value
        self._plain = b""  # what was no event at all: an error, or a reply that was not streamed
        self._error_event = False
        self._reasoning_tokens = 0
        self.chunks = 0
        self.characters = self.reasoning_characters = 0
        self.over = False
        self.fingerprint: str | None = None

    def feed(self, data: bytes, now: int) -> None:
        if b"\r" in data:
            # A CRLF split between reads becomes two line ends, which is harmless: blank lines decide nothing here.
            data = _LINE_END.sub(b"\n", data)
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line:
                self._line(line, now)
        if len(self._rest) + len(self._data) + len(self._plain) > MAX_EVENT_BYTES:
            self._rest = self._data = self._plain = b""
            self._fail(f"one event was over the limit of {MAX_EVENT_BYTES // 2**20} MiB")

    def _line(self, line: bytes, now: int) -> None:
        if line.startswith(b"data:"):
            self._payload(line[5:].strip(), now)
        elif (bare := line.lstrip(b"\xef\xbb\xbf \t")) != line:  # a byte-order mark, or keep-alive spaces
            self._line(bare, now)
        elif line.startswith(b"event:"):
            self._error_event = line[6:].strip() == b"error"
        elif line.startswith(b"error:"):
            self._fail(error_text(line[6:]))
        elif not line.startswith((b":", b"id:", b"retry:")):
            self._plain += line + b"\n"

    def _payload(self, payload: bytes, now: int) -> None:
        if self._error_event:
            self._fail(error_text(payload))
        elif payload == b"[DONE]":
            self.over = True
        elif payload and not self._done.error:
            # An event may span several `data:` lines. Taking it as soon as it parses needs no blank line after it.
            data, self._data = self._data + payload, b""
            try:
                event = _decode(data)
            except (ValueError, RecursionError):
                event = _lenient(data)
            if event is not None:
                self._event(event, now)
            elif data != payload and len(data) > _MAX_SPANNING_BYTES:
                self._fail("an event was not valid JSON")
            elif data.startswith(b"{"):  # anything else is a keep-alive word, such as `ping`
                self._data = data

    def _event(self, event: Any, now: int) -> None:
        if type(event) is not dict:
            return
        if event.get("error") or event.get("object") == "error" or event.get("type") == "error":
            return self._fail(_message(event))
        choices = event.get("choices")
        choice = choices[0] if type(choices) is list and choices and type(choices[0]) is dict else {}
        delta = choice.get("delta") or choice.get("message")
        if type(delta) is dict:
            text, thought = delta.get("content"), delta.get("reasoning_content") or delta.get("reasoning")
            if type(text) is not str or len(delta) > 1:
                text = (
                    _text(text)
                    + _text(delta.get("refusal"))
                    + _text(delta.get("tool_calls") or delta.get("function_call"))
                )
            thought = _text(thought) if thought else ""
        else:
            text, thought = _text(choice.get("text")), ""
        if text or thought:
            if thought:
                self.reasoning_characters += len(thought)
            if text and self.reasoning_characters and not self._done.visible_ns:
                self._done.visible_ns = now
            self.chunks += 1
            self.characters += len(text) + len(thought)
            self._out.append(Chunk(self._done.id, now, thought + text))
        if finish := choice.get("finish_reason"):
            self._done.finish = str(finish)[:40]
            self.fingerprint = _text(event.get("system_fingerprint")) or None
            if self._done.finish in _FAILED_FINISH or choice.get("error"):
                self._fail(_message(choice) if choice.get("error") else f"the server ended the answer with {finish}")
        if usage := event.get("usage") or choice.get("usage") or _field(event, "x_groq", "usage"):
            self._usage(usage)
        if timings := event.get("timings"):
            self._timings(timings)

    def _usage(self, usage: Any) -> None:
        """Zero counts are placeholders, and running totals replace each other."""
        done = self._done
        done.prompt_tokens = _count(usage, "prompt_tokens") or _count(usage, "input_tokens") or done.prompt_tokens
        done.output_tokens = _count(usage, "completion_tokens") or _count(usage, "output_tokens") or done.output_tokens
        self._reasoning_tokens = _count(usage, "completion_tokens_details", "reasoning_tokens") or 0
        for path in (("prompt_tokens_details", "cached_tokens"), ("prompt_cache_hit_tokens",), ("cached_tokens",)):
            if (cached := _count(usage, *path)) is not None:
                done.cached_tokens = cached

    def _timings(self, timings: Any) -> None:
        done, decode_ms = self._done, _field(timings, "predicted_ms")
        done.drafted_tokens, done.accepted_tokens = _count(timings, "draft_n"), _count(timings, "draft_n_accepted")
        done.server_decode_ms = float(decode_ms) if type(decode_ms) in (int, float) and 0 < decode_ms < 1e12 else None
        if done.cached_tokens is None:
            done.cached_tokens = _count(timings, "cache_n")

    def _fail(self, message: str) -> None:
        self._done.error = self._done.error or message
        self.over = True

    def finish(self, now: int, status: int = 200, broken: str | None = None) -> Done:
        """The verdict. `broken` says how the connection ended, if not with the end of the reply."""
        done = self._done
        self.feed(b"\n", now)
        if status != 200:
            done.error = f"HTTP {status}: {done.error or error_text(self._plain) or 'no message'}"
        elif self._plain.strip() and not self.chunks and not done.finish:
            whole = _lenient(self._plain)
            if isinstance(whole, dict):
                self._event(whole, now)
            if not done.finish:
                self._fail(f"the reply is not an event stream: {error_text(self._plain)}")
        elif b'"error"' in self._plain:
            self._fail(error_text(self._plain))
        if self._data:
            self._fail(broken or "an event was not valid JSON")
        if not done.finish:
            self._fail(broken or "the stream ended without a finish_reason")
        if self._reasoning_tokens and not self.reasoning_characters:
            done.hidden_tokens = self._reasoning_tokens
        done.t_ns = now
        return done


def _lenient(data: bytes) -> Any:
    """Python's own parser, for what strict JSON forbids and servers still send: NaN, and half a character."""
    try:
        return json.loads(data.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None


def _field(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if type(value) is dict else None
    return value


def _count(value: Any, *path: str) -> int | None:
    found = _field(value, *path)
    if type(found) is str and found.isascii() and found.isdigit() and len(found) < 10:
        return int(found)
    return int(found) if type(found) in (int, float) and 0 <= found < 2**31 else None


def _text(value: Any, depth: int = 0) -> str:
    """The generated text in a string, a list of content parts or a tool call."""
    if type(value) is str:
        return value
    if type(value) is dict:
        value = [value.get(key) for key in ("text", "thinking", "function", "name", "arguments")]
    return "".join(_text(part, depth + 1) for part in value) if type(value) is list and depth < 8 else ""


def _message(error: Any) -> str:
    for key in ("error", "message", "detail"):
        error = _field(error, key) or error
    return " ".join(str(error).split())[:300].encode(errors="replace").decode()


def error_text(body: bytes) -> str:
    return _message(_lenient(body) or body[:2000].decode(errors="replace"))
