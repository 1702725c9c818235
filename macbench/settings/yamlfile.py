"""YAML as people write it, with line numbers kept for error messages."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import yaml

from macbench.base import units
from macbench.base.errors import InputError
from macbench.base.text import open_text

MAX_CHARACTERS = 128_000
MAX_DEPTH = 16
MAX_VALUES = 20_000
_UNSEEN = str.maketrans({"\xa0": " ", "\ufeff": None, "\u200b": None})
_VERBATIM = re.compile(
    r"""
      (?:^|\s)(?P<comment>\#[^\n\x1a\0]*)
    | ^(?P<indent>[ ]*+)[^\n\#"']*:[ ]+[|>][-+0-9]*[ ]*\n(?P<block>(?:(?P=indent)[ ].*\n?|[ ]*\n)+)
    | (?:^|[-:,\[{])(?:[^\S\n]|[\u200b\ufeff])*+(?P<quoted>"(?:[^"\\]|\\[\s\S])*+"|'(?:[^']|'')*+')
    """,
    re.M | re.X,
)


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
    try:
        loader: Any = partial(_Loader, path=path)
        documents = [document for document in yaml.load_all(_repaired(text), loader) if document is not None]
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{place}: not valid YAML ({problem}). Check the indentation and the quotes.") from None
    if len(documents) != 1 or not isinstance(documents[0], Section):
        raise InputError(f"{path} must hold one set of `key: value` lines.")
    return documents[0]


def _repaired(text: str) -> str:
    """Editors and web pages leave characters behind that cannot be seen. Within quotes or a block they are meant."""
    pieces, end = [], 0
    for match in _VERBATIM.finditer(text):
        start = match.start(match.lastgroup or 0)
        pieces += [text[end:start].translate(_UNSEEN).expandtabs(2), text[start : match.end()]]
        end = match.end()
    return "".join(pieces) + text[end:].translate(_UNSEEN).expandtabs(2).rstrip("\x1a\0")


class _Loader(yaml.SafeLoader):
    """Plain values by YAML 1.2, in which `no` is a word and 010 is not eight. Other tags count for nothing."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    yaml_constructors: ClassVar[dict[Any, Any]] = {}

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path, self._depth = path, 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # values and levels, once aliases are expanded

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Counts as it goes, because aliases can multiply a small file without end."""
        self._depth += 1
        if self._depth > MAX_DEPTH + 1:
            raise InputError(f"{self._path} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        node = super().compose_node(parent, index)
        assert node
        self._depth -= 1
        if node not in self._extents:
            children = node.value if isinstance(node, yaml.CollectionNode) else []
            if isinstance(node, yaml.MappingNode):
                children = [value for _, value in self._pairs(node)]
            # A node that has not ended yet was reached by an alias of itself.
            extents = [self._extents[child] for child in children] if node.end_mark else [(MAX_VALUES, 0)]
            values, levels = 1 + sum(size for size, _ in extents), max((depth + 1 for _, depth in extents), default=0)
            if values > MAX_VALUES or levels > MAX_DEPTH:
                raise InputError(
                    f"{self._path} expands past {MAX_VALUES:,} values or {MAX_DEPTH} levels. Use fewer aliases."
                )
            self._extents[node] = values, levels
        return node

    def _pairs(self, node: yaml.MappingNode) -> Iterator[tuple[yaml.Node, yaml.Node]]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or (key.value in seen and key.value != "<<"):
                raise InputError(f"{self._place(key)}: this key is repeated or is not a name. Write each key once.")
            seen.add(key.value)
            yield key, value

    def construct_scalar(self, node: Any) -> str:
        curly = not node.style and node.value[:1] + node.value[-1:] in ("“”", "‘’")
        return str(node.value[1:-1] if curly else node.value)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        for first, second in pairwise(node.value):
            if second.start_mark.index == first.end_mark.index + 1 and isinstance(first, yaml.ScalarNode):
                try:
                    units.split_list(f"{first.value},{second.value}" if first.value.isdigit() else "")
                except ValueError as error:
                    raise InputError(f"{self._place(first)}: {error}.") from None
        return super().construct_sequence(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        self.flatten_mapping(node)
        section = Section()
        for key, value in node.value:
            section[key.value], section.places[key.value] = self.construct_object(value), self._place(key)
        return section


def _read_as(tag: str, pattern: str, convert: Callable[[str], Any]) -> None:
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$", re.ASCII), None)
    _Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: convert(str(node.value)))


_read_as("null", "~|null|Null|NULL|", lambda _: None)
_read_as("bool", "true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true")
_read_as("int", "[-+]?(?:0|[1-9][0-9]*)", int)
_read_as("float", r"[-+]?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d{1,2})?", float)
_read_as("merge", "<<", str)
