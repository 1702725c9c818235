"""Where a model's files are, on this disk or on Hugging Face, and fetching only those that are needed."""

import difflib
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from macbench.base import units
from macbench.base.errors import InputError, RunError
from macbench.models import names
from macbench.models.stores.aliases import ALIASES

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")

_REPO = re.compile(r"([\w.-]+/[\w.-]+)(?:@([\w./-]+))?", re.ASCII)
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_SMALL = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json"
    r"|chat_template\.jinja|model\.safetensors\.index\.json"
)
_SLOW_TOKENIZER = re.compile(r"vocab\.json|merges\.txt|[^/]*\.(model|tiktoken)")


@dataclass
class ModelFiles:
    """A model that has been found, though perhaps not yet downloaded."""

    name: str
    format: str
    weights: list[str]
    small: list[str] = field(default_factory=list)  # config and tokenizer
    quant: str | None = None  # still to be applied
    folder: Path | None = None
    repo: str | None = None
    revision: str | None = None
    size_bytes: int | None = None
    missing_bytes: int | None = 0


def locate(name: str, want: str | None = None, remote_code: bool = False) -> ModelFiles:
    """Find MODEL. A repository that holds both formats gives the wanted one."""
    base, quant = names.split_quant(name)
    path = Path(base).expanduser()
    if os.path.isfile(path) and path.suffix != ".gguf" and (path.parent / "config.json").exists():
        path = path.parent
    if os.path.isfile(path):
        source = ModelFiles(name, "gguf", _shards(path.name), quant=quant)
        return _on_disk(source, path.parent)
    if os.path.isdir(path):
        return _on_disk(_choose(name, _listing(path), quant, want, remote_code), path)
    match = _REPO.fullmatch(re.sub(r"^(https://)?(huggingface\.co|hf\.co)/", "", base).rstrip("/"))
    if base.startswith((".", "/", "~")) or base.endswith(".gguf"):
        raise InputError(f"There is no model at {name}: no such file or folder. Check the path.")
    if not match:
        close = difflib.get_close_matches(base.lower()[:100], ALIASES, 1)
        hint = f"Did you mean {close[0]}?" if close else f"Give owner/name, a path or an alias ({', '.join(ALIASES)})."
        raise InputError(f"There is no model {name}. {hint}")
    revision, sizes, folder = _remote_listing(match[1], match[2])
    source = _choose(name, list(sizes), quant, want, remote_code)
    source.repo, source.revision = match[1], revision
    return _on_disk(source, folder) if folder else _on_hub(source, sizes)


