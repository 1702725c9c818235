"""Short names for well-known models, each with the builds that people really download."""

from typing import NamedTuple


class Alias(NamedTuple):
    source: str  # unquantized safetensors
    mlx: str | None = None
    gguf: str | None = None


def _qwen(name: str, gguf_repo: str | None = None) -> Alias:
    return Alias(f"Qwen/{name}", f"mlx-community/{name}-4bit", f"{gguf_repo or f'unsloth/{name}-GGUF'}:Q4_K_M")


ALIASES = {
    "smollm2-135m": Alias("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "granite-1b-moe": Alias("ibm-granite/granite-3.1-1b-a400m-instruct"),
    "qwen3-1.7b": _qwen("Qwen3-1.7B"),
    "qwen3-4b": _qwen("Qwen3-4B-Instruct-2507", "bartowski/Qwen_Qwen3-4B-Instruct-2507-GGUF"),
    "qwen3-8b": _qwen("Qwen3-8B"),
    "qwen3-30b-moe": _qwen("Qwen3-30B-A3B-Instruct-2507"),
}


def default(metal: bool, memory_bytes: int) -> str:
    if not metal:
        return ALIASES["smollm2-135m"].source
    return "qwen3-4b" if memory_bytes > 9 * 2**30 else "qwen3-1.7b"


def build_for(name: str, file_format: str, requantize: bool) -> str:
    """What to fetch for a name: the engine's own build, or the source when we are to quantize it."""
    if not (alias := ALIASES.get(name.lower())):
        return name
    return alias.source if requantize else (alias.gguf if file_format == "gguf" else alias.mlx) or alias.source
