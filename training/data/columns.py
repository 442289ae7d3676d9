"""Which of a row's columns stands for which of zerolab's keys."""

import functools
from collections.abc import Iterable, Mapping

from zerolab.training.contract.data_settings import ROW_KEYS
from zerolab.training.data.values import BadRowError, Record

_ANSWERS = ("output", "completion", "response", "answer")
# What public data sets call our keys.
_USUAL_NAMES = {
    "conversations": ("conversation",),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "reasoning": ("reasoning_content", "thinking"),
}


def plain_name(name: object) -> str:
    return str(name).strip().lower()


class ColumnNames:
    def __init__(self, mapping: Mapping[str, str | None] | None = None) -> None:
        """`mapping` is the run's `columns`."""
        pairs = (mapping or {}).items()
        self.mapped = {ours: plain_name(theirs) for ours, theirs in pairs if theirs}
        self._ignored = {plain_name(ours) for ours, theirs in pairs if not theirs}
        if (
            self.mapped.get("chosen") != "chosen" and "chosen" in self.mapped.values()
        ):  # which says what is to be learned
            self._ignored.add("rejected")
        self._cached = functools.lru_cache(64)(self._resolve)

    def of(self, names: Iterable[str]) -> dict[str, str]:
        """For each of our keys that these columns have, the column's name."""
        return self._cached(tuple(names))

    def renamed(self, record: Record) -> Record:
        return {ours: record[theirs] for ours, theirs in self.of(record).items()}

    def _resolve(self, names: tuple[str, ...]) -> dict[str, str]:
        plain = [plain_name(name) for name in names]
        found = {ours: theirs for ours, theirs in self.mapped.items() if theirs in plain}
        free = set(plain) - set(found.values()) - self._ignored
        found |= {key: key for key in ROW_KEYS if key in free and key not in found}

        def take(key: str, usual: Iterable[str]) -> None:
            present = [name for name in usual if name in free]
            if key in found or not present:
                return
            if present[1:]:
                raise BadRowError(
                    f'has both "{present[0]}" and "{present[1]}"; say which is meant, with '
                    f"columns: {{{key}: {present[0]}}}"
                )
            found.pop(present[0], None)
            found[key] = present[0]

        for key, usual in _USUAL_NAMES.items():
            take(key, usual)
        if "chosen" in found and not found.keys() & {"instruction", "messages", "conversations"}:
            take("prompt", ["question", "input"])
        if "output" in found and not found.keys() & {"instruction", "prompt"}:
            take("prompt", ["input"])
        if "prompt" in found and "instruction" in found and "completion" not in found:
            take("output", _ANSWERS)
        elif "prompt" in found or "instruction" not in found:
            self._move(found, "output", "completion")
            take("completion", _ANSWERS)
        else:
            self._move(found, "completion", "output")
            take("output", _ANSWERS)
        if twice := sorted(name for name in found.values() if plain.count(name) > 1):
            raise BadRowError(f'has two columns "{twice[0]}"; rename one')
        return {ours: names[plain.index(theirs)] for ours, theirs in found.items()}

    def _move(self, found: dict[str, str], source: str, target: str) -> None:
        """An answer that is mapped to the other format's key is still the answer."""
        if found.get(source, source) != source and target not in self.mapped:
            found[target] = found.pop(source)
