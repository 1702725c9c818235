"""A model's sizes, whoever measured them. The fields are those of `Weights`."""

import re
from typing import NamedTuple

from msgspec import Struct

_VOCABULARY = re.compile(r"_embd\.|^output\.|(^|\.)(embed_tokens|embeddings|wte|lm_head)\.")


class Part(NamedTuple):
    name: str
    parameters: int
    size_bytes: int
    routed: float = 1.0  # the share that a token uses: less for stacked experts
    looked_up: bool = False  # a table of which a token reads one row


class WeightSizes(Struct, kw_only=True):
    size_bytes: int
    parameters: int
    active_parameters: int
    active_bytes: int
    prefill_parameters: int
    bits_per_weight: float
    experts: int | None


class CacheSizes(Struct):
    kv_bytes_per_token: int | None = None
    fixed_cache_bytes: int | None = None
    window_tokens: int | None = None


def total(parts: list[Part], experts: int | None) -> WeightSizes:
    size_bytes, parameters = sum(part.size_bytes for part in parts), sum(part.parameters for part in parts)
    layers = [part for part in parts if not (part.looked_up or _VOCABULARY.search(part.name))]
    return WeightSizes(
        size_bytes=size_bytes,
        parameters=parameters,
        active_parameters=round(sum(part.parameters * part.routed for part in parts)),
        active_bytes=round(sum(part.size_bytes * part.routed for part in parts if not part.looked_up)),
        prefill_parameters=round(sum(part.parameters * part.routed for part in layers)),
        bits_per_weight=8 * size_bytes / max(parameters, 1),
        experts=experts or None,
    )


def cache_from(tokens: int, once_bytes: float, twice_bytes: float, window_tokens: int) -> CacheSizes:
    """From a cache's size at a length that fills every window, and at twice that length."""
    growth, fixed = (twice_bytes - once_bytes) / tokens, 2 * once_bytes - twice_bytes
    return CacheSizes(round(growth), max(round(fixed), 0), window_tokens or None)
