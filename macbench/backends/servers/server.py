"""Starting a server from its profile, and asking any server what it is."""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from msgspec.structs import replace

from macbench.backends import gpu_driver
from macbench.backends.remote.dialects.dialect import Body
from macbench.backends.remote.dialects.registry import DIALECTS
from macbench.backends.remote.http import reason
from macbench.backends.remote.reader import error_text
from macbench.backends.remote.wire import Origin, is_loopback, loading_pause_s
from macbench.backends.servers import profiles
from macbench.backends.servers.inquiry import ASK_TIMEOUT_S, Answer, Inquiry, fetch, same_model, values_at
from macbench.backends.servers.profiles import Profile
from macbench.base.children import Child
from macbench.base.errors import InputError, RunError
from macbench.base.text import HIDDEN
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.plan import EngineSettings
from macbench.core.records import Device
from macbench.models import names
from macbench.models.stores import ollama
from macbench.models.stores.files import ModelFiles

_SECRET_NAME = re.compile(r"(key|secret|password|auth|credentials?|token|hft)$", re.I)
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
    relays: bool = False  # it passes the model's requests on to another machine

    @property
    def lists_model(self) -> bool:
        return any(same_model(self.model, listed) for listed in self.listed)

    @property
    def rivals(self) -> set[str]:
        """The other models that it offers, if it offers this one."""
        return {name for name in self.listed if self.lists_model and not same_model(self.model, name)}

    @property
    def title(self) -> str | None:
        """Such as "Ollama 0.24", for a server that was recognised."""
        if not self.profile:
            return None
        release = re.match(r"v?(\d+\.\d+)", str(self.facts.get("version")))
        return " ".join(filter(None, [self.profile.title or self.name, release and release[1]]))


def inspect(
    url: str, headers: dict[str, str], model: str | None, timeout_s: float, backend: str | None = None
) -> Server:
    """Check that the server answers, settle the model's name, and recognise the server unless `backend` names it."""
    server, inquiry, listing = _recognise(url, headers, timeout_s, backend)
    server.model = model or ""
    settle_model(server, listing.status, listing.body)
    if server.profile:
        server.facts = inquiry.facts(server.profile.read, server.listed_as or server.model)
    # Behind a proxy a server may go unrecognised, and still say where its model runs.
    known = [server.profile] if server.profile else profiles.readable([]).values()
    server.relays = any(profile.cloud and inquiry.values(profile.cloud, server.model) for profile in known)
    return server


def chat_models(url: str, headers: dict[str, str], backend: str | None = None) -> list[str]:
    """The models that a server lists, less those that do not chat or that run in its maker's cloud."""
    server, inquiry, _ = _recognise(url, headers, ASK_TIMEOUT_S, backend)
    found = [name for name in dict.fromkeys(server.listed) if names.may_chat(name)]
    if profile := server.profile:
        found = [name for name in found if name not in profile.skip_names]
        found = [name for name in found if not (profile.cloud and inquiry.values(profile.cloud, name))]
        found = [name for name in found if not (profile.skip and inquiry.shows(profile.skip, name))]
    return found


def _recognise(
    url: str, headers: dict[str, str], timeout_s: float, backend: str | None
) -> tuple[Server, Inquiry, Answer]:
    origin = Origin(url, headers)
    try:
        listing = _listing(origin, timeout_s)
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
    server = Server(url, "", listed=list(map(str, values_at(body, "data.*.id"))) if status == 200 else [])
    inquiry = Inquiry(origin, min(timeout_s, 2), listing)
    candidates = {backend: profiles.load(backend)} if backend else profiles.readable(server.findings)
    for name, profile in candidates.items():
        if backend or any(map(inquiry.shows, profile.signs)):
            server.name, server.profile = profiles.short(name), profile
            break
    return server, inquiry, listing


def _listing(origin: Origin, timeout_s: float) -> Answer:
    """Waits while the server is loading."""
    began = time.monotonic()
    while True:
        status, headers, body = listing = fetch(origin, "models", min(timeout_s, ASK_TIMEOUT_S))
        if status != 503 or not (pause_s := loading_pause_s(headers, error_text(body), began, timeout_s)):
            return listing
        time.sleep(pause_s)


def settle_model(server: Server, status: int, body: bytes) -> None:
    listed = server.listed
    default = server.profile.default_model if server.profile else None
    if server.model:
        if listed and server.model != default and not server.lists_model:
            message = f"The server does not list {server.model}, and may be answering with {', '.join(listed[:3])}."
            server.findings.append(codes.MODEL_NOT_LISTED.of(message))
    elif len(listed) == 1:
        server.model, server.listed_as = default or listed[0], listed[0]
    elif default:
        server.model = default
        if default in listed:
            return
        message = "The server does not say which model it has loaded."
        server.findings.append(codes.MODEL_NOT_LISTED.of(message, "Name it as MODEL, as the server was given it."))
    elif listed:
        raise InputError(
            f"The server lists {len(listed)} models. Give --all-models, or name one as MODEL: {', '.join(listed[:8])}."
        )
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


