"""Reads a completion, and tells an answer from a reply that came with status 200 and is none."""

from typing import Any

from pydantic import BaseModel, Field

CUT_OFF_REASONS = ("error", "content_filter", "abort")
"""After these, any text is only what had been written until then."""


class _Part(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | list[_Part] | None = None
    reasoning_content: str | list[_Part] | None = None
    tool_calls: list[dict[str, Any]] | None = None

    def all_reasoning(self) -> str:
        """vLLM sends the same text under both names."""
        parts = self.content if isinstance(self.content, list) else []
        in_parts = "".join(
            _text(part.thinking or part.text)
            for part in parts
            if part.type in ("thinking", "reasoning")
        )
        texts = (_text(self.reasoning), _text(self.reasoning_content), in_parts)
        return "\n".join(text for text in dict.fromkeys(texts) if text.strip())


class _Choice(BaseModel):
    text: str | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    error: Any = None


class _TokenDetails(BaseModel):
    reasoning_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: _TokenDetails | None = None


class Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None

    def result_fields(self) -> dict[str, Any]:
        choice, usage = self.choices[0], self.usage or _Usage()
        message, details = choice.message or _Message(), usage.completion_tokens_details
        text = choice.text or _text(message.content) or message.refusal or ""
        reasoning = message.all_reasoning()
        has_reasoned = bool(reasoning or (details and details.reasoning_tokens))
        error = None
        if choice.finish_reason in CUT_OFF_REASONS or choice.error:
            said = choice.error.get("message") if isinstance(choice.error, dict) else choice.error
            error = cut_off(choice.finish_reason if not choice.error else "error", said)
        elif not message.tool_calls:
            error = _why_no_text(text, choice.finish_reason, has_reasoned)
        outcome = (
            {"error": error, "partial_response": text or None} if error else {"response": text}
        )
        return {
            **outcome,
            "reasoning": reasoning or None,
            "tool_calls": message.tool_calls or None,
            "finish_reason": choice.finish_reason,
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
        }


def cut_off(finish_reason: str | None, said: object = None) -> str:
    return f"the reply ended in {finish_reason}" + (f": {said}" if said else "")


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        spoken = (part for part in content if part.type in ("text", "output_text", "refusal"))
        return "".join(part.text or part.refusal or "" for part in spoken)
    return content or ""


def _why_no_text(text: str, finish_reason: str | None, has_reasoned: bool) -> str | None:
    """None for an answer. A model that stops at once has given one, which is empty."""
    if text.strip() or (not has_reasoned and (text or finish_reason == "stop")):
        return None
    cause = ", since its tokens went on reasoning" if has_reasoned else ""
    if finish_reason == "length":
        return f"the reply has no text{cause}; raise --max-tokens, with another --out"
    return f"the reply has no text{cause} (finish_reason: {finish_reason or 'none'})"
