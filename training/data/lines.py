"""A text file's lines, with a limit on their length and a message for what is not UTF-8."""

import re
from collections.abc import Iterator
from typing import TextIO

from zerolab.training.data.values import BadRowError, Record

Records = Iterator[tuple[str, Record | BadRowError]]
"""Each with its place, such as "line 3". A fault that cannot be read past is the last."""

MAX_LINE_CHARACTERS = 10_000_000
TOO_LONG = f"has over {MAX_LINE_CHARACTERS} characters; split it"

# What UTF-16 has between letters, and what bytes become that are not UTF-8.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class UnreadableError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def check_text(text: str, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        if found[0] == "\0":
            raise UnreadableError(line, "has a NUL, as UTF-16 has; save it as UTF-8, without any")
        raise UnreadableError(line, "is not UTF-8 text; save it as UTF-8")


def lines_of(stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise UnreadableError(number, TOO_LONG)
        check_text(line, number)
        yield line.lstrip("\ufeff")
