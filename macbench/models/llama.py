"""Access to llama.cpp's C library, shared by the backend, the tokenizer and the quantizer."""

import ctypes
import functools
import importlib.util
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from macbench.base.errors import InputError, RunError
from macbench.base.extras import install_command

REQUIREMENT = "llama-cpp-python[server]>=0.3.38,<0.4"
KV_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 8}
_DEBUG_LEVEL, _ERROR_LEVEL = 1, 4
log: list[str] = []
_errors: list[str] = []


def installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def require() -> None:
    # The launcher in scripts/ names its build step here, so that the engine is compiled when first needed.
    if not installed() and (setup := os.environ.get("MACBENCH_SETUP")):
        subprocess.run([setup, "llama"], check=False)
        importlib.invalidate_caches()
    if not installed():
        raise InputError(f"llama.cpp is not installed. {install_hint()}")


def install_hint() -> str:
    if os.environ.get("MACBENCH_SETUP"):
        return "It is compiled when first needed, which takes a C++ compiler and a few minutes."
    return f"Add it (it compiles for a few minutes): {install_command(REQUIREMENT)}"


@functools.cache
def library() -> Any:
    require()
    import llama_cpp

    def keep(level: int, text: bytes, _: Any) -> None:
        if level != _DEBUG_LEVEL and len(log) < 5000:
            log.append(text.decode(errors="replace"))
        if level == _ERROR_LEVEL:
            _errors.append(text.decode(errors="replace").strip())

    # The attribute keeps the callback alive for as long as C may call it.
    library.callback = llama_cpp.llama_log_callback(keep)  # type: ignore[attr-defined]
    llama_cpp.llama_log_set(library.callback, ctypes.c_void_p(0))  # type: ignore[attr-defined]
    return llama_cpp


def cause() -> str:
    """Of the failure that has just happened."""
    first = _errors[0] if _errors else "it gave no reason"
    _errors.clear()
    return first


def failure(what: str, remedy: str) -> RunError:
    return RunError(f"llama.cpp could not {what} ({cause()}). {remedy}")


def offloaded_layers(model_log: str) -> tuple[int, int]:
    """How many layers went to the GPU, and of how many. Without a GPU the log does not say, and both are 0."""
    found = re.search(r"offloaded (\d+)/(\d+) layers to GPU", model_log)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def cache_type(context_log: str) -> str:
    """Of the keys and values that were allocated."""
    parts = re.findall(r"\b[KV] \((\w+)\):", "".join(re.findall(r"cells, +[1-9]\d* layers.*", context_log)))
    return "/".join(dict.fromkeys(parts)) or "none"


def configured(struct: Any, **fields: Any) -> Any:
    """ctypes takes a field that does not exist without complaint, and the structs change between releases."""
    for name, value in fields.items():
        if not hasattr(type(struct), name):
            raise RunError(f"This llama-cpp-python has no setting {name}. Install {REQUIREMENT}.")
        setattr(struct, name, value)
    return struct


def load_model(path: Path, **fields: Any) -> Any:
    llama = library()
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(
        os.fsencode(path), configured(llama.llama_model_default_params(), **fields)
    )
    if not model:
        raise failure(f"load {path.name}", "Check the file, or upgrade llama-cpp-python for a new architecture.")
    return model


def quantize(source: Path, output: Path, quant: str) -> None:
    llama = library()
    file_type = getattr(llama, "LLAMA_FTYPE_ALL_F32" if quant == "F32" else f"LLAMA_FTYPE_MOSTLY_{quant}")
    parameters = configured(llama.llama_model_quantize_default_params(), ftype=file_type)
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(output), ctypes.byref(parameters)):
        raise failure(f"make a {quant} build", "Start from an unquantized model, with room on the disk.")


def commit() -> str:
    for path in (Path(library().__file__).parent / "lib").glob("libggml-base.*"):
        function = getattr(ctypes.CDLL(str(path)), "ggml_commit", None)
        if function:
            function.restype = ctypes.c_char_p
            return str(function().decode())
    return "unknown"
