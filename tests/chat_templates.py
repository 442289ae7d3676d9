"""Chat templates for tests: small ones with the habits of real ones, and the public ones."""

import re
from pathlib import Path

import pytest

PUBLIC = Path(__file__).parents[2] / "shared/data/chat-templates"

_CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} "
    "{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<|eot|>{% endif %}"
_LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}"
    "{% endfor %}"
)


def _template(turn, prompt="<|assistant|>", before=_TOOLS):
    return (
        f"{{{{ bos_token }}}}{before}{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


_KNOWN_ROLE = "{% if m.role != 'developer' %}<|{{ m.role }}|>"
OWN = {
    # Has tools and no reasoning, and drops a role that it does not know.
    "tools": _template(_KNOWN_ROLE + "{{ m.content }}" + _CALLS + "<|eot|>{% endif %}"),
    # Writes reasoning only after the last question.
    "forgets-reasoning": _template(
        "<|{{ m.role }}|>{% if m.role == 'assistant' and loop.index0 > ns.last %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + _CALLS + "<|eot|>",
        before=_LAST_QUESTION + _TOOLS,
    ),
    # Its prompt opens the reasoning, or closes it too, and no turn ever has any.
    "opens-reasoning": _template(
        "<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}" + _CALLS + "<|eot|>",
        "<|assistant|><think>\n{% if not enable_thinking %}</think>{% endif %}",
    ),
    # Puts the system prompt in the last message, and the tools before the last question.
    "moves-context": _template(
        "{% if m.role == 'user' %}{% if loop.index0 == ns.last %}" + _TOOLS + "{% endif %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[REPLY]{{ m.content }}[/REPLY]"
        "{% elif m.tool_calls %}{% if m.tool_calls[0].id | length != 9 %}"
        "{{ raise_exception('an id has 9 characters') }}{% endif %}" + _CALLS + "</s>"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}",
        "",
        _LAST_QUESTION,
    ),
    # Reasoning has tags of its own, and the last answer and a call end with other tokens.
    "channels": _template(
        "<|{{ m.role }}|>{% if loop.last and m.thinking %}<|aside|>{{ m.thinking }}<|back|>"
        "{% endif %}{{ m.content }}" + _CALLS + "{% if m.tool_calls %}<|wait|>"
        "{% elif loop.last and m.role == 'assistant' %}<|done|>{% else %}<|eot|>{% endif %}"
    ),
    "arguments-as-text": _template(
        "<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ '<call>' + c.function.name + ' ' + c.function.arguments + '</call>' }}"
        "{% endfor %}<|eot|>",
        before="",
    ),
    # A turn ends where the next one opens.
    "no-closing": _template("<|{{ m.role }}|>{{ m.content }}" + _CALLS),
}

_CONTROL = re.compile(r"<[|\uff5c][^<>\s{}'\"]+>|<\w+\|>|<\w+_of_turn>|</?think>|\[/?[A-Z_]{4,}\]")


def public_names():
    return sorted(file.stem for file in PUBLIC.glob("*.jinja"))


def template_named(name):
    if name in OWN:
        return OWN[name]
    if not (file := PUBLIC / f"{name}.jinja").exists():
        pytest.skip("the public templates are not beside this checkout")
    return file.read_text("utf-8")


def control_tokens(template):
    roles = ["<|system|>", "<|tool|>"] if "<|{{ m.role }}|>" in template else []
    return sorted({*_CONTROL.findall(template), *roles})
