"""Rewrites a Bench360 experiment file as a macbench config."""

import re
from typing import Any

from macbench.base import units
from macbench.base.errors import InputError
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.settings.yamlfile import Section

_CUDA_BACKENDS = {"vllm", "sglang", "tgi", "lmdeploy"}
_DEFAULTS = {"scenario": "single", "task": "qa", "samples": 32, "batch_size": 16, "run_time": 60}
_DEFAULTS |= {"concurrent_users": 8, "requests_per_user_per_min": 12}
_MODEL_DEFAULTS = {"temperature": 0.6, "top_p": 0.95, "max_tokens": 100}
_UNUSED = ("model_name", "sample_interval", "quality_metric")


def translate(file: Section) -> list[Finding]:
    """Change `file` in place, and say what was supplied or mapped. Unknown keys are left to be refused."""
    supplied: dict[str, Any] = {}
    notes: list[str] = []
    place = file.places["hf_model"]

    def take(key: str) -> list[Any]:
        if file.get(key) is None:
            supplied[key] = _DEFAULTS[key]
        return _listed(supplied.get(key, file.get(key)))

    if "arrival_rate" in file:
        file.setdefault("requests_per_user_per_min", file.pop("arrival_rate"))
        notes.append("arrival_rate is read as requests per user per minute.")
    workloads = []
    for scenario in take("scenario"):
        if scenario == "server":
            try:
                users = [units.count(str(value)) for value in take("concurrent_users")]
                paces = [units.positive(str(value)) for value in take("requests_per_user_per_min")]
            except ValueError as error:
                raise InputError(f"{place}: concurrent_users or their rate: {error}.") from None
            load = {"scenario": "server", "rate": [count * pace / 60 for count in users for pace in paces]}
            entries = [load | {"duration": seconds} for seconds in take("run_time")]
        elif scenario == "long_context":
            load = {"scenario": "single", "task": "ruler:qa", "prompt_tokens": [3000, 8000, 16000, 32000]}
            entries = [load | {"requests": samples} for samples in take("samples")]
            file["walk"] = True
        else:
            load = {"scenario": scenario} | ({"batch_size": take("batch_size")} if scenario == "batch" else {})
            entries = [load | {"requests": samples} for samples in take("samples")]
        tasks = ["ruler:qa" if task == "long_context_qa" else task for task in take("task")]
        workloads += [_section({"task": tasks} | entry, place) for entry in entries]

    models = [_model(entry, place, supplied, notes) for entry in _listed(file.pop("hf_model"))]
    backends = _listed(file.pop("backend", []))
    if cuda := [name for name in backends if str(name) in _CUDA_BACKENDS]:
        notes.append(f"The CUDA backends ({', '.join(cuda)}) give way to --backend or --url, by default mlx.")
    if others := [name for name in backends if name not in cuda]:
        file["backend"] = others
    if unused := [key for key in _UNUSED if file.pop(key, None) is not None]:
        notes.append(f"Not used: {', '.join(unused)}.")
    if "experiment_name" in file:
        file["name"] = file.pop("experiment_name")
    for key in _DEFAULTS:
        file.pop(key, None)
    file.update({"model": models, "workloads": workloads, "trials": file.get("trials", 1)})
    file.places = dict.fromkeys(file, place) | file.places
    if supplied:
        notes.append("Defaults supplied: " + ", ".join(f"{key} {value}" for key, value in supplied.items()) + ".")
    notes.append("Tasks use macbench's own small sets unless --dataset names the public one.")
    return [codes.BENCH360.of("Read as a Bench360 file. " + " ".join(notes))]


def _model(entry: Any, place: str, supplied: dict[str, Any], notes: list[str]) -> Section:
    fields = dict(entry) if isinstance(entry, dict) else {"name": entry}
    supplied |= {key: value for key, value in _MODEL_DEFAULTS.items() if key not in fields}
    fields = _MODEL_DEFAULTS | fields
    fields["output_tokens"] = fields.pop("max_tokens")
    if re.search("gptq|awq", str(fields.get("name")), re.I):
        notes.append(f"{fields['name']} is quantized for CUDA and may not load; name an MLX or GGUF build instead.")
    return _section(fields, place, getattr(entry, "places", None))


def _section(fields: dict[str, Any], place: str, places: dict[str, str] | None = None) -> Section:
    section = Section()
    section.update(fields)
    section.places = dict.fromkeys(fields, place) | (places or {})
    return section


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
