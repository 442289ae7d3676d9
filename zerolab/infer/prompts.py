"""Reads prompts, all of them before any is sent."""

import itertools
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerolab.errors import UsageError
from zerolab.training.contract.spec import JSON_LINES_SUFFIXES
from zerolab.training.data.columns import plain_name
from zerolab.training.data.lines import Records
from zerolab.training.data.readers import TABLE_SUFFIXES, read_records
from zerolab.training.data.tables import Columns
from zerolab.training.data.values import BadRowError, Record, is_filled, parsed, shown

MAX_PROMPTS = 1_000_000
MAX_FILE_BYTES = 2**28
_FAULTS_SHOWN = 5
_KEYS = ("prompt", "messages", "system")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_WITH_KEYS = (*TABLE_SUFFIXES, *JSON_LINES_SUFFIXES)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    place: str
    row: Record
    """As it was given, with any keys of the user's own."""
    messages: list[Record]


def read_prompts(source: Path | Iterable[str | Record]) -> list[Prompt]:
    name = str(source) if isinstance(source, Path) else "the prompts"
    records = _of_file(source) if isinstance(source, Path) else _of_items(source)
    prompts, faults = [], []
    for place, record in itertools.islice(records, MAX_PROMPTS + 1):
        try:
            if isinstance(record, BadRowError):
                raise record
            prompts.append(Prompt(place, record, _messages(record)))
        except BadRowError as error:
            faults.append(f"{name}, {place}, {error}".replace('{"text"', '{"prompt"'))
            if len(faults) == _FAULTS_SHOWN:
                break
    if faults:
        raise UsageError("\n".join(faults), "nothing was sent")
    if not prompts:
        raise UsageError(f"{name} has no prompts", "write one on each line")
    if len(prompts) > MAX_PROMPTS:
        raise UsageError(f"{name} has over {MAX_PROMPTS:,} prompts", "split it")
    return prompts


def _of_file(file: Path) -> Records:
    if (size := file.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(f"{file} has {size:,} bytes; the most is {MAX_FILE_BYTES:,}", "split it")
    has_keys = file.suffix.lower() in _WITH_KEYS
    columns = Columns(
        lambda names: not {"prompt", "messages"}.isdisjoint(_columns_in(names)),
        lambda names: _columns_in(names).values(),
        'name the columns "prompt" and, if wanted, "system"',
    )

    def note(place: str, what: str) -> None:
        log.warning("Note: %s, %s, is %s.", file, place, what)

    for place, record in read_records(file, columns, note):
        if has_keys or isinstance(record, BadRowError):
            yield place, record
        else:
            yield place, {"prompt": record["text"]}


def _columns_in(names: Iterable[str]) -> dict[str, str]:
    """For each of the keys that are sent, its name in the row."""
    found: dict[str, str] = {}
    for name in names:
        if (key := plain_name(name)) in found:
            raise BadRowError(f'has two columns "{key}"; rename one')
        if key in _KEYS:
            found[key] = name
    return found


def _of_items(items: Iterable[str | Record]) -> Records:
    for index, item in enumerate(items):
        yield f"item {index}", item if isinstance(item, dict) else {"prompt": item}


def _require_json(record: Record) -> None:
    """Python reads and writes NaN, but an endpoint and the readers of the results do not."""
    try:
        json.dumps(record, ensure_ascii=False, allow_nan=False).encode()
    except (UnicodeEncodeError, TypeError) as error:
        raise BadRowError(f"cannot be written as JSON ({error}); correct it") from None
    except ValueError:
        key = next(key for key, value in record.items() if not _is_finite(value))
        raise BadRowError(
            f"has NaN or an infinite number in {shown(key)}, which JSON does not allow; "
            "write null, or put it in quotes"
        ) from None


def _is_finite(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True


def _messages(record: Record) -> list[Record]:
    _require_json(record)
    names = _columns_in(record)
    prompt, messages, system = (record[names[key]] if key in names else None for key in _KEYS)
    if isinstance(messages, str):  # a table's cell
        messages = (
            parsed(messages, 'its "messages"') if messages.lstrip().startswith("[") else messages
        )
        messages = messages if is_filled(messages) else None
        _require_json({names["messages"]: messages})
    if prompt is None and messages is None:
        if empty := [key for key in ("prompt", "messages") if key in names]:
            raise BadRowError(f'has an empty "{empty[0]}"; fill it in, or remove the row')
        keys = [str(key)[:40] for key in list(record)[:12]]
        raise BadRowError(f'has the keys {keys}, but no "prompt" or "messages"; rename one')
    if not isinstance(system, str | None):
        raise BadRowError('has a "system" that is not text; put it in quotes')
    first = [{"role": "system", "content": system}] if system else []
    if messages is not None:  # as in chat data sets, whose `prompt` repeats the first question
        return first + _conversation(messages)
    if not isinstance(prompt, str):
        raise BadRowError('has a "prompt" that is not text; put it in quotes, or use "messages"')
    if not prompt.strip():
        raise BadRowError('has an empty "prompt"; fill it in, or remove the row')
    return [*first, {"role": "user", "content": prompt}]


def _conversation(messages: Any) -> list[Record]:
    """Without a last answer, which in a held-out row is the one to compare with."""
    is_list = isinstance(messages, list)
    if not (is_list and all(isinstance(m, dict) and "role" in m for m in messages)):
        raise BadRowError('needs "messages" like [{"role": "user", "content": "..."}]')
    messages = [{**message, "role": plain_name(message["role"])} for message in messages]
    if unknown := [message["role"] for message in messages if message["role"] not in _ROLES]:
        raise BadRowError(f"has {shown(unknown[0])} as a role; use system, user, assistant or tool")
    asked = messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages
    if not asked:
        raise BadRowError('has no question in its "messages"; add one, or remove the row')
    return list(asked)
