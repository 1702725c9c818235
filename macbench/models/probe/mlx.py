"""MLX is lazy: steps that are never evaluated show which weights they use and how large the cache becomes."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.quantized import QuantizedEmbedding
from mlx.utils import tree_flatten
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models import cache as kv
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from mlx_lm.utils import load_model

from macbench.models.probe.anatomy import Anatomy, answer
from macbench.models.sizes import CacheSizes, Part, WeightSizes, cache_from, total

_TABLES, _EXPERTS = (Embedding, QuantizedEmbedding), (SwitchLinear, QuantizedSwitchLinear)
_GROWTH_STEP = 256  # a cache is allocated this many tokens at a time
KV_GROUP = 64  # as `generate_step`


@contextlib.contextmanager
def watching(*kinds: Any) -> Iterator[list[tuple[Any, tuple[Any, ...]]]]:
    """Each call of a layer of these kinds, in order: the layer and its arguments."""
    calls: list[tuple[Any, tuple[Any, ...]]] = []
    originals = {kind: kind.__call__ for kind in kinds}

    def spy(original: Any) -> Any:
        def call(layer: Any, *arguments: Any, **named: Any) -> Any:
            calls.append((layer, arguments))
            return original(layer, *arguments, **named)

        return call

    try:
        for kind, original in originals.items():
            kind.__call__ = spy(original)
        yield calls
    finally:
        for kind, original in originals.items():
            kind.__call__ = original


def leaves(layers: list[Any]) -> list[Any]:
    """Some layers keep several caches."""
    return [leaf for layer in layers for leaf in getattr(layer, "caches", [layer])]


def _step(model: Any, tokens: int, layers: list[Any]) -> Any:
    return model(mx.zeros((1, tokens), mx.int32), cache=layers)


def _weights(model: Any) -> WeightSizes:
    with watching(*_TABLES, *_EXPERTS) as calls:
        vocabulary = _step(model, 1, kv.make_prompt_cache(model)).shape[-1]
    experts = [(layer, arguments[1]) for layer, arguments in calls if isinstance(layer, _EXPERTS)]
    routed = {id(layer): chosen.size / layer.num_experts for layer, chosen in experts}
    modules = dict(model.named_modules())
    others = (module for module in modules.values() if "weight" in module and not isinstance(module, _TABLES))
    has_head = any(module.weight.ndim == 2 and len(module.weight) == vocabulary for module in others)
    # Without a head of its own, a model scores with the whole of the table in which it looks tokens up.
    tied = None if has_head else next((layer for layer, _ in calls if isinstance(layer, _TABLES)), None)
    parts = []
    for name, array in tree_flatten(model.parameters(), destination={}).items():  # type: ignore[union-attr]
        path, _, leaf = name.rpartition(".")
        module, count = modules.get(path, {}), array.size
        if "scales" in module and hasattr(module, "bits"):
            count = {"weight": count * 32 // module.bits, "bias": count}.get(leaf, 0)
        looked_up = isinstance(module, _TABLES) and module is not tied
        parts.append(Part(name, count, array.nbytes, routed.get(id(module), 1.0), looked_up))
    return total(parts, max((layer.num_experts for layer, _ in experts), default=None))


def _windows(model: Any) -> list[int]:
    layers = leaves(kv.make_prompt_cache(model))
    return [size for layer in layers if (size := getattr(layer, "max_size", getattr(layer, "chunk_size", 0)))]


def _cache(model: Any) -> CacheSizes:
    window = max(_windows(model), default=0)
    tokens = (window // _GROWTH_STEP + 1) * _GROWTH_STEP
    layers, sizes = kv.make_prompt_cache(model), []
    for _ in range(2):
        _step(model, tokens - 1, layers)
        _step(model, 1, layers)  # a window is cut to size only by a decode step
        sizes.append(sum(layer.nbytes for layer in layers))
    return cache_from(tokens, sizes[0], sizes[1], window)


def _kv_refusal(model: Any) -> str | None:
    layers = kv.make_prompt_cache(model)
    try:
        for _ in range(2):
            _step(model, 1, layers)
            maybe_quantize_kv_cache(layers, 0, KV_GROUP, 8)
    except NotImplementedError:
        return "mlx-lm has no quantized form of a sliding window"
    except ValueError:
        return f"mlx-lm quantizes only heads whose size is a multiple of {KV_GROUP}"
    except Exception:  # the model's own code, which fails as it likes
        return "its attention in mlx-lm cannot read a quantized cache"
    return None


def _rewinds_within(model: Any) -> int | None:
    layers = kv.make_prompt_cache(model)
    # Speculation also counts on a cache for each layer, and some layers share another's.
    if not kv.can_trim_prompt_cache(layers) or len(layers) != len(model.layers):
        return 0
    return min(_windows(model), default=None)


def examine(model: Any) -> Anatomy:
    weights = _weights(model)
    model.set_dtype(mx.bfloat16)
    return Anatomy(
        weights=weights, cache=_cache(model), kv_refusal=_kv_refusal(model), rewinds_within=_rewinds_within(model)
    )


if __name__ == "__main__":
    try:
        loaded, _ = load_model(Path(sys.argv[1]), lazy=True, trust_remote_code="trust" in sys.argv[2:])
    except Exception as error:  # a model's code fails as it likes
        answer(Anatomy(error=str(error).partition("\n")[0][:200]))
    else:
        answer(examine(loaded))
