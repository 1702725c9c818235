"""Starting a server from its profile, and asking any server what it is."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from macbench.backends.remote.dialects.dialect import Body
from macbench.backends.remote.dialects.registry import DIALECTS
from macbench.backends.remote.http import reason
from macbench.backends.remote.reader import error_text
from macbench.backends.remote.wire import Origin, is_loopback
from macbench.backends.servers import profiles
from macbench.backends.servers.profiles import Profile
from macbench.base.children import Child
from macbench.base.errors import InputError, RunError
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.plan import EngineSettings

_ASK_TIMEOUT_S = 10
_START_TIMEOUT_S = 900


@dataclass
class Server:
    """A server that answers."""

    url: str
    model: str
    listed_as: str | None = None
    name: str = "unknown server"
    profile: Profile | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    listed: list[str] = field(default_factory=list)

    @property
    def lists_model(self) -> bool:
        return bool({self.model, f"{self.model}:latest"} & set(self.listed))


def _get(origin: Origin, path: str, timeout_s: float = _ASK_TIMEOUT_S) -> tuple[int, dict[bytes, bytes], bytes]:
    # On a thread of its own, because a notebook already runs an event loop on this one.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, origin.call(path, None, timeout_s)).result()


def _json_at(body: bytes, dotted: str) -> Any:
    try:
        value = json.loads(body)
        for key in filter(None, dotted.split(".")):
            value = value[int(key)] if isinstance(value, list) else value[key]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return value


def inspect(
    url: str, headers: dict[str, str], model: str | None, timeout_s: float, backend: str | None = None
) -> Server:
    """Check that the server answers, settle the model's name, and recognise the server unless `backend` names it."""
    origin, timeout_s = Origin(url, headers), min(timeout_s, _ASK_TIMEOUT_S)
    try:
        listing = _get(origin, "models", timeout_s)
    except OSError as error:
        raise RunError(
            f"Cannot reach {url.partition('?')[0]}: {reason(error)}. Start the server, or check --url."
        ) from None
    status, reply_headers, body = listing
    if status in (401, 403):
        raise RunError(f"The server refused access ({error_text(body)}). Put its key in MACBENCH_API_KEY.")
    if 300 <= status < 400:
        raise RunError(
            f"The server redirects to {reply_headers.get(b'location', b'').decode('latin-1')}. Use that as --url."
        )
    entries = _json_at(body, "data") if status == 200 else None
    listed = (
        [str(entry["id"]) for entry in entries if isinstance(entry, dict) and "id" in entry]
        if isinstance(entries, list)
        else []
    )
    replies = {"/v1/models": listing}

    def ask(path: str) -> tuple[int, dict[bytes, bytes], bytes]:
        if path not in replies:
            try:
                replies[path] = _get(origin, path, min(timeout_s, 2))
            except OSError:
                replies[path] = (0, {}, b"")
        return replies[path]

    server = Server(url, model or "", listed=listed)
    candidates = {backend: profiles.load(backend)} if backend else profiles.readable(server.findings)
    for name, profile in candidates.items():
        if backend or (profile.sign and _shows(ask(profile.sign.path), profile.sign.pattern)):
            server.name, server.profile = profiles.short(name), profile
            for key, place in profile.read.items():
                path, _, dotted = place.partition(" ")
                if isinstance(value := _json_at(ask(path)[2], dotted), str | int | float):
                    server.facts[key] = value
            break
    _settle_model(server, listed, status, body)
    return server


def _shows(reply: tuple[int, dict[bytes, bytes], bytes], pattern: str) -> bool:
    status, headers, body = reply
    text = b"".join(b"%s: %s\n" % pair for pair in headers.items()) + body[:65536]
    return status == 200 and bool(re.search(pattern, text.decode(errors="replace"), re.S))


def _settle_model(server: Server, listed: list[str], status: int, body: bytes) -> None:
    default = server.profile.default_model if server.profile else None
    if server.model:
        if listed and server.model != default and not server.lists_model:
            message = f"The server does not list {server.model}, and may be answering with {', '.join(listed[:3])}."
            server.findings.append(codes.MODEL_NOT_LISTED.of(message))
    elif len(listed) == 1:
        server.model, server.listed_as = default or listed[0], listed[0]
    elif default:
        server.model = default
        message = "The server does not say which model it has loaded."
        server.findings.append(codes.MODEL_NOT_LISTED.of(message, "Name it as MODEL, as the server was given it."))
    elif listed:
        raise InputError(f"The server lists {len(listed)} models. Name one as MODEL: {', '.join(listed[:8])}.")
    elif status == 404:
        raise RunError("The server has no list of models at this address. Name the model as MODEL, or check --url.")
    else:
        raise RunError(f"The server lists no model (HTTP {status}: {error_text(body)}). Load one, or name it as MODEL.")


