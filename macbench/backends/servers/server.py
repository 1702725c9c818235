"""Asking any server what it is, and what a profile's launch comes to."""

import os
import re
import shlex
import shutil
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from macbench.backends.remote.dialects.dialect import Body
from macbench.backends.remote.dialects.registry import DIALECTS
from macbench.backends.remote.reader import error_text
from macbench.backends.remote.wire import Origin, is_loopback, loading_pause_s, reason
from macbench.backends.servers import profiles
from macbench.backends.servers.inquiry import ASK_TIMEOUT_S, Answer, Inquiry, fetch, same_model, values_at
from macbench.backends.servers.profiles import Profile
from macbench.base.errors import InputError, RunError
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.plan import EngineSettings
from macbench.models import names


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
