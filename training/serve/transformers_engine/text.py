"""From a request to its prompts' tokens, and from an answer's tokens to text."""

from dataclasses import dataclass
from typing import Any

from zerolab.training.serve.protocol import AnyRequest, ChatRequest, RefusalError, unsupported

_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    most: int
    """Tokens of the answer."""
    continues: bool
    """Whether the answer goes on from the prompt's text, and so may start with a space."""


@dataclass(frozen=True)
class Prompter:
    tokenizer: Any
    vocabulary: int
    context: int

    def prompts(self, request: AnyRequest) -> list[Prompt]:
        self._check_tokens("logit_bias", list(request.logit_bias))
        if isinstance(request, ChatRequest):
            most = request.max_completion_tokens or request.max_tokens
            return [self._prompt("messages", self._chat(request), most)]
        encoded = (self._text(p) if isinstance(p, str) else p for p in request.prompt)
        return [self._prompt("prompt", tokens, request.max_tokens) for tokens in encoded]

    def _text(self, text: str) -> list[int]:
        """As in training."""
        start = self.tokenizer.bos_token
        special = not (start and text.startswith(start))
        return list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])

    def _chat(self, request: ChatRequest) -> list[int]:
        messages = request.messages
        if any(message.role == "tool" or message.tool_calls for message in messages):
            raise unsupported("messages", "for tool calls, serve with --engine vllm")
        if not self.tokenizer.chat_template:
            return self._text("\n".join(message.content for message in messages))
        turns = [message.model_dump(exclude_none=True) for message in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, **request.chat_template_kwargs
            )
        except Exception as error:  # a template is a program, and fails as it likes
            message = f"The model's chat template refuses these messages: {error}"
            raise RefusalError(400, message, "invalid_value", "messages") from None
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _prompt(self, param: str, tokens: list[int], most: int | None) -> Prompt:
        if not tokens:
            raise RefusalError(400, "The prompt is empty; send some text.", "invalid_value", param)
        left = self.context - len(tokens)
        if left < (most or 1):
            answer = f" and max_tokens is {most}" if most else ""
            fix = f"set max_tokens to at most {left}" if left > 0 else "shorten the prompt"
            message = (
                f"This server's context is {self.context} tokens, but the prompt has "
                f"{len(tokens)}{answer}; {fix}."
            )
            raise RefusalError(400, message, "context_length_exceeded", param)
        self._check_tokens(param, tokens)
        is_chat = param == "messages"
        usual = left if is_chat else min(left, _COMPLETION_TOKENS)
        return Prompt(tokens, most or usual, not (is_chat and self.tokenizer.chat_template))

    def _check_tokens(self, param: str, tokens: list[int]) -> None:
        """One that the model lacks would end the whole batch."""
        if tokens and max(tokens) >= self.vocabulary:
            message = f"{param} has the token {max(tokens)}; the last is {self.vocabulary - 1}."
            raise RefusalError(400, message, "invalid_value", param)


class Answer:
    """Holds back half a character, and what may turn out to be the start of a stop text."""

    def __init__(self, tokenizer: Any, prompt: Prompt, stops: list[str]) -> None:
        self._tokenizer, self._stops = tokenizer, [stop for stop in stops if stop]
        # A token's text depends on those before it. These never start inside a character, where
        # a byte-fallback tokenizer would give up on all bytes that follow.
        self._lead = prompt.tokens if prompt.continues else []
        self._new: list[int] = []
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._new.append(token)
        if (text := self._unread()) and not text.endswith("\ufffd"):
            self._lead, self._new = self._new, []
            return self._release(text, whole=False)
        return ""

    def rest(self) -> str:
        return "" if self.stopped else self._release(self._unread(), whole=True)

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def _unread(self) -> str:
        before, after = self._decode(self._lead), self._decode(self._lead + self._new)
        # Half a character spoils the bytes before it too, and those have been sent already.
        return after[len(before) :] if after.startswith(before) else self._decode(self._new)

    def _release(self, more: str, whole: bool) -> str:
        text = self._held + more
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        end = len(text) if whole else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
