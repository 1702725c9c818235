"""A server that macbench starts from its profile, and stops."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from msgspec.structs import replace

from macbench.backends import gpu_driver
from macbench.backends.remote.wire import Origin
from macbench.backends.servers import profiles
from macbench.backends.servers.inquiry import fetch
from macbench.backends.servers.profiles import Profile
from macbench.backends.servers.server import arguments, environment, program
from macbench.base.children import Child
from macbench.base.errors import RunError
from macbench.base.text import HIDDEN
from macbench.core.records import Device
from macbench.models import names
from macbench.models.stores import ollama
from macbench.models.stores.files import ModelFiles

_SECRET_NAME = re.compile(r"(key|secret|password|auth|credentials?|token|hft)$", re.I)
_START_TIMEOUT_S = 900


def without_secrets(words: Iterable[str]) -> list[str]:
    shown, secret_follows = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        named_secret = bool(_SECRET_NAME.search(name))
        if secret_follows:
            word = HIDDEN
        elif equals and named_secret:
            word = f"{name}={HIDDEN}"
        secret_follows = named_secret and not equals and word.startswith("-")
        shown.append(word)
    return shown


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
        variables = [f"{key}={value}" for key, value in environment(self._launch, self._values).items()]
        words = [*variables, *arguments(self._launch, self._values)]
        return shlex.join(without_secrets(self._fill(word, values) for word in words))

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
