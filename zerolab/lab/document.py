"""Reads YAML as Pulumi does, remembering each value's line and spelling.

Pulumi's YAML is not PyYAML's: `2e-5` is a number, `no` and `1:00` are text, and a key given
twice is an error. So PyYAML only finds the structure, and plain values are typed here.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from zerolab.errors import UsageError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000

KeyPath = tuple[str, ...]

_WORDS: dict[str, object] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_OCTAL = re.compile(r"[-+]?0[0-7]{1,20}")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17}|0x[0-9a-fA-F]{1,15}|0o[0-7]{1,20}|0b[01]{1,62})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_DATE = re.compile(r"\d{4}-\d\d?-\d\d?([Tt ]\d\d?:\d\d?:\d\d?\S*)?")


class _Loader(yaml.CBaseLoader):
    def resolve(self, kind: type, value: str, implicit: tuple[bool, bool]) -> str:
        return "plain" if kind is yaml.ScalarNode and implicit[0] else "given"


@dataclass
class Document:
    file: Path
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    faults: list[tuple[KeyPath, str, str]] = field(default_factory=list)
    """Keys given twice and values that YAML changes: the path, the message and the fix."""
    _values_read: int = 0

    def line(self, path: KeyPath) -> int | None:
        """Of the key, or of the nearest one around it that the file has."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path)

    def _convert(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self._values_read += 1
        if self._values_read > MAX_VALUES or depth > MAX_DEPTH:
            raise _too_large(self.file)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(v, (*path, str(i)), depth + 1) for i, v in enumerate(node.value)]
        self.spellings[path] = node.value
        return self._scalar(node.value, path) if node.tag == "plain" else node.value

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        seen: dict[str, int] = {}
        # Merged keys come first, so that the mapping's own replace them.
        for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(
                    f"{self.file}, line {line}: a key must be a name", "remove the braces"
                )
            here = (*path, key.value)
            if key.value in seen:
                message = f"is there twice, on lines {seen[key.value]} and {line}"
                self.faults.append((here, message, "keep one of them"))
            seen[key.value] = self.lines[here] = line
            if key.value != "<<":
                result[key.value] = self._convert(value, here, depth)
                continue
            for source in reversed(
                value.value if isinstance(value, yaml.SequenceNode) else [value]
            ):
                if not isinstance(merged := self._convert(source, path, depth), dict):
                    raise UsageError(
                        f"{self.file}, line {line}: << needs keys", "write <<: *anchor"
                    )
                result |= merged
        return result

    def _scalar(self, text: str, path: KeyPath) -> object:
        if text in _WORDS:
            return _WORDS[text]
        digits = text if text.startswith("_") else text.replace("_", "")
        if _OCTAL.fullmatch(digits):
            if int(digits, 8) != int(digits):
                message = f"YAML reads {text} as the octal number {int(digits, 8)}"
                self.faults.append((path, message, f'write {int(digits)}, or "{text}" for text'))
            return int(digits)
        if _INTEGER.fullmatch(digits):
            return int(digits, 0)
        if _FLOAT.fullmatch(digits):
            return float(digits)
        if _DATE.fullmatch(text):
            message = f"YAML reads {text} as a date, and Pulumi rewrites it as a time"
            self.faults.append((path, message, f'put it in quotes: "{text}"'))
        return text


def _too_large(file: Path) -> UsageError:
    return UsageError(
        f"{file} is too large for a lab file",
        f"the limits are {MAX_BYTES // 2**20} MiB, {MAX_VALUES} values and {MAX_DEPTH} levels",
    )


def read_document(file: Path) -> Document:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _too_large(file)
        depth = 0
        for event in yaml.parse(content, _Loader):  # composing recurses in C, without a limit
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_large(file)
        root = yaml.compose(content, _Loader)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # With escapes, so that a tab or a no-break space can be seen.
        near = content.decode(errors="replace").split("\n")[max(line - 2, 0) : line]
        shown = "".join(f"\n    {text.rstrip()[:120]!r}" for text in near)
        raise UsageError(
            f"{file}, line {line}, is not valid YAML: {error.problem}{shown}",
            "line up its keys with plain spaces, close every bracket, and quote text with `: `",
        ) from None
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not text: {error}", "save it as UTF-8") from None
    document = Document(file)
    if root is not None:
        document.data = document._convert(root, ())
    return document
