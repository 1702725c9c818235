"""`list models`: the chat models that are installed."""

from typing import Any

from macbench.base import units
from macbench.cli.output import console
from macbench.models.stores import chat
from macbench.report import terminal
from macbench.telemetry.machine import identify, usable_memory_bytes


def rows() -> list[dict[str, Any]]:
    usable_bytes = usable_memory_bytes(identify())
    return [
        {
            "name": model.name,
            "store": model.store,
            "format": model.format,
            "size_bytes": model.size_bytes,
            "fits": (model.size_bytes or 0) <= usable_bytes,
        }
        for model in chat.models()
    ]


def show(models: list[dict[str, Any]]) -> None:
    if not models:
        text = "No chat model is installed in the Hugging Face, llama.cpp, Ollama or LM Studio stores."
        return console().print(terminal.line(f"{text} `macbench list aliases` has some to download."))
    # The name comes last and is never folded, so that it can be copied.
    console().print(terminal.line(f"{'Store':<12}{'Format':<12}{'Size':>8}  Fits  Model", "bold"))
    for model in models:
        size, fits = units.size(model["size_bytes"]), "yes" if model["fits"] else "no"
        text = f"{model['store']:<12}{model['format']:<12}{size:>8}  {fits:<6}{model['name']}"
        console().print(terminal.line(text, "" if model["fits"] else "dim"), soft_wrap=True)
    usable = units.size(usable_memory_bytes(identify()))
    console().print(terminal.line(f"Weights fit if they are within {usable}; a long context needs more.", "dim"))
