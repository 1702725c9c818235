"""What launching a profile would do, in words, before anything is downloaded or started."""

import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from macbench.backends.servers.profiles import Launch, fill
from macbench.backends.servers.server import arguments, environment, placeholders
from macbench.core.plan import Target


def steps(launch: Launch, target: Target, installed: bool) -> Iterator[str]:
    """What is settled only at the start, such as the port, stays in braces, and counts as having a value."""
    values = {name: f"{{{name}}}" for names in launch.when for name in names.split()} | placeholders(target.engine)
    values |= {"model": target.model, "draft": target.engine.draft_model, "host": "127.0.0.1", "python": sys.executable}

    def spelt(words: Iterable[str | int]) -> str:
        filled = (fill(word, values) for word in words)
        return " ".join(word if re.fullmatch(r"[\w{}:/.-]+", word) else shlex.quote(word) for word in filled)

    if installed:
        launch = replace(launch, setup=[])
        yield f"link the files of {target.model} into {fill(launch.env['OLLAMA_MODELS'], values)}"
    for name, text in launch.files.items():
        yield f"write {Path('{scratch}', name)}, holding {fill(text, values)!r}"
    for name, original in launch.links.items():
        yield f"link {Path('{scratch}', name)} to {fill(original, values)}"
    variables = "".join(f"{name}={spelt([value])} " for name, value in environment(launch, values).items())
    yield f"run {variables}{spelt(arguments(launch, values))}"
    yield from (f"run {spelt(words)}" for words in launch.setup)
