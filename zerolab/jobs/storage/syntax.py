"""Refuses a script that Python cannot read, before it waits in the queue for that answer."""

import ast
import re
import sys
import warnings

from zerolab.errors import ZerolabError

# Python 3.12 reads more than 3.11 does: `type X = ...`, `def f[T]`, and more inside f-strings.
_SINCE_3_12 = re.compile(r"""^\s*(type \w+.*=|(async )?(def|class) \w+\[)|\b[rR]?[fF][rR]?["']""")


def require_syntax(source: bytes, key: str, name: str) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(ast.parse(source), name, "exec", dont_inherit=True)
    except SyntaxError as error:
        if sys.version_info < (3, 12) and _SINCE_3_12.search(error.text or ""):
            return  # the lab's Python may be newer than this one
        line = f", line {error.lineno}" if error.lineno else ""
        raise ZerolabError(f"{key}: {name}{line}: {error.msg}", "correct the script") from None
    except ValueError as error:
        raise ZerolabError(f"{key}: {name}: {error}", "save the script as UTF-8") from None
