"""The copy of `base_config` behind `{config_file}`, with parameters written at their dotted paths.

Whatever no parameter names keeps its meaning, whichever parser the script reads it with.
"""

from __future__ import annotations

import copy
import io
import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from tomlkit.exceptions import TOMLKitError

from sweeper_workers.command.placeholders import json_text, yaml_text


class ConfigFile:
    """A parsed file that can be edited. It reads JSON, and its subclasses the other formats."""

    def __init__(self, text: str) -> None:
        self._root: Any = json.loads(text)

    def text(self) -> str:
        return json_text(self._root, indent=2) + "\n"

    def set(self, name: str, value: Any) -> bool:
        """Returns whether the file had the path already. Raises ValueError if it cannot have it."""
        node, parts, existed = self._root, name.split("."), True
        walked: list[str] = []
        while parts:
            children = self._children(node)
            # A key may hold dots itself, so the longest one that matches is taken.
            keys = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
            key = next((key for key in keys if key in children), parts[0])
            if key not in children and not self._is_mapping(node):
                where = f"`{'.'.join(walked)}`" if walked else "the file"
                raise ValueError(f"{where} is not a mapping, and has no item `{key}`")
            existed &= key in children
            parts = parts[key.count(".") + 1 :]
            walked.append(key)
            if not parts or key not in children or self._is_null(children[key]):
                self._put(node, key, {} if parts else value)
            node = self._open(node, key) if parts else None
        return existed

    def paths(self) -> Iterator[tuple[str, str]]:
        """The dotted paths, shallowest first, each with its value if that is text.

        With YAML's aliases there may be no end to them.
        """
        queue = deque([("", self._root)])
        while queue:
            prefix, node = queue.popleft()
            for key, child in self._children(node).items():
                text = child.value if isinstance(child, ScalarNode) else child
                yield (
                    prefix + key,
                    text if isinstance(text, str) and not self._is_null(child) else "",
                )
                queue.append((f"{prefix}{key}.", child))

    def _children(self, node: Any) -> Mapping[str, Any]:
        if isinstance(node, list):
            return {str(index): item for index, item in enumerate(node)}
        return node if isinstance(node, Mapping) else {}

    def _is_mapping(self, node: Any) -> bool:
        return isinstance(node, Mapping)

    def _is_null(self, node: Any) -> bool:
        return node is None

    def _put(self, node: Any, key: str, value: Any) -> None:
        node[int(key) if isinstance(node, list) else key] = copy.deepcopy(value)

    def _open(self, node: Any, key: str) -> Any:
        """The child, ready to be edited."""
        return self._children(node)[key]


class _TomlFile(ConfigFile):
    """A TOML file, which keeps its comments and layout."""

    def __init__(self, text: str) -> None:
        self._root = tomlkit.parse(text)

    def text(self) -> str:
        return tomlkit.dumps(self._root)

    def _put(self, node: Any, key: str, value: Any) -> None:
        try:
            super()._put(node, key, value)
        except TypeError:
            raise ValueError("TOML has no null") from None


class _YamlFile(ConfigFile):
    """A YAML file, edited as nodes so that tags, anchors and spellings such as `no` all stay.

    As when a person edits the file, a change at an anchor shows at its aliases too, and a change
    through an alias shows only there.
    """

    def __init__(self, text: str) -> None:
        self._root = _yaml().compose(text) or _yaml().compose("{}")

    def text(self) -> str:
        _yaml().serialize(self._root, output := io.StringIO())
        return output.getvalue()

    def _children(self, node: Any) -> Mapping[str, Any]:
        if isinstance(node, SequenceNode):
            return super()._children(node.value)
        merged: dict[str, Node] = {}
        own = {}
        for key, child in node.value if isinstance(node, MappingNode) else ():
            if str(key.tag).endswith(":merge"):
                for source in child.value if isinstance(child, SequenceNode) else [child]:
                    merged = {**self._children(source), **merged}
            elif isinstance(key, ScalarNode):
                own[key.value] = child
        return merged | own

    def _is_mapping(self, node: Any) -> bool:
        return isinstance(node, MappingNode)

    def _is_null(self, node: Any) -> bool:
        return str(node.tag).endswith(":null")

    def _put(self, node: Any, key: str, value: Any) -> None:
        new = _yaml().compose(yaml_text(value))
        places = self._places_of(self._children(node).get(key))
        for container, index in places if places[:1] == [_place(node, key)] else ():
            _store(container, index, new)
        _store(*_place(node, key, add=True), new)

    def _open(self, node: Any, key: str) -> Any:
        child = self._children(node)[key]
        if self._places_of(child)[0] != _place(node, key):
            child = copy.copy(child)
            child.value, child.anchor = copy.copy(child.value), None
            if isinstance(child, MappingNode):  # Shared keys would be written as aliases.
                child.value = [(copy.copy(name), item) for name, item in child.value]
            _store(*_place(node, key, add=True), child)
        return child

    def _places_of(self, wanted: Node | None) -> list[tuple[Node, int]]:
        """Each container and index that holds the node. The anchor's is first."""
        places, seen = [], set()

        def visit(node: Node) -> None:
            seen.add(node)
            for index, entry in enumerate(() if isinstance(node, ScalarNode) else node.value):
                child = entry[1] if isinstance(node, MappingNode) else entry
                if child is wanted:
                    places.append((node, index))
                if child not in seen:
                    visit(child)

        visit(self._root)
        return places


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.width = 2**30
    return yaml


def _place(node: Node, key: str, *, add: bool = False) -> tuple[Node, int]:
    """Where the container holds the key itself, and not through a merge. The index may be -1."""
    if isinstance(node, SequenceNode):
        return node, int(key)
    found = [index for index, (name, _) in enumerate(node.value) if name.value == key]
    if add and not found:
        node.value.append((_yaml().compose(yaml_text(key)), None))
    return node, found[-1] if found else -1


def _store(container: Node, index: int, child: Node) -> None:
    is_mapping = isinstance(container, MappingNode)
    container.value[index] = (container.value[index][0], child) if is_mapping else child


FORMATS = {".yaml": _YamlFile, ".yml": _YamlFile, ".json": ConfigFile, ".toml": _TomlFile}


def read_config_file(path: Path) -> ConfigFile:
    """Raises ValueError, with a message that follows the file's name."""
    try:
        return FORMATS[path.suffix.lower()](path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from None
    except UnicodeError:
        raise ValueError("is not UTF-8 text") from None
    except (ValueError, YAMLError, TOMLKitError, RecursionError) as error:
        raise ValueError(f"cannot be parsed ({_problem(error)})") from None


def _problem(error: Exception) -> str:
    if mark := getattr(error, "problem_mark", None):
        return f"line {mark.line + 1}: {getattr(error, 'problem', '')}"
    return str(error)


def write_config_file(base: Path, params: Mapping[str, Any], target: Path) -> None:
    try:
        config = read_config_file(base)
        # A parameter goes in after any other that holds the mapping around it.
        for name in sorted(params, key=len):
            config.set(name, params[name])
    except ValueError as error:
        raise ValueError(f"base_config {base}: {error}") from None
    # Each rank writes the same text, and none may read half of it.
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    partial.write_text(config.text(), encoding="utf-8")
    partial.replace(target)
