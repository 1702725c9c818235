"""Presets and config files, checked against the table of options."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from macbench.base import paths
from macbench.base.errors import InputError
from macbench.core.findings import Finding
from macbench.settings import bench360, yamlfile
from macbench.settings.options import OPTIONS, switch
from macbench.settings.yamlfile import Section, suggestion

Settings = dict[str, Any]
_PLURALS = {"models": "model", "backends": "backend", "urls": "url", "quants": "quant", "quantizations": "quant"}
_WORKLOAD_KEYS = {name for name, option in OPTIONS.items() if option.scope == "workload"}
_MAY_BE_PATHS = ("dataset", "replay", "task", "backend", "draft_model", "tokenizer")
_MODEL_KEYS = {"name", "temperature", "top_p", "output_tokens"}


@dataclass
class Config:
    settings: Settings = field(default_factory=dict)
    workloads: list[Settings] = field(default_factory=list)
    by_model: dict[str, Settings] = field(default_factory=dict)
    cpu: "Config | None" = None  # laid over the rest on a machine without Metal
    findings: list[Finding] = field(default_factory=list)


def check(name: str, value: Any, place: str) -> Any:
    try:
        return OPTIONS[name].read(value)
    except ValueError as error:
        shown = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        hidden = value is None or name in ("header", "extra_body", "server_args") or "@" in shown
        raise InputError(f"{place}{'' if hidden else f' {shown[:60]!r}'}: {error}.") from None


def check_flags(flags: Settings) -> Settings:
    for name in flags.keys() - OPTIONS.keys():
        raise InputError(f"Unknown option {name}. {suggestion(name, OPTIONS)}")
    return {name: check(name, value, OPTIONS[name].flag) for name, value in flags.items() if value is not None}


def preset(name: str) -> Config:
    presets = paths.yaml_files("workloads")
    if name not in presets:
        raise InputError(f"There is no preset {name}. {suggestion(name, presets)}")
    return load(presets[name])


def load(path: Path) -> Config:
    section = yamlfile.read(path)
    findings = bench360.translate(section) if "hf_model" in section else []
    config = _config(section, {*OPTIONS, "workloads", "cpu"}, path.parent)
    config.settings.setdefault("name", path.stem)
    config.findings = findings
    return config


def _config(section: Section, allowed: set[str], folder: Path) -> Config:
    config, seen = Config(), set()
    for key, value in section.items():
        place, name = section.places[key], key.strip().lower().replace("-", "_")
        name = _PLURALS.get(name, name)
        if name not in allowed:
            hint = "It belongs at the top level." if name in OPTIONS else suggestion(name, allowed)
            raise InputError(f"{place}: unknown key {key}. {hint}")
        if name in seen:
            raise InputError(f"{place}: {name} is set twice. Write each key once.")
        seen.add(name)
        if name == "cpu":
            config.cpu = _config(_section(value, place), allowed - {"cpu"}, folder)
        elif name == "workloads":
            entries = value if isinstance(value, list) and value else [value]
            config.workloads = [_config(_section(entry, place), _WORKLOAD_KEYS, folder).settings for entry in entries]
        elif name == "model":
            for entry in value if isinstance(value, list) and value else [value]:
                own = _config(entry, _MODEL_KEYS, folder).settings if isinstance(entry, Section) else {"name": entry}
                model = _beside(check("model", own.pop("name", None), f"{place}: model")[0], folder)
                config.settings.setdefault("model", []).append(model)
                config.by_model[model] = own
        elif name in _MAY_BE_PATHS:
            config.settings[name] = [
                # A bare word is the name of a task or a backend, whatever lies beside the config.
                item if not item or (name in ("task", "backend") and "." not in item) else _beside(item, folder)
                for item in check(name, value, f"{place}: {key}")
            ]
        else:
            config.settings[name] = check(name, value, f"{place}: {key}")
    return config


def _section(value: Any, place: str) -> Section:
    if not isinstance(value, Section):
        raise InputError(f"{place}: expected indented `key: value` lines below this key.")
    return value


def _beside(name: str, folder: Path) -> str:
    """A relative path in a config means the file beside it, where there is one."""
    return str(folder / name) if len(name) < 255 and (folder / name).exists() else name


def schema() -> dict[str, Any]:
    """The JSON Schema of a config file. It checks keys and shapes; ranges are checked on loading."""

    def properties(names: set[str]) -> dict[str, Any]:
        return {"type": "object", "additionalProperties": False, "properties": {n: shape(n) for n in sorted(names)}}

    def shape(name: str) -> dict[str, Any]:
        option = OPTIONS[name]
        kinds = ["boolean"] if option.parse is switch else ["string", "number"]
        if name == "flash_attn":  # editors that follow YAML 1.1 read on and off as booleans
            kinds.append("boolean")
        one: dict[str, Any] = {"type": [*kinds, "object"] if name in ("slo", "extra_body") else kinds}
        if name == "model":
            one = {"anyOf": [one, properties(_MODEL_KEYS) | {"required": ["name"]}]}
        return {"description": option.help} | (
            {"anyOf": [one, {"type": "array", "items": one}]} if option.many else one
        )

    top = properties(set(OPTIONS))
    top["properties"] |= {plural: top["properties"][name] for plural, name in _PLURALS.items()}
    top["properties"] |= {"workloads": {"type": "array", "items": properties(_WORKLOAD_KEYS)}, "cpu": {"$ref": "#"}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "macbench config"} | top
