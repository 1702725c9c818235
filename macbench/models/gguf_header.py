"""A GGUF file's settings and tensor table, without its vocabulary."""

import struct
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType
from numpy.typing import NDArray

_ARRAY_HEAD, _LENGTH = struct.Struct("<IQ"), struct.Struct("<Q")
# A setting has at most an entry for each layer; only the vocabulary's arrays are longer.
_LONGEST_SETTING = 512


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
