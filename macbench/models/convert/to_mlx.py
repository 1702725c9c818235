"""Quantized MLX builds from an unquantized safetensors folder."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from macbench.models import tensors
from macbench.models.convert import blocks

_SHARD_BYTES = 2**30


def with_gguf_values(folder: Path, output: Path, quant: str) -> None:
    """The very numbers that `to_gguf.convert` writes for the same `quant`."""
    config = _start(folder, output)
    shard: dict[str, Any] = {}

    def flush() -> None:
        save_file(shard, str(output / f"model-{len(list(output.glob('*.safetensors'))) + 1:05}.safetensors"))
        shard.clear()

    for name, tensor in blocks.source_tensors(folder):
        if sum(array.nbytes for array in shard.values()) > _SHARD_BYTES:
            flush()
        encoded = blocks.encode(tensor.read(), quant)
        if encoded.dtype == np.uint8:
            module = name.removesuffix(".weight")
            shard |= {f"{module}.{leaf}": array for leaf, array in blocks.as_affine(encoded, quant).items()}
        else:
            shard[name] = encoded.astype(np.float16)
    flush()
    if quant != "F16":
        config["quantization"] = {"group_size": blocks.GROUP, "bits": int(quant[1])}
    (output / "config.json").write_text(json.dumps(config, indent=1))


def with_own_quantizer(folder: Path, output: Path, bits: int) -> None:
    from mlx_lm import utils

    _start(folder, output)
    model, config = utils.quantize_model(*utils.load_model(folder, lazy=True), group_size=64, bits=bits)
    utils.save_model(output, model, donate_model=True)
    (output / "config.json").write_text(json.dumps(config, indent=1))


def _start(folder: Path, output: Path) -> dict[str, Any]:
    output.mkdir()
    for path in folder.iterdir():
        if path.suffix in (".json", ".jinja", ".txt", ".model", ".tiktoken") and "safetensors" not in path.name:
            shutil.copyfile(path, output / path.name)
    return tensors.read_json(folder / "config.json")
