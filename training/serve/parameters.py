"""Which parameters of a request each engine honours, beyond those that all do."""

import difflib
from collections.abc import Iterable

_VLLM = {
    *("response_format", "structured_outputs", "logprobs", "repetition_penalty", "min_p"),
    *("ignore_eos", "min_tokens", "stop_token_ids", "bad_words", "skip_special_tokens"),
    *("include_stop_str_in_output", "return_token_ids"),
}
VLLM_CHAT = frozenset(
    {*_VLLM, "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "reasoning_effort"}
    | {"add_generation_prompt", "continue_final_message"}
)
VLLM_COMPLETION = frozenset({*_VLLM, "echo"})

_LABELS = frozenset(("user", "safety_identifier", "metadata"))
# Clients send these by default.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions", "stop_token_ids", "bad_words"), ([],)),
    **dict.fromkeys(("logprobs", "echo", "ignore_eos", "store"), (False,)),
    **dict.fromkeys(("top_logprobs", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("best_of", "repetition_penalty"), (1,)),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "service_tier": ("auto", "default"),
    "modalities": (["text"],),
}
_NEUTRAL_WITHOUT_TOOLS = {"tool_choice": ("none", "auto"), "parallel_tool_calls": (True, False)}
_REPLACED = {
    **{
        f"guided_{kind}": f'structured_outputs: {{"{kind}": ...}}'
        for kind in ("choice", "json", "regex", "grammar")
    },
    "functions": "tools",
    "function_call": "tool_choice",
    "max_new_tokens": "max_tokens",
    "enable_thinking": 'chat_template_kwargs: {"enable_thinking": ...}',
}


def asks_for_nothing(key: str, value: object, has_tools: bool) -> bool:
    if key == "logprobs":  # 0 asks for those of the chosen tokens
        return value is False
    neutral = _NEUTRAL if has_tools else _NEUTRAL | _NEUTRAL_WITHOUT_TOOLS
    return key in _LABELS or value in neutral.get(key, ())


def way_out(key: str, known: Iterable[str]) -> str:
    """For a parameter that no engine has."""
    meant = _REPLACED.get(key) or next(iter(difflib.get_close_matches(key, known, 1, 0.75)), None)
    return f"use {meant}" if meant else "leave it out"
