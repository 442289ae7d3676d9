"""A Jinja chat template as the Go template that Ollama takes, for conversations without tools.

It is rendered with marks for the messages, which shows the text between them. Longer conversations
then prove that this text is always the same.
"""

import json
import re
import time
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_MARK = re.compile(r"zq(\d)z")


class UntranslatableError(Exception):
    """Its message follows "the chat template"."""


@dataclass(frozen=True)
class _Gaps:
    before_user: str
    """At the start, where there is no system prompt."""
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    prompting: str

    def of(self, roles: str) -> list[str]:
        start = [self.before_system, self.after_system] if roles[0] == "s" else [self.before_user]
        return [*start, *[self.before_answer, self.after_answer] * roles.count("a"), self.prompting]


def go_template(source: str, tokenizer_settings: dict[str, Any], start: str) -> str:
    """`start` stands before the prompt of a model that has no template."""
    if not source:
        return _literal(start) + "{{ .Prompt }}"
    tokens = {
        k: v for k, v in tokenizer_settings.items() if k.endswith("_token") and isinstance(v, str)
    }
    found = {r: _between(source, tokens, r) for r in ("u", "su", "uau", "uauau", "suauau")}
    gaps = _Gaps(found["u"][0], *found["su"][:2], *found["uau"][1:])
    if any(between != gaps.of(roles) for roles, between in found.items()):
        raise UntranslatableError("writes a turn differently as the conversation goes on")
    text = {name: _literal(gap) for name, gap in vars(gaps).items()}
    return "".join(
        (
            "{{ if .System }}" + text["before_system"] + "{{ .System }}" + text["after_system"],
            "{{ else }}" + text["before_user"] + "{{ end }}",
            "{{ $answered := false }}{{ range .Messages }}",
            '{{ if eq .Role "user" }}{{ if $answered }}' + text["after_answer"] + "{{ end }}",
            "{{ .Content }}{{ $answered = false }}",
            '{{ else if eq .Role "assistant" }}' + text["before_answer"],
            "{{ .Content }}{{ $answered = true }}{{ end }}{{ end }}",
            "{{ if not $answered }}" + text["prompting"] + "{{ end }}",
        )
    )


def _literal(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _between(source: str, tokens: dict[str, str], roles: str) -> list[str]:
    """The text around the messages of such a conversation, with the prompt for the next answer."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": refuse, "strftime_now": time.strftime}
    # transformers' own tag only marks the answers.
    source = re.sub(r"(\{%-?\s*)(end)?generation", lambda m: f"{m[1]}{m[2] or ''}with", source)
    messages = [{"role": _ROLES[role], "content": f"zq{at}z"} for at, role in enumerate(roles)]
    try:
        text = environment.from_string(source).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise UntranslatableError(f"refuses a plain conversation ({error})") from None
    parts = _MARK.split(text)
    if parts[1::2] != list(map(str, range(len(roles)))):
        raise UntranslatableError("moves or leaves out messages")
    return parts[::2]
