"""Measures a build: parameters, bits per weight, the bytes that one token reads and the size of its cache."""

import hashlib
import re
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from macbench.base.errors import InputError
from macbench.core.records import Weights
from macbench.models import memo, tensors
from macbench.models.probe import anatomy
from macbench.models.sizes import CacheSizes, Part, total

_EXPERT = re.compile(r"\.experts\.|switch_mlp|moe\.(input|output)_linear")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte)\.")
_NOT_TEXT = re.compile(r"vision|visual|audio|multi_modal")


def describe(path: Path, remote_code: bool = False) -> Weights:
    """The engine's figures, and the files' where it has none."""
    weights, told = from_files(path), anatomy.ask(path, remote_code)
    if told.error and path.is_dir() and (method := _foreign_quantization(text_config(path))):
        raise InputError(
            f"{path} is quantized with {method}, and MLX cannot load it ({told.error}). "
            "Name an MLX build, a GGUF or the unquantized model."
        )
    # A model that routes to its experts in code of its own looks dense to the engine.
    if told.weights and (told.weights.experts or not weights.experts):
        weights = replace(weights, **asdict(told.weights))
    return replace(weights, **asdict(told.cache)) if told.cache else weights


def from_files(path: Path) -> Weights:
    """Enough for a model that is only to be converted."""
    return memo.remembered(Weights, path, lambda: replace(outline(path), sha256=_sha256(memo.weight_files(path))))


def outline(path: Path) -> Weights:
    """From the headers alone, and so without a hash."""
    return _read_gguf(path) if path.is_file() else _read_safetensors(path)


def _weights(path: Path, parts: list[Part], experts: int | None, cache: CacheSizes, **fields: Any) -> Weights:
    sizes = total(parts, experts)
    if not sizes.parameters:
        raise InputError(f"{path} holds no weights. Download the model again.")
    return Weights(name=path.name, path=str(path), sha256="", **asdict(sizes), **asdict(cache), **fields)


def _sha256(files: list[Path]) -> str:
    """Of the one weight file, or of the files' digests joined in order."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def text_config(folder: Path) -> dict[str, Any]:
    config = tensors.read_json(folder / "config.json")
    return config | (config.get("text_config") or {})


def context_tokens(config: dict[str, Any]) -> int | None:
    declared: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if declared and scaling.get("rope_type", scaling.get("type")) == "yarn":
        return max(declared, int(scaling.get("original_max_position_embeddings", declared) * scaling.get("factor", 1)))
    return declared


def experts_of(config: dict[str, Any]) -> tuple[int, int]:
    """How many there are, and how many a token uses."""

    def first(*keys: str) -> int:
        return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

    return (
        first("num_local_experts", "num_experts", "n_routed_experts"),
        first("num_experts_per_tok", "experts_per_token", "moe_topk", "top_k_experts"),
    )


def _foreign_quantization(config: dict[str, Any]) -> str | None:
    """mlx-lm unpacks some of these as it loads."""
    foreign = None if config.get("quantization") else config.get("quantization_config")
    return str(foreign.get("quant_method", "an unknown method")) if foreign else None


def _read_safetensors(folder: Path) -> Weights:
    config, found = text_config(folder), tensors.index(folder)
    quantization, foreign = config.get("quantization") or {}, _foreign_quantization(config)
    experts, used = experts_of(config)
    has_head = not config.get("tie_word_embeddings") and any("lm_head." in name for name in found)
    parts, dtypes = [], Counter[str]()
    for name, tensor in found.items():
        module, _, leaf = name.rpartition(".")
        if _NOT_TEXT.search(name) or ("lm_head." in name and not has_head):
            continue
        count = tensor.elements
        if scales := found.get(f"{module}.scales"):
            own = quantization.get(module)
            group = (own if isinstance(own, dict) else quantization).get("group_size", 64)
            count = {"weight": scales.elements * group, "scales": 0, "biases": 0}.get(leaf, count)
        routed = used / experts if experts and used and _EXPERT.search(name) else 1.0
        looked_up = "embed_tokens_per_layer." in name or (has_head and bool(_EMBEDDING.search(name)))
        parts.append(Part(name, count, tensor.size_bytes, routed, looked_up))
        dtypes[tensor.dtype] += tensor.size_bytes
    if quantization.get("mode", "affine") != "affine":
        file_type = quantization["mode"]
    elif "bits" in quantization:
        file_type = f"{quantization['bits']}bit"
    else:
        file_type = foreign or max(dtypes, key=dtypes.__getitem__, default=None)
    return _weights(
        folder,
        parts,
        experts,
        CacheSizes(),
        format="safetensors",
        architecture=str(config.get("model_type")),
        context_tokens=context_tokens(config),
        quantized=bool(quantization or foreign),
        file_type=file_type,
    )


def _read_gguf(path: Path) -> Weights:
    from macbench.models.gguf_header import GgufModel

    model = GgufModel(path)
    return _weights(
        path,
        model.parts(),
        model.experts,
        model.declared_cache(),
        format="gguf",
        architecture=model.architecture,
        context_tokens=model.setting("context_length") or None,
        quantized=model.quantized,
        file_type=model.file_type,
    )
