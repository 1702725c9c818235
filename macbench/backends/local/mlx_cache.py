"""An MLX prompt cache that a later prompt can start from."""

import copy
from dataclasses import dataclass, field
from typing import Any

from mlx_lm.models import cache as kv

from macbench.backends.local.snapshots import Snapshots
from macbench.core.backend import Request, shared_length


def _keeps_everything(layer: Any) -> bool:
    return type(layer) in (kv.KVCache, kv.QuantizedKVCache)


@dataclass
class PromptCache:
    layers: list[Any]
    prompt: list[int]
    cached: int = 0
    snapshots: Snapshots[dict[int, Any]] = field(default_factory=Snapshots)

    def stops(self, request: Request) -> list[int]:
        """Where snapshots are due. MLX reads a prompt's last token as a decode step, so they come before that."""
        if all(map(_keeps_everything, self.layers)):
            return []
        points = {min(point, len(self.prompt) - 1) for point in request.checkpoints}
        return sorted(point for point in points if point > self.cached)

    def snapshot(self, tokens: int, layers: list[Any]) -> None:
        """Copying an array only shares it, so this takes no time. Sharing a full layer would have it duplicated."""
        forgetful = {index: layer for index, layer in enumerate(layers) if not _keeps_everything(layer)}
        self.snapshots.taken[tokens] = copy.deepcopy(forgetful)

    def resume(self, request: Request, take_over: bool) -> "PromptCache | None":
        """The cache for a prompt that opens as this one did. With `take_over`, this one is used up."""
        prompt = request.token_ids or []
        cached, restored = shared_length(self.prompt, prompt[:-1]), {}
        if not all(hasattr(layer, "offset") and layer.is_trimmable() for layer in self.layers):
            cached = self.snapshots.latest(cached)
            restored = copy.deepcopy(self.snapshots.taken.get(cached, {}))
        if not cached:
            return None
        layers = list(self.layers) if take_over else copy.deepcopy(self.layers)
        for index, layer in enumerate(layers):
            if index in restored:
                layers[index] = restored[index]
            else:
                layer.trim(layer.offset - cached)
        return PromptCache(layers, prompt, cached, self.snapshots.kept_for(request, cached))
