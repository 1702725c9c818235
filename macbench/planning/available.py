"""Which backend a model goes to when none is named."""

import shutil

from macbench.backends import registry
from macbench.models import llama
from macbench.models.stores import ollama
from macbench.models.stores import registry as stores


def backend_for(model: str | None) -> str:
    found = stores.find(model) if model else None
    if found and found.manifest:
        # With Ollama at hand, compiling llama.cpp for one of its models would be a needless wait.
        spares_a_build = not llama.installed() and shutil.which("ollama")
        if spares_a_build or ollama.alone_loads(found):
            return "ollama"
    return registry.engine_for(stores.format_of(model) if model else "safetensors").name
