"""Ollama's store: a manifest for each name, which lists blobs by their digests."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from macbench.models import llama, loadable
from macbench.models.stores.files import ModelFiles

_HOST, _NAMESPACE = "registry.ollama.ai", "library"
_GGUF, _TENSOR = "application/vnd.ollama.image.model", "application/vnd.ollama.image.tensor"
_LARGEST_MANIFEST_BYTES = 10_000_000


class _Layer(Struct, rename="camel"):
    digest: Annotated[str, Meta(pattern="^sha256[:-][0-9a-f]+$")]
    media_type: str = ""
    size: int | None = None

    @property
    def blob(self) -> str:
        return self.digest.replace(":", "-")


class _Manifest(Struct):
    layers: list[_Layer]
    config: _Layer | None = None


def _read(manifest: Path) -> _Manifest:
    with manifest.open("rb") as file:
        return msgspec.json.decode(file.read(_LARGEST_MANIFEST_BYTES), type=_Manifest)


def models() -> Iterator[ModelFiles]:
    root = Path(os.environ.get("OLLAMA_MODELS") or "~/.ollama/models").expanduser().absolute()
    for manifest in sorted(filter(os.path.isfile, root.glob("manifests/*/*/*/[!.]*"))):
        with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeError, RecursionError):
            if model := _model(manifest, root / "blobs"):
                yield model


def _model(manifest: Path, blobs: Path) -> ModelFiles | None:
    """None for a cloud model, which has no weights here, and for a download that was cut short."""
    layers = [layer for layer in _read(manifest).layers if layer.media_type in (_GGUF, _TENSOR)]
    sizes = [(blobs / layer.blob).stat().st_size for layer in layers]
    if not layers or any(size < (layer.size or 0) for size, layer in zip(sizes, layers, strict=True)):
        return None
    *place, tag = manifest.parts[-4:]
    name = "/".join(place).removeprefix(f"{_HOST}/{_NAMESPACE}/").removeprefix(f"{_HOST}/")
    return ModelFiles(
        f"{name}:{tag}",
        "gguf" if layers[0].media_type == _GGUF else "safetensors",
        [layer.blob for layer in layers],
        folder=blobs,
        size_bytes=sum(sizes),
        manifest=manifest,
    )


def alone_loads(model: ModelFiles) -> bool:
    """Whether it is one of Ollama's models that llama.cpp cannot load."""
    if not model.manifest or not model.folder:
        return False
    return model.format != "gguf" or (llama.installed() and not loadable.by_llama_cpp(model.folder / model.weights[0]))


def mirror(model: ModelFiles, root: Path) -> str:
    """Make a store that holds only this model, and give its name there. Ollama tidies any store that it starts on.

    Weights are linked. The rest is copied, because Ollama touches a small blob when it derives a model from it.
    """
    assert model.manifest and model.folder
    manifest, copy = _read(model.manifest), root / "manifests" / _HOST / _NAMESPACE / "installed" / "latest"
    copy.parent.mkdir(parents=True)
    shutil.copyfile(model.manifest, copy)
    (root / "blobs").mkdir()
    for blob in {layer.blob for layer in (*manifest.layers, manifest.config) if layer}:
        if blob in model.weights or (model.folder / blob).stat().st_size > _LARGEST_MANIFEST_BYTES:
            (root / "blobs" / blob).symlink_to(model.folder / blob)
        else:
            shutil.copyfile(model.folder / blob, root / "blobs" / blob)
    return copy.parent.name
