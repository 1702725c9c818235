"""Text from outside: reading it as people save it, and keeping it harmless and impersonal."""

import codecs
import io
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


def open_text(path: Path) -> TextIO:
    """Open UTF-8, UTF-16, UTF-32 or Windows-1252 text, with any line ends, as a stream."""
    try:
        raw = path.open("rb")
        head = raw.peek(4)[:4]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        encoding = "utf-32"
    elif head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    elif head[1::2] == b"\0\0" or head[0::2] == b"\0\0":
        encoding = "utf-16-le" if head[0] else "utf-16-be"
    else:
        return io.TextIOWrapper(raw, "utf-8-sig", "macbench.cp1252")
    return io.TextIOWrapper(raw, encoding, "replace")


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
