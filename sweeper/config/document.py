"""Reads YAML or JSON into plain values, and remembers the line of each."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader, ReaderError

from sweeper.config.readers import MAX_DEPTH, Invalid, KeyPath, Mistake, Mistakes

MAX_FILE_SIZE = 2**20
MAX_VALUES = 50_000
MAX_CHARACTERS = 10_000_000

_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = ("str", "timestamp", "value", "merge", "yaml")
_VERBATIM = ("name", "dir", "env", "command", "warm_start")
"""Settings that hold only text, where `1.10` and `007` must stay as they were written."""

_YAML_1_1_BOOLEANS = {
    spell(word): word in ("yes", "on")
    for word in ("yes", "no", "on", "off")
    for spell in (str.lower, str.upper, str.title)
}

_PASTED_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+", re.MULTILINE)
"""Web pages put no-break spaces where YAML needs plain ones."""


@dataclass
class Document:
    """The values of a file, and the line on which each key stands."""

    values: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    duplicates: Mistakes = field(default_factory=Mistakes)
    """Keys that appear twice. `values` has the last of each."""
    yaml_1_1_booleans: dict[KeyPath, bool] = field(default_factory=dict)
    """The unquoted words, such as `no`, that are booleans to a reader of YAML 1.1."""

    def line_of(self, path: KeyPath) -> int | None:
        """The line of the key, or of the nearest one around it."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path)


def read_document(path: Path) -> Document:
    """Read a file, which must hold a mapping. Raises `Invalid`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
    except FileNotFoundError:
        raise Invalid("no such file; check the path") from None
    except OSError as error:
        raise Invalid(f"cannot be read ({error.strerror}); give the path of a YAML file") from None
    if len(content) > MAX_FILE_SIZE:
        raise Invalid("is larger than 1 MiB, the limit for a config; is this the right file?")
    document = parse(_PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), _decode(content)))
    if not document.values:
        raise Invalid("is empty; begin with a line such as `objective: train.py:objective`")
    if not isinstance(document.values, dict):
        raise _at(1, "must hold `key: value` lines, such as `objective: train.py:objective`")
    return document


def parse(text: str, path: KeyPath = ()) -> Document:
    """`path` says which setting the text is the value of, if it is not a whole config."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _BoundedComposer
    builder = _Builder(yaml)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            roots = [root for root in yaml.compose_all(text) if root.value != ""]
            if len(roots) > 1:
                raise _at(_line(roots[1]), "a second document begins here; remove the `---`")
            if roots:
                builder.document.values = builder.build(roots[0], path)
    except MarkedYAMLError as error:
        raise _syntax_mistake(error, text) from None
    except ReaderError as error:
        line = len(text[: error.position + 1].splitlines())
        fix = "remove it" if error.character else "save the file as UTF-8"
        raise _at(line, f"holds the control character U+{error.character:04X}; {fix}") from None
    except RecursionError:
        raise Invalid(f"is nested more than {MAX_DEPTH} deep, the limit for a config") from None
    except (AssertionError, ValueError, OverflowError) as error:
        # The parser lets these out for an unknown %YAML version or an impossible escape.
        raise Invalid(f"is not valid YAML: {error}") from None
    return builder.document


def _decode(content: bytes) -> str:
    try:
        return str(_Decoder(content).prefix(len(content))).removesuffix("\0")
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise _at(line, "is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def _syntax_mistake(error: MarkedYAMLError, text: str) -> Invalid:
    mark = error.problem_mark or error.context_mark
    nearby = [line.strip(" ") for line in text.splitlines()[max(mark.line - 1, 0) : mark.line + 1]]
    if any(line.startswith("```") for line in nearby):
        fix = "remove Markdown's ``` lines"
    elif any(line.startswith(("//", "/*")) for line in nearby):
        fix = "begin comments with `#`"
    elif any("\t" in line for line in nearby):
        fix = "use spaces in place of tabs"
    elif error.context_mark and error.context_mark.line < mark.line:
        fix = f"check the indentation, colons and brackets from line {error.context_mark.line + 1}"
    else:
        fix = "check the indentation, and quote text that holds `: `, brackets or braces"
    return _at(mark.line + 1, f"is not valid YAML: {error.problem}; {fix}")


def _at(line: int, message: str) -> Invalid:
    return Invalid(Mistake((), message, line))


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1


def _too_large() -> Invalid:
    return Invalid(
        f"holds more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters with its aliases"
        " written out, the limit for a config; keep data in a file of its own"
    )


class _Decoder(Reader):
    """The YAML library's own way from bytes to text, which it ends with a null character."""

    def check_printable(self, data: Any) -> None:
        """`parse` makes this check, because there the line of a control character is known."""


class _BoundedComposer(Composer):
    """Parsing is slow, so a file with too many values is refused before its end."""

    count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.count += 1
        if self.count > 2 * MAX_VALUES:  # Keys are nodes too.
            raise _too_large()
        return super().compose_node(parent, index)


class _Builder:
    """Turns nodes into values. An alias becomes a copy, and counts against the limits."""

    def __init__(self, yaml: YAML) -> None:
        self.document = Document()
        self._yaml = yaml
        self._values = 0
        self._characters = 0

    def build(self, node: Node, path: KeyPath) -> Any:
        self._count(node, len(path))
        tag = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode) and tag == "map":
            values = {}
            for name, (key, value) in self._entries(node, path, len(path)).items():
                self.document.lines[(*path, name)] = _line(key)
                values[name] = self.build(value, (*path, name))
            return values
        if isinstance(node, SequenceNode) and tag in ("seq", "python/tuple"):
            for index, item in enumerate(node.value):
                self.document.lines[(*path, index)] = _line(item)
            return [self.build(item, (*path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, ScalarNode) and tag in ("null", "bool", "int", "float", *_TEXT_TAGS):
            verbatim = bool(path) and path[0] in _VERBATIM and tag != "null"
            if not node.style and node.value in _YAML_1_1_BOOLEANS:
                self.document.yaml_1_1_booleans[path] = _YAML_1_1_BOOLEANS[node.value]
            # Python refuses to print an integer of thousands of digits.
            if not verbatim and tag not in _TEXT_TAGS and len(node.value) < 1000:
                with suppress(ValueError, KeyError, IndexError):
                    return self._yaml.constructor.construct_object(node)
            return _text(node)
        raise _at(_line(node), f"the tag `{tag}` is not supported; write a plain value")

    def _entries(self, node: Node, path: KeyPath, depth: int) -> dict[str, tuple[Node, Node]]:
        """A mapping's own keys, over those that it merges in."""
        if not isinstance(node, MappingNode):
            raise _at(_line(node), "`<<` merges only mappings; give it an alias of one")
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise _at(_line(key), "a key must be a name; quote text that begins with a brace")
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    self._count(source, depth)
                    merged = self._entries(source, path, depth + 1) | merged
                continue
            self._characters += len(name := _text(key))
            if name in own:
                message = f"is already set on line {_line(own[name][0])}; keep one of the two"
                self.document.duplicates.append(Mistake((*path, name), message, _line(key)))
            own[name] = key, value
        return merged | own

    def _count(self, node: Node, depth: int) -> None:
        self._values += 1
        self._characters += len(node.value)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise _too_large()
        if depth > MAX_DEPTH:
            message = f"is nested more than {MAX_DEPTH} deep, the limit; does an alias hold itself?"
            raise _at(_line(node), message)


def _text(node: ScalarNode) -> str:
    # JSON escapes a rare character as two surrogates, which the parser leaves apart.
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
