"""Chooses vLLM's parsers for tool calls and reasoning.

The choice goes by the chat template and not by the architecture, since a model writes what the
template of its training wrote.
"""

from dataclasses import dataclass

from zerolab.training.serve.served_model import ServedModel

# The first parser whose marks are all in the template.
_TOOL_PARSERS = (
    ("openai", "<|channel|>"),
    ("gemma4", "<|tool_call>"),
    ("qwen3_coder", "<tool_call>", "<function="),
    ("glm45", "<tool_call>", "<arg_key>"),
    ("hermes", "<tool_call>"),
    ("mistral", "[TOOL_CALLS]"),
    ("deepseek_v3", "<｜tool▁calls▁begin｜>", "```json"),  # noqa: RUF001
    ("deepseek_v31", "<｜tool▁calls▁begin｜>"),  # noqa: RUF001
    ("lfm2", "<|tool_list_start|>"),
    ("llama4_pythonic", "<|header_start|>"),
    ("llama3_json", "<|start_header_id|>", "ipython"),
)
_REASONING_PARSERS = (
    ("openai_gptoss", "<|channel|>"),
    ("gemma4", "<|channel>"),
    ("mistral", "[THINK]"),
)
_QUESTION = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Parsers:
    tools: str | None
    reasoning: str | None
    thinks: bool | None
    """The template's default for `enable_thinking`, which vLLM takes to be true unless told."""


def parsers_for(model: ServedModel) -> Parsers:
    def first(table: tuple[tuple[str, ...], ...]) -> str | None:
        return next(
            (name for name, *marks in table if all(m in model.template for m in marks)), None
        )

    # A template that never shows the tools to the model cannot have them called.
    tools = first(_TOOL_PARSERS) if model.reads("tools") else None
    if "</think>" not in model.template:
        return Parsers(tools, first(_REASONING_PARSERS), None)
    prompt = model.tokenizer.apply_chat_template(
        _QUESTION, tokenize=False, add_generation_prompt=True
    ).rstrip()
    # These parsers take all text before </think> for reasoning. So a model whose template only
    # strips that from earlier turns must have none, or its answers would have no content.
    if model.reads("enable_thinking"):
        name = "glm45" if tools == "glm45" else "qwen3"
        return Parsers(tools, name, not prompt.endswith("</think>"))
    return Parsers(tools, "deepseek_r1" if prompt.endswith("<think>") else None, None)
