"""A GGUF file's settings and tensor table, without its vocabulary."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, GGUFReader, GGUFValueType, LlamaFileType
from numpy.typing import NDArray

from macbench.base.errors import InputError
from macbench.models.sizes import CacheSizes, Part
from macbench.models.stores.files import gguf_files

_ARRAY_HEAD, _LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")
# A setting has at most an entry for each layer; only the vocabulary's arrays are longer.
_LONGEST_SETTING = 512
# GGUF names tensors alike in every architecture.
_NOT_TEXT_WEIGHTS = re.compile(r"rope_|(v|a|mm|mtp)\.")
_PLAIN_ATTENTION = re.compile(r"attention\.(head_count(_kv)?|(key|value)_length|layer_norm\w*|scale|causal)")
_CACHE_SETTING = re.compile(r"attention|ssm\.|wkv\.|kda\.|nextn")


class Header(GGUFReader):
    """The library keeps numpy views of every token and merge, which takes seconds and hundreds of megabytes."""

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        data = self.data.data
        item_type, count = _ARRAY_HEAD.unpack_from(data, orig_offs) if raw_type == GGUFValueType.ARRAY else (0, 0)
        if count <= _LONGEST_SETTING:
            return super()._get_field_parts(orig_offs, raw_type)
        size = _ARRAY_HEAD.size
        if item_type == GGUFValueType.STRING:
            for _ in range(count):
                size += _LENGTH.size + _LENGTH.unpack_from(data, orig_offs + size)[0]
        else:
            size += count * np.dtype(self.gguf_scalar_to_np[GGUFValueType(item_type)]).itemsize
        return size, [], [], []


class GgufModel:
    """The headers of all of a model's files."""

    def __init__(self, path: Path) -> None:
        try:
            headers = [Header(file) for file in gguf_files(path)]
            self._fields = headers[0].fields
            self.architecture: str = self._fields["general.architecture"].contents()
        except InputError:
            raise
        except Exception:  # the reader fails in whatever way the damage leads it to
            raise InputError(f"{path} is not a GGUF file, or is damaged or cut short. Download it again.") from None
        tensors = (tensor for header in headers for tensor in header.tensors)
        self._tensors = [tensor for tensor in tensors if not _NOT_TEXT_WEIGHTS.match(tensor.name)]
        self.experts: int | None = self.setting("expert_count")
        self.quantized = any(tensor.tensor_type.name not in ("F32", "F16", "BF16") for tensor in self._tensors)

    def setting(self, key: str) -> Any:
        field = self._fields.get(f"{self.architecture}.{key}")
        return field.contents() if field else None

    @property
    def file_type(self) -> str | None:
        field, names = self._fields.get("general.file_type"), {kind.value: kind.name for kind in LlamaFileType}
        return names.get(field.contents() if field else -1, "").partition("_")[2] or None

    def parts(self) -> list[Part]:
        used = self.setting("expert_used_count")
        routed = float(np.mean(used)) / self.experts if used and self.experts else 1.0
        # Without a head of its own, a model scores with the whole table of tokens.
        tied = None if any(tensor.name == "output.weight" for tensor in self._tensors) else "token_embd.weight"
        return [
            Part(
                tensor.name,
                int(tensor.n_elements),
                int(tensor.n_bytes),
                routed if "_exps" in tensor.name else 1.0,
                tensor.name.endswith("_embd.weight") and tensor.name != tied,
            )
            for tensor in self._tensors
        ]

    def declared_cache(self) -> CacheSizes:
        """For when llama.cpp cannot be asked. The header settles the size only where all attention is plain."""
        heads, layers = self.setting("attention.head_count"), self.setting("block_count")
        keys = (key.removeprefix(f"{self.architecture}.") for key in self._fields if key.startswith(self.architecture))
        plain = not any(_CACHE_SETTING.search(key) and not _PLAIN_ATTENTION.fullmatch(key) for key in keys)
        if not (plain and layers and np.any(heads) and self.architecture in MODEL_ARCH_NAMES.values()):
            return CacheSizes()
        key_size = self.setting("attention.key_length") or (self.setting("embedding_length") or 0) // np.max(heads)
        values = key_size + (self.setting("attention.value_length") or key_size)
        kv_heads = np.resize(self.setting("attention.head_count_kv") or heads, layers)
        # A layer without heads keeps some other state.
        return CacheSizes(int(2 * values * kv_heads.sum()) or None, 0 if kv_heads.all() else None)