def request_body(server: Server, engine: EngineSettings, end_ids: set[int]) -> Body:
    """Never a seed: it turns batching off in mlx_lm.server."""
    body: dict[str, Any] = {"model": server.model, "stream": True, "temperature": engine.temperature}
    if engine.top_p < 1:
        body["top_p"] = engine.top_p
    if server.profile:
        body |= server.profile.body
        if server.profile.ban_end_tokens and end_ids:
            body["logit_bias"] = {str(token): -100 for token in sorted(end_ids)}
    elif is_loopback(server.url):
        body["ignore_eos"] = "$exact"
    return Body(DIALECTS[engine.endpoint], body | engine.extra_body)


def program(name: str, profile: Profile) -> str:
    assert profile.launch
    first = str(profile.launch.command[0])
    beside_python = f"{os.environ.get('PATH', '')}{os.pathsep}{Path(sys.executable).parent}"
    found = sys.executable if first == "{python}" else shutil.which(os.path.expanduser(first), path=beside_python)
    if not found:
        raise InputError(f"{first} is not on the PATH, and the backend {name} needs it. {profile.install}".strip())
    return found


class Managed:
    """A server of our own on a free loopback port, with a scratch folder that goes when it does."""

    def __init__(self, name: str, profile: Profile, values: dict[str, Any], log: IO[bytes]) -> None:
        assert profile.launch
        self._name, self._launch, self._log = name, profile.launch, log
        self._program = program(name, profile)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/v1"
        self._scratch = tempfile.TemporaryDirectory(prefix="macbench-", ignore_cleanup_errors=True)
        self._values = values | {"host": "127.0.0.1", "port": port, "scratch": self._scratch.name}
        self._children: list[Child] = []
        self.model = self._fill(profile.model or "{model}")

    def _fill(self, template: str | int) -> str:
        """Placeholders are replaced in one pass and nothing goes through a shell, so a value stays a value."""
        return re.sub(r"\{(\w+)\}", lambda match: str(self._values.get(match[1], match[0])), str(template))

    def settings(self) -> dict[str, Any]:
        """The settings that the profile passes on, and no others."""
        used = set(re.findall(r"\{(\w+)\}", repr(self._launch)))
        used |= {"context"} if "total_context" in used else set()
        names = ("slots", "context", "threads", "kv_type", "prefill_step")
        return {name: self._values[name] for name in names if name in used and self._values.get(name)}

    def _spawn(self, command: list[Any]) -> Child:
        launch = self._launch
        words = [self._program if word == launch.command[0] else self._fill(word) for word in command]
        env = os.environ | {key: self._fill(value) for key, value in launch.env.items()}
        folder = self._scratch.name
        try:
            child = Child(words, scratch=folder, stdout=self._log, stderr=subprocess.STDOUT, env=env, cwd=folder)
        except OSError as error:
            raise RunError(f"Cannot start {words[0]}: {error.strerror}. Check the profile {self._name}.") from None
        self._children.append(child)
        return child

    def start(self) -> float:
        """Seconds until it answers. Setting up, such as importing the model, is left out."""
        launch, began = self._launch, time.monotonic()
        for name, text in launch.files.items():
            Path(self._scratch.name, name).write_text(self._fill(text))
        extra = [word for key, words in launch.when.items() if self._values.get(key) for word in words]
        self.child = self._spawn([*launch.command, *extra])
        origin = Origin(self.url, {})
        while self.child.process.poll() is None and time.monotonic() - began < _START_TIMEOUT_S:
            with contextlib.suppress(OSError):
                if _get(origin, launch.ready)[0] == 200:
                    break
            time.sleep(0.05)
        else:
            fate = self.child.fate() if self.child.process.returncode is not None else "did not become ready"
            raise RunError(f"{self._name} {fate} while starting.")
        ready_s = time.monotonic() - began
        for command in launch.setup:
            step = self._spawn(command)
            with contextlib.suppress(subprocess.TimeoutExpired):
                step.process.wait(_START_TIMEOUT_S)
            if step.process.returncode != 0:
                raise RunError(f"Setting up {self._name} failed at `{' '.join(command[:2])}`.")
        return ready_s

    def stop(self) -> None:
        for child in reversed(self._children):
            child.stop()
        self._scratch.cleanup()
