"""Text from outside: reading it as people save it, and keeping it harmless and impersonal."""

import codecs
import io
import json
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO, TypeVar

import msgspec

from macbench.base.errors import InputError

T = TypeVar("T")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PATH_START = r"(?:(?<![\w.~/])|(?<=file://)|(?<=[\[;\d][\d\[]m))"  # the last is the end of a colour code
_HOMES = re.compile(rf"{_PATH_START}/(?:Users|home)/(?!Shared\b)[^/\s\"']+")
HIDDEN = "[hidden]"


def _windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("macbench.cp1252", _windows_1252)


def open_text(path: Path, errors: str = "macbench.cp1252") -> TextIO:
    """Open Unicode text as a stream, with any line ends. Bytes that are not Unicode are read as Windows-1252."""
    try:
        raw = path.open("rb")
        # It looks at byte-order marks and zeros only, so it serves for any text.
        return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def not_unicode(path: Path) -> str | None:
    """The first passage that `open_text` has to read as Windows-1252, as it then reads."""
    with open_text(path, "strict") as file:
        try:
            while file.read(2**18):
                pass
        except UnicodeDecodeError as error:
            before = error.object[max(error.start - 20, 0) : error.start].rpartition(b"\n")[2]
            passage = before + error.object[error.start : error.start + 30].partition(b"\n")[0]
            return printable(passage.decode("utf-8", "macbench.cp1252").strip())
    return None


def printable(text: str) -> str:
    """One line, with no control character that a terminal would act on."""
    return _CONTROL.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def without_home(text: str) -> str:
    home = str(Path.home())
    return re.sub(rf"{_PATH_START}{re.escape(home)}(?![\w.-])", "~", text) if len(home) > 1 else text


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove what a stored result must not hold: keys, home folders and this machine's name."""
    for secret in secrets:
        if len(secret) >= 4:
            text = text.replace(secret, HIDDEN)
    text = _HOMES.sub("~", without_home(text))
    host = socket.gethostname()
    # A bare word such as "mac" or "server" identifies nobody, and replacing it would spoil the record.
    return (
        text if host.isalpha() and len(host) < 10 else re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", "[host]", text)
    )


def scrubbed(value: T, secrets: Iterable[str] = ()) -> T:
    """A record with every string in it scrubbed."""

    def walk(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: walk(item) for key, item in part.items()}
        if isinstance(part, list):
            return [walk(item) for item in part]
        return scrub(part, secrets) if isinstance(part, str) else part

    return msgspec.convert(walk(msgspec.to_builtins(value)), type(value))
