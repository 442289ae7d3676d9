"""Supplies STACK for a member, whose kubeconfig already says which lab is meant."""

import re
from pathlib import Path

from zerolab.lab.access_file import find_access, in_force
from zerolab.lab.stack import stack_named

_OPTIONS = ("--kubeconfig", "--lab")


def _names_a_lab(word: str) -> bool:
    try:
        is_stack = stack_named(word).file.is_file() or re.match(r"Pulumi\.", Path(word).name)
    except OSError:  # too long for a file's name
        return False
    return bool(is_stack or find_access(word))


def with_lab(arguments: list[str]) -> list[str]:
    if "--here" in arguments:
        return arguments
    for index, argument in enumerate(arguments):
        name, equals, value = argument.partition("=")
        if name in _OPTIONS and (equals or arguments[index + 1 :]):
            value = value if equals else arguments[index + 1]
            return [value, *arguments[:index], *arguments[index + (1 if equals else 2) :]]
    labs = {found.lab for found in in_force()}
    first = next((word for word in arguments if not word.startswith("-")), None)
    # An option's value may come before the stack.
    candidates = [first] if first and arguments[0] == first else arguments
    if len(labs) != 1 or any(map(_names_a_lab, candidates)):
        return arguments
    return [*labs, *arguments]
