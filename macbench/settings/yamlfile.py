"""YAML as people write it, with line numbers kept for error messages."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from macbench.base.errors import InputError
from macbench.base.text import open_text

MAX_CHARACTERS = 128_000
MAX_DEPTH = 16
MAX_VALUES = 20_000


class Section(dict[str, Any]):
    """A mapping that knows where each key was written."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}


def suggestion(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(word.lower()[:100], names, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."


def is_named(name: str) -> bool:
    """Whether this is the name of a YAML file."""
    return name.lower().endswith((".yaml", ".yml"))


def read(path: Path) -> Section:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is over the limit of {MAX_CHARACTERS:,} characters. Is it the right file?")
    # Editors and web pages leave these behind, and none can be seen.
    text = text.replace("\xa0", " ").replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a\0").expandtabs(2)
    try:
        _check_depth(text, path)
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if not node.tag.endswith(":null")]
        if len(documents) != 1 or not isinstance(documents[0], yaml.MappingNode):
            raise InputError(f"{path} must hold one set of `key: value` lines.")
        section: Section = _Builder(path).build(documents[0], 0)
        return section
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{place}: not valid YAML ({problem}). Check the indentation and the quotes.") from None


def _check_depth(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{path} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


class _Builder:
    """Turns nodes into values, counting as it goes because aliases can multiply a small file without end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = 0
        self.loader = yaml.SafeLoader("")

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(
                f"{self.path} expands past {MAX_VALUES:,} values or {MAX_DEPTH} levels. Use fewer aliases."
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self.section(node, depth)
        if node.value.isascii() and node.value.isdigit() and node.tag.endswith(":int"):
            return int(node.value)  # YAML 1.1 would read 010 as eight
        if node.tag.endswith((":int", ":float", ":bool", ":null")):
            return self.loader.construct_object(node)
        curly = node.value[:1] + node.value[-1:] in ("“”", "‘’")
        return node.value[1:-1] if curly else node.value

    def section(self, node: yaml.MappingNode, depth: int) -> Section:
        section, own = Section(), set()
        for key, value in node.value:
            place = f"{self.path}, line {key.start_mark.line + 1}"
            built = self.build(value, depth + 1)
            if key.tag.endswith(":merge") and isinstance(built, Section):
                section.update({name: item for name, item in built.items() if name not in own})
                section.places = built.places | section.places
                continue
            if not isinstance(key, yaml.ScalarNode) or key.value in own:
                raise InputError(f"{place}: this key is repeated or is not a name. Write each key once.")
            own.add(key.value)
            section[key.value], section.places[key.value] = built, place
        return section
