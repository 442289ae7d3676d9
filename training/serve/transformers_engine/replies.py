"""OpenAI's replies."""

import time
import uuid

from zerolab.training.serve.protocol import ChatRequest, Json, Request


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


class Reply:
    """The whole of one, or its chunks."""

    def __init__(self, request: Request) -> None:
        self._chat, self._streams = isinstance(request, ChatRequest), request.stream
        self._begun: set[int] = set()
        chat = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    def choice(self, index: int, text: str, finish_reason: str | None) -> Json:
        content: Json = {"text": text}
        if self._chat:
            role = {} if index in self._begun else {"role": "assistant"}
            content = {"delta" if self._streams else "message": {**role, "content": text}}
            self._begun.add(index)
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def body(self, choices: list[Json], counts: Json | None = None) -> Json:
        return {**self._head, "choices": choices, "usage": counts}