def placeholders(engine: EngineSettings) -> dict[str, Any]:
    """The engine settings, in the forms that a profile's launch may ask for."""
    speculation = engine.speculation or ("draft-simple" if engine.draft_model else "")
    return {
        "threads": engine.threads or 0,
        "kv_type": engine.kv_type,
        "kv_bits": {"q8_0": 8, "q4_0": 4}.get(engine.kv_type),
        "flash_attn": engine.flash_attn or "",
        "flash_on": {"on": "true", "off": "false"}.get(engine.flash_attn or "", ""),
        "prefill_step": engine.prefill_step,
        "ubatch": engine.ubatch or "",
        "speculation": speculation,
        "drafts": speculation.startswith("draft"),
        "draft_tokens": engine.draft_tokens,
        "server_args": engine.server_args,
    }


def arguments(launch: profiles.Launch, values: dict[str, Any]) -> list[str | int]:
    more = [word for keys, words in launch.when.items() if any(map(values.get, keys.split())) for word in words]
    return [*launch.command, *more, *map(_anchored, shlex.split(values.get("server_args", "")))]


def environment(launch: profiles.Launch, values: dict[str, Any]) -> dict[str, str | int]:
    """A variable whose placeholder has no value is left as it is."""
    return {key: value for key, value in launch.env.items() if profiles.fill(value, values) or value == ""}


def _anchored(word: str) -> str:
    """The server starts in a scratch folder and without a shell, where a path must be whole."""
    path = os.path.expanduser(word)
    return os.path.abspath(path) if re.search(r"[./]", word) and os.path.exists(path) else path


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
        self._answers_to = profile.model or "{model}"

    @property
    def model(self) -> str:
        return self._fill(self._answers_to)

    @property
    def slots_asked(self) -> int:
        return int(self._values["slots"])

    def serve_installed(self, source: ModelFiles) -> None:
        """Put one of Ollama's models in the server's store, in place of the setup that would import a copy."""
        parameters = {"num_ctx": self._values["context"], "num_thread": self._values["threads"]}
        ollama.mirror(source, Path(self._fill(self._launch.env["OLLAMA_MODELS"])), self.model, parameters)
        self._launch = replace(self._launch, setup=[])

    def _fill(self, template: str | int, values: dict[str, Any] | None = None) -> str:
        return profiles.fill(template, values or self._values)

    def settings(self) -> dict[str, Any]:
        """The settings that the profile passes on, and no others."""
        used = set(re.findall(r"\{(\w+)\}", repr(self._launch)))
        used |= {"context"} if "total_context" in used else set()
        used |= {"kv_type"} if "kv_bits" in used else set()
        known = ("slots", "context", "threads", "kv_type", "prefill_step")
        passed = {name: self._values[name] for name in known if name in used and self._values.get(name)}
        passed |= gpu_driver.settings(self._environment())
        return passed | ({"slots": 1} if any(map(self._values.get, self._launch.one_slot_with)) else {})

    def logged(self, log: str) -> dict[str, Any]:
        """The settings that its log gives, each at its last mention."""
        found = {name: re.findall(pattern, log) for name, pattern in self._launch.log.items()}
        last = {name: str(texts[-1]) for name, texts in found.items() if texts}
        return {name: int(text) if text.isdecimal() else text for name, text in last.items()}

    def device(self, log: str) -> Device:
        said = f"{self.command_line()}\n{log}"
        shown = (device for device, pattern in self._launch.device_if.items() if re.search(pattern, said))
        return next(shown, self._launch.device)

    def command_line(self) -> str:
        """With its environment, and fit to store: no secret, no folder, and nothing that changes at each start."""
        values = self._values | {"port": "PORT", "scratch": "SCRATCH", "python": "python"}
        values |= {key: names.short(values[key]) for key in ("model", "draft") if os.path.exists(values.get(key) or "")}
        words = [f"{key}={value}" for key, value in environment(self._launch, self._values).items()] + arguments(
            self._launch, self._values
        )
        shown, secret_follows = [], False
        for word in (self._fill(word, values) for word in words):
            name, equals, _ = word.partition("=")
            named_secret = bool(_SECRET_NAME.search(name))
            if secret_follows:
                word = HIDDEN
            elif equals and named_secret:
                word = f"{name}={HIDDEN}"
            secret_follows = named_secret and not equals and word.startswith("-")
            shown.append(word)
        return shlex.join(shown)

    def _environment(self) -> dict[str, str]:
        own = environment(self._launch, self._values)
        return gpu_driver.environment() | {key: self._fill(value) for key, value in own.items()}

    def _spawn(self, command: list[Any]) -> Child:
        launch = self._launch
        words = [self._program if word == launch.command[0] else self._fill(word) for word in command]
        env = self._environment()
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
        for name, original in launch.links.items():
            link = Path(self._scratch.name, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(self._fill(original))
        self.child = self._spawn(arguments(self._launch, self._values))
        origin = Origin(self.url, {})
        while self.child.process.poll() is None and time.monotonic() - began < _START_TIMEOUT_S:
            with contextlib.suppress(OSError):
                if fetch(origin, launch.ready).status == 200:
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