def _listing(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*.gguf"))]


def _shards(file: str) -> list[str]:
    if not (match := _SHARD.search(file)):
        return [file]
    return [_SHARD.sub(f"-{index + 1:05}-of-{match[1]}", file) for index in range(int(match[1]))]


def _choose(name: str, files: list[str], quant: str | None, want: str | None, remote_code: bool) -> ModelFiles:
    tensors = sorted(file for file in files if re.fullmatch(r"model[^/]*\.safetensors", file))
    ggufs = sorted({_shards(file)[0] for file in files if file.endswith(".gguf") and "mmproj" not in file.lower()})
    small = [file for file in files if _SMALL.fullmatch(file) or (remote_code and re.fullmatch(r"\w+\.py", file))]
    if "tokenizer.json" not in small:
        small += filter(_SLOW_TOKENIZER.fullmatch, files)
    if want == "tokenizer" and "tokenizer.json" in small:
        return ModelFiles(name, "safetensors", [], small)
    if tensors and "config.json" in small and not (ggufs and want == "gguf"):
        return ModelFiles(name, "safetensors", tensors, small, quant)
    if not ggufs:
        raise InputError(f"{name} holds no model: neither config.json with model*.safetensors, nor a .gguf file.")
    if len(ggufs) == 1 and not quant:
        return ModelFiles(name, "gguf", _shards(ggufs[0]))
    tag = quant or "Q4_K_M"
    if re.fullmatch(r"(q|int)?[2-68](-?bits?)?", tag, re.I):
        tag = names.quant_for(tag, "gguf")
    ending = re.compile(rf"(^|[-._/]){re.escape(tag.removesuffix('.gguf'))}\.gguf$", re.I)
    if matches := [file for file in ggufs if ending.search(_SHARD.sub("", file))]:
        return ModelFiles(name, "gguf", _shards(min(matches, key=len)))
    offered = sorted({re.split(r"[-./]", _SHARD.sub("", file))[-2] for file in ggufs})
    raise InputError(f"{name} has no {tag} file. Add one of these after a colon: {', '.join(offered)}.")


def _on_disk(source: ModelFiles, folder: Path) -> ModelFiles:
    if missing := [file for file in source.weights if not (folder / file).is_file()]:
        raise InputError(f"{source.name} lacks {missing[0]}. Download the model again.")
    source.folder = folder.absolute()
    source.size_bytes = sum((folder / file).stat().st_size for file in source.weights)
    return source


def _remote_listing(repo: str, revision: str | None) -> tuple[str | None, dict[str, int | None], Path | None]:
    import huggingface_hub as hf

    try:
        info = hf.model_info(repo, revision=revision, files_metadata=True, timeout=15)
        return info.sha, {file.rfilename: file.size for file in info.siblings or []}, None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cache = Path(hf.constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
        ref = cache / "refs" / (revision or "main")
        folder = cache / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision or "none")
        if folder.is_dir():
            return folder.name, dict.fromkeys(_listing(folder)), folder
        raise _hub_error(repo, error) from None


def _on_hub(source: ModelFiles, sizes: dict[str, int | None]) -> ModelFiles:
    import huggingface_hub as hf

    assert source.repo
    total = missing = 0
    for file in source.weights:
        cached = hf.try_to_load_from_cache(source.repo, file, revision=source.revision)
        size = os.path.getsize(cached) if isinstance(cached, str) else sizes.get(file)
        if size is None:
            try:
                size = hf.get_hf_file_metadata(hf.hf_hub_url(source.repo, file, revision=source.revision)).size
            except Exception:  # the size is a courtesy; the download will report a real fault
                size = None
        if size is None:
            source.missing_bytes = None
            return source
        total, missing = total + size, missing + (0 if isinstance(cached, str) else size)
    source.size_bytes, source.missing_bytes = total, missing
    return source


def _hub_error(repo: str, error: Exception) -> InputError | RunError:
    if getattr(getattr(error, "response", None), "status_code", None) in (400, 401, 403, 404):
        return InputError(
            f"Hugging Face has no {repo} that you may read, and there is no such path here. "
            "Check the spelling; for a gated one, accept its terms and run `hf auth login`."
        )
    if isinstance(error, ValueError):
        return InputError(f"{repo} is not a valid Hugging Face id. Check the spelling.")
    cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return RunError(f"Cannot fetch {repo} ({cause}). Check the network and the disk, then run the command again.")


def download(repo: str, file: str, revision: str | None = None, repo_type: str = "model") -> Path:
    import huggingface_hub as hf

    try:
        return Path(hf.hf_hub_download(repo, file, revision=revision, repo_type=repo_type))
    except Exception as error:
        raise _hub_error(repo, error) from None


def fetch(source: ModelFiles, weights: bool = True) -> Path:
    """The model's folder, or its first GGUF file. Without `weights`, only the config and tokenizer are fetched."""
    folder = source.folder
    if folder is None:
        import huggingface_hub as hf

        assert source.repo
        cache = Path(hf.constants.HF_HUB_CACHE)
        free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
        if weights and (source.missing_bytes or 0) > free:
            raise InputError(
                f"{source.name} needs {units.size(source.missing_bytes)} and the disk has {units.size(free)} free. "
                "Free some space, or point HF_HOME at another disk."
            )
        for file in [*source.small, *(source.weights if weights else [])]:
            folder = download(source.repo, file, source.revision).parents[file.count("/")]
        assert folder
        # A download by commit leaves no `main` reference, which offline use and other tools look for.
        ref = folder.parents[1] / "refs" / "main"
        if "@" not in source.name and not ref.exists() and os.access(folder.parents[1], os.W_OK):
            ref.parent.mkdir(exist_ok=True)
            ref.write_text(folder.name)
    return folder / source.weights[0] if source.format == "gguf" else folder


def gguf_files(first: Path) -> list[Path]:
    return [first.with_name(name) for name in _shards(first.name)]
