"""Measures a build from its files: parameters, bits per weight and the bytes that one token reads."""

import contextlib
import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from macbench.base import paths
from macbench.base.errors import InputError, RunError
from macbench.core import store
from macbench.core.records import Weights
from macbench.models import tensors
from macbench.models.stores.files import gguf_files

_EXPERT = re.compile(r"_exps\b|\.experts\.|switch_mlp|moe\.(input|output)_linear")
_EMBEDDING = re.compile(r"(^|\.)(token_embd|embed_tokens|wte)\.")
_HEAD = re.compile(r"^output\.weight|lm_head\.")
_NOT_TEXT = re.compile(r"vision|visual|audio|multi_modal")


class _Part(NamedTuple):
    name: str
    parameters: int
    size_bytes: int


class _Shape(NamedTuple):
    architecture: str
    context_tokens: int | None
    kv_values_per_token: int | None
    experts: int | None
    experts_used: int | None
    quantized: bool


def describe(path: Path) -> Weights:
    """Hashing and reading a large model takes seconds, so the answer is kept until its files change."""
    files = gguf_files(path) if path.is_file() else tensors.weight_files(path)
    inputs = files if path.is_file() else [*files, path / "config.json"]
    stamp = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in inputs if file.exists()]
    memo = paths.cache_dir() / "described-1" / f"{hashlib.sha256(repr(stamp).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(memo.read_bytes(), type=Weights)
    weights = _weights(path, files, *(_read_gguf(files) if path.is_file() else _read_safetensors(path)))
    with contextlib.suppress(OSError, RunError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        store.write_json(memo, weights)
    return weights


def _weights(path: Path, files: list[Path], parts: list[_Part], shape: _Shape) -> Weights:
    parameters = sum(part.parameters for part in parts)
    if not parameters:
        raise InputError(f"{path} holds no weights. Download the model again.")
    routed = shape.experts_used / shape.experts if shape.experts and shape.experts_used else 1.0
    shares = [routed if _EXPERT.search(part.name) else 1.0 for part in parts]
    # A token reads one row of the embedding table, unless that table also serves as the output head.
    has_head = any(_HEAD.search(part.name) for part in parts)
    read = [0 if has_head and _EMBEDDING.search(part.name) else part.size_bytes for part in parts]
    return Weights(
        name=path.name,
        format="gguf" if path.is_file() else "safetensors",
        path=str(path),
        architecture=shape.architecture,
        sha256=_sha256(files),
        size_bytes=sum(part.size_bytes for part in parts),
        parameters=parameters,
        active_parameters=round(sum(part.parameters * share for part, share in zip(parts, shares, strict=True))),
        active_bytes=round(sum(size * share for size, share in zip(read, shares, strict=True))),
        bits_per_weight=8 * sum(part.size_bytes for part in parts) / parameters,
        quantized=shape.quantized,
        context_tokens=shape.context_tokens,
        kv_bytes_per_token=2 * shape.kv_values_per_token if shape.kv_values_per_token else None,
        experts=shape.experts or None,
    )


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


def _read_safetensors(folder: Path) -> tuple[list[_Part], _Shape]:
    config, found = text_config(folder), tensors.index(folder)
    quantization = config.get("quantization") or {}
    if not quantization and (foreign := config.get("quantization_config")):
        method = foreign.get("quant_method", "an unknown method")
        raise InputError(f"{folder} is quantized with {method}. Name an MLX build, a GGUF or the unquantized model.")
    parts = []
    for name, tensor in found.items():
        module, _, leaf = name.rpartition(".")
        if _NOT_TEXT.search(name) or (config.get("tie_word_embeddings") and _HEAD.search(name)):
            continue
        count = tensor.elements
        if scales := found.get(f"{module}.scales"):
            own = quantization.get(module)
            group = (own if isinstance(own, dict) else quantization).get("group_size", 64)
            count = {"weight": scales.elements * group, "scales": 0, "biases": 0}.get(leaf, count)
        parts.append(_Part(name, count, tensor.size_bytes))

    def first(*keys: str) -> Any:
        return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

    heads, types = first("num_attention_heads"), config.get("layer_types")
    head_size = first("head_dim") or (heads and first("hidden_size") // heads)
    layers = types.count("full_attention") if types else first("num_hidden_layers")
    return parts, _Shape(
        str(config.get("model_type")),
        context_tokens(config),
        2 * layers * head_size * (first("num_key_value_heads") or heads),
        first("num_local_experts", "num_experts", "n_routed_experts"),
        first("num_experts_per_tok", "experts_per_token", "moe_topk"),
        bool(quantization),
    )


def _read_gguf(files: list[Path]) -> tuple[list[_Part], _Shape]:
    from macbench.models.gguf_header import Header

    try:
        readers = [Header(file) for file in files]
        architecture = readers[0].fields["general.architecture"].contents()
    except Exception:  # the reader fails in whatever way the damage leads it to
        raise InputError(f"{files[0]} is not a GGUF file, or is damaged or cut short. Download it again.") from None

    def value(key: str) -> int:
        field = readers[0].fields.get(f"{architecture}.{key}")
        found = field.contents() if field else 0
        return int(max(found) if isinstance(found, list) else found)

    found = [tensor for reader in readers for tensor in reader.tensors if not tensor.name.startswith("rope_")]
    heads = value("attention.head_count")
    head_size = value("attention.key_length") or (heads and value("embedding_length") // heads)
    return [_Part(tensor.name, int(tensor.n_elements), int(tensor.n_bytes)) for tensor in found], _Shape(
        architecture,
        value("context_length") or None,
        2 * value("block_count") * head_size * (value("attention.head_count_kv") or heads),
        value("expert_count"),
        value("expert_used_count"),
        any(tensor.tensor_type.name not in ("F32", "F16", "BF16") for tensor in found),
    )
