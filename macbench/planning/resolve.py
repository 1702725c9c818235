"""From a command and its settings to a plan."""

import hashlib
import os
import re
import secrets
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from macbench.backends import registry
from macbench.backends.remote.wire import is_loopback
from macbench.backends.servers import profiles
from macbench.base import paths
from macbench.base.errors import InputError
from macbench.base.text import HIDDEN, scrubbed
from macbench.core import codes
from macbench.core.plan import MLPERF_SEED_SET_A, URL_BACKEND, EngineSettings, Kind, Plan, Seeds, Target
from macbench.core.records import Machine
from macbench.models import names
from macbench.models.stores import aliases
from macbench.planning import expand
from macbench.settings import config as configs
from macbench.settings.config import Config, Settings
from macbench.settings.options import OPTIONS
from macbench.workloads import datasets

_SECRET_KEY = re.compile(r"key|secret|password|auth|credential|token$", re.I)


@dataclass
class Private:
    """What a run needs and its folder must not hold."""

    urls: dict[str, str] = field(default_factory=dict)  # by the form in which they are stored
    headers: dict[str, str] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings) -> "Private":
        key = (os.environ.get("MACBENCH_API_KEY") or os.environ.get("OPENAI_API_KEY") or "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise InputError(
                "The API key in the environment holds a space or a character that no key has. Set it again."
            )
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        headers |= {
            name.title(): value.strip() for name, _, value in (h.partition(":") for h in settings.get("header", []))
        }
        return cls({_masked(url): url for url in settings.get("url", [])}, headers, settings.get("extra_body", {}))

    @property
    def secrets(self) -> list[str]:
        hosts = [urlsplit(url).hostname or "" for url in self.urls.values() if not is_loopback(url)]
        values = [value.split()[-1] for value in self.headers.values() if len(value) >= 8]
        values += _secrets_in(self.extra_body)
        return [*values, *(urlsplit(url).query for url in self.urls.values()), *hosts]


