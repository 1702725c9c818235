"""How macOS's GPU driver treats an engine. llama.cpp arranges this for itself; MLX leaves it to the environment."""

import os
from collections.abc import Mapping

RESIDENCY = "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"
DEFAULTS = {
    # After about a second of rest macOS unwires the weights, and the next request waits while they are wired again.
    RESIDENCY: "500",
    # Or the watchdog ends long GPU work while the display is on.
    "AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "1",
}
_OF_LLAMA_CPP = ("GGML_METAL_RESIDENCY_KEEP_ALIVE_S", "GGML_METAL_NO_RESIDENCY")
_WATCHDOG_SIGNS = ("Impacting Interactivity", "ImpactingInteractivity")


def environment() -> dict[str, str]:
    """For any process that runs an engine. The user's own values win."""
    return DEFAULTS | dict(os.environ)


def settings(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in (*DEFAULTS, *_OF_LLAMA_CPP) if name in environment}


def is_watchdog(error: str | None) -> bool:
    return any(sign in (error or "") for sign in _WATCHDOG_SIGNS)