def _masked(url: str) -> str:
    def tag(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()[:4]

    parts = urlsplit(url)
    parts = parts._replace(query=parts.query and f"hidden-{tag(parts.query)}")
    if not is_loopback(url):
        parts = parts._replace(netloc=f"remote-{tag(parts.netloc)}.invalid")
    return parts.geturl()


def _secrets_in(value: Any, secret: bool = False) -> list[str]:
    if isinstance(value, dict):
        return [
            found for key, item in value.items() for found in _secrets_in(item, secret or bool(_SECRET_KEY.search(key)))
        ]
    if isinstance(value, list):
        return [found for item in value for found in _secrets_in(item, secret)]
    return [value] if secret and isinstance(value, str) else []


def _without_secrets(body: dict[str, Any]) -> dict[str, Any]:
    return scrubbed(body, _secrets_in(body))


def resumed(plan: Plan, flags: Settings) -> Private:
    """What a stored plan needs to be given again. It must be the same, or unlike trials would be pooled."""
    private, body = Private.of(flags), plan.targets[0].engine.extra_body
    if flags.keys() - {"url", "header", "extra_body"} or private.urls.keys() - {target.url for target in plan.targets}:
        raise InputError("A resumed run keeps its own plan. Give --resume alone, or with the same --url and --header.")
    if ("extra_body" in flags or HIDDEN in str(body)) and _without_secrets(private.extra_body) != body:
        raise InputError("This run needs the --extra-body that it began with. Give the same one again.")
    if any(t.url and t.url not in private.urls and ("?" in t.url or not is_loopback(t.url)) for t in plan.targets):
        raise InputError("A remote address, or one with a query, is not stored. Give the same --url again.")
    return private


def _scoped(settings: Settings, *scopes: str) -> Settings:
    return {key: value for key, value in settings.items() if OPTIONS[key].scope in scopes}


def make(kind: Kind, flags: Settings, preset: str | None, path: Path | None, machine: Machine) -> tuple[Plan, Private]:
    if preset and path:
        raise InputError("Give --preset or --config, not both.")
    chosen = configs.load(path) if path else configs.preset(preset) if preset else Config()
    if "backend" in flags or "url" in flags:
        chosen.settings = {key: value for key, value in chosen.settings.items() if key not in ("backend", "url")}
    base, given = chosen, flags
    if not chosen.workloads:
        # A config without workloads is a list of flags for the command's usual preset.
        given = chosen.settings | (chosen.cpu.settings if chosen.cpu and not machine.metal else {}) | flags
        base = configs.preset(kind if kind != "run" else "batch" if given.get("scenario") == ["batch"] else "quick")
    findings, settings, workloads = list(chosen.findings), base.settings, base.workloads
    urls = (settings | given).get("url", [])
    all_remote = urls and "backend" not in (settings | given) and not any(map(is_loopback, urls))
    small = base.cpu is not None and not machine.metal and not all_remote
    if base.cpu and small:
        settings, workloads = settings | base.cpu.settings, base.cpu.workloads or workloads
        if not {"prompt_tokens", "output_tokens"} <= given.keys() and "task" not in given:
            message = f"Without Metal, the {settings['name']} preset uses its small CPU sizes."
            findings.append(codes.CPU_SIZES.of(message))
    workloads = [expand.with_scenario(_scoped(settings, "workload") | workload) for workload in workloads]
    workloads = workloads if base is chosen else expand.for_own_load(workloads, given)
    focus = kind in ("soak", "sweep") or (base is not chosen and expand.narrows(given))
    workloads = expand.select(workloads, _scoped(given, "workload"), focus, findings)
    settings = settings | given
    if "suite" in settings:
        changed = [
            key for key in given if OPTIONS[key].scope in ("workload", "engine") or key in ("trials", "warmup", "seed")
        ]
        if changed or small or path:
            what = ", ".join(OPTIONS[key].flag for key in changed) or ("the CPU sizes" if small else "a config file")
            findings.append(codes.NON_STANDARD.of(f"Not a {settings.pop('suite')} result, because of {what}."))

    seed = settings.get("seed", None if kind == "sweep" else 0)
    plan = Plan(
        kind=kind,
        targets=_targets(kind, settings, workloads, chosen.by_model, flags, machine),
        seeds=MLPERF_SEED_SET_A if seed is None else Seeds(seed, seed, seed),
        salt=secrets.randbits(48),
        command=_command(kind, flags, preset, path),
        search=kind == "sweep"
        and "slo" in settings
        and base is not chosen
        and not {"concurrency", "rate"} & given.keys(),
        findings=findings,
        **{key: value for key, value in settings.items() if key in Plan.__struct_fields__},
    )
    expand.check_size(sum(len(target.points) for target in plan.targets))
    if kind == "compare":
        _settle_weights(plan)
    if kind == "soak" and (
        len(plan.targets) * len(plan.targets[0].points) * plan.trials > 1 or not plan.targets[0].points[0].duration_s
    ):
        raise InputError("A soak is one timed trial of one workload. Give one backend and one value for each setting.")
    _label(plan.targets)
    return plan, Private.of(settings)


def _targets(
    kind: Kind,
    settings: Settings,
    workloads: list[Settings],
    by_model: dict[str, Settings],
    flags: Settings,
    machine: Machine,
) -> list[Target]:
    models, quants = settings.get("model", [None]), settings.get("quant", [None])
    for name in models:
        if (
            name in (*registry.ENGINES, *paths.yaml_files("backends"))
            and "url" not in settings
            and not os.path.exists(name)
        ):
            raise InputError(f"{name} is a backend, not a model. Write --backend {name}.")
    sides = [(registry.spec(name).name, None) for name in settings.get("backend", [])]
    sides += [(URL_BACKEND, url) for url in settings.get("url", [])]
    if kind == "compare" and not sides and len(models) * len(quants) == 1:
        sides = [("mlx", None), ("llama.cpp", None)]
    expand.check_size(len(models) * len(quants) * max(len(sides), 1))
    if kind == "compare" and len(models) == len(sides) > 1:
        pairs = list(zip(models, sides, strict=True))
    else:
        pairs = [
            (m, side) for m in models for side in sides or [("llama.cpp" if m and names.is_gguf(m) else "mlx", None)]
        ]
    targets = []
    for model, (backend, url) in pairs:
        supplied = registry.spec(backend).weights
        own = {key: value for key, value in by_model.get(model, {}).items() if key not in flags}
        engine = EngineSettings(**_scoped(settings | own, "engine"))
        engine.extra_body = _without_secrets(engine.extra_body)
        expanded = expand.expand([workload | _scoped(own, "workload") for workload in workloads])
        for point in expanded:
            datasets.file_of(point)
        if supplied:
            model = model or aliases.default(machine.metal, machine.memory_bytes)
        for quant in quants if supplied else [None]:
            targets.append(
                Target(
                    label="",
                    backend=backend,
                    model=model,
                    quant=quant,
                    url=url and _masked(url),
                    engine=engine,
                    points=expanded,
                )
            )
    if kind == "compare" and len(targets) < 2:
        raise InputError("A comparison needs two sides. Give a second --backend, --url, --quant or MODEL.")
    return targets


def _settle_weights(plan: Plan) -> None:
    """Decide which question the comparison answers, and so which build each side gets."""
    formats = {id(t): registry.spec(t.backend).weights for t in plan.targets}
    sides = [target for target in plan.targets if formats.get(id(target))]
    one_source = len({(target.model, target.quant) for target in sides}) == 1
    if plan.weights == "same" and (not one_source or len(sides) < len(plan.targets)):
        raise InputError("--weights same needs one model and one --quant, on backends that macbench loads itself.")
    if not one_source or (not plan.weights and len({formats[id(target)] for target in sides}) < 2):
        return
    model, quant = names.split_quant(sides[0].model or "")
    quant, alias = sides[0].quant or quant, aliases.ALIASES.get(model.lower())
    published = bool(alias and alias.mlx and alias.gguf and not quant)
    shared = names.quant_for(quant or "Q8_0", "gguf")
    shared = "Q4_0" if shared == "Q4_K_M" and "K" not in (quant or "").upper() else shared
    sharable = shared in (*names.SHARED_TYPES, "F16")
    plan.weights = plan.weights or ("native" if published or not sharable or len(sides) < len(plan.targets) else "same")
    if plan.weights == "same" and not sharable:
        raise InputError(
            f"Both engines read only {', '.join(names.SHARED_TYPES)} exactly. Choose one, or --weights native."
        )
    for target in sides if not names.is_gguf(model) else []:
        target.model, target.quant = model, shared if plan.weights == "same" else None if published else quant or "4bit"


def _label(targets: list[Target]) -> None:
    """Name each target by what sets it apart from the others."""
    parts = [
        (urlsplit(t.url).netloc if t.url else profiles.short(t.backend), names.short(t.model or ""), t.quant or "")
        for t in targets
    ]
    differing = [index for index in range(3) if len({part[index] for part in parts}) > 1] or [0]
    labels = [" ".join(filter(None, (part[index] for index in differing))) or part[0] for part in parts]
    for index, (target, label) in enumerate(zip(targets, labels, strict=True)):
        target.label = label if labels.count(label) == 1 else f"{label} #{labels[: index + 1].count(label)}"


def _command(kind: Kind, flags: Settings, preset: str | None, path: Path | None) -> str:
    words = ["macbench", kind, *flags.get("model", [])]
    words += ["--preset", preset] if preset else ["--config", str(path)] if path else []
    for name, value in flags.items():
        option = OPTIONS[name]
        if name == "header":
            value = [f"{header.partition(':')[0]}: {HIDDEN}" for header in value]
        elif name == "url":
            value = [_masked(url) for url in value]
        elif name == "slo":
            value = ",".join(f"{key}={limit:g}ms" for key, limit in value.items())
        elif name == "extra_body":
            value = msgspec.json.encode(_without_secrets(value)).decode()
        items = [
            f"{item:.12g}" if isinstance(item, float) else str(item) for item in (value if option.many else [value])
        ]
        if isinstance(value, bool):
            words += [option.flag] * value
        elif name != "model":
            words += [
                word
                for item in ([",".join(items)] if option.many == "commas" else items)
                for word in (option.flag, item)
            ]
    return shlex.join(words)
