"""Turns a client's request into vLLM's, so that both engines follow the same rules."""

import secrets

from zerolab.training.serve.protocol import AnyRequest, ChatRequest, Json, unsupported
from zerolab.training.serve.served_model import ServedModel
from zerolab.training.serve.vllm_engine.parsers import Parsers

# A model without a template continues the messages' texts.
_JOINED = "{{ messages | map(attribute='content') | join('\\n') }}"
_OF_THE_GATE = {"priority", "prompt_cache_key"}


def for_vllm(request: AnyRequest, model: ServedModel, parsers: Parsers) -> Json:
    """`parsers` are those of the server that suit this model."""
    body = request.model_dump(exclude=_OF_THE_GATE, exclude_none=True)
    body["logit_bias"] = {str(token): bias for token, bias in request.logit_bias.items()} or None
    body["stop"] = list(filter(None, request.stop))
    # Unless a client asks for sharing, or a request's speed would tell what others have sent.
    body["cache_salt"] = secrets.token_hex(16)
    if request.prompt_cache_key:
        body["cache_salt"] = request.prompt_cache_key.encode().hex()
    if request.top_p == 0:
        body |= {"top_p": 1, "top_k": 1}
    if request.seed is not None:
        body["seed"] = request.seed % 2**62
    if not request.stream:
        del body["stream_options"]
    # vLLM knows only the base's.
    if not body.get("ignore_eos") and isinstance(asked := body.get("stop_token_ids", []), list):
        body["stop_token_ids"] = [*asked, *model.stop_tokens]
    if isinstance(request, ChatRequest):
        return body | _chat(request, model, parsers)
    for name in ("structured_outputs", "response_format") if parsers.reasoning else ():
        if body.get(name) not in (None, {"type": "text"}):
            why = "vLLM would apply it only after the model's reasoning, and a completion has none"
            raise unsupported(name, f"{why}; use chat, or serve with --reasoning-parser none")
    start = model.tokenizer.bos_token
    has_start = start and all(isinstance(p, str) and p.startswith(start) for p in request.prompt)
    return body | {"add_special_tokens": not has_start}


def _chat(request: ChatRequest, model: ServedModel, parsers: Parsers) -> Json:
    extras = request.model_extra or {}
    if "tools" in extras and not parsers.tools:
        why = f"the chat template of {request.model} writes none in a form that zerolab knows"
        raise unsupported("tools", f"{why}; name vLLM's parser for it with --tool-parser")
    if "reasoning_effort" in extras and not model.reads("reasoning_effort"):
        raise unsupported("reasoning_effort", f"{request.model} has no such setting; leave it out")
    thinking = {} if parsers.thinks is None else {"enable_thinking": parsers.thinks}
    # As they were written, like those in training. vLLM would reorder keys, and add null ones.
    tools = {"tools": extras["tools"]} if extras.get("tools") else {}
    changes: Json = {"chat_template_kwargs": thinking | request.chat_template_kwargs | tools}
    if not model.template:
        return changes | {"chat_template": _JOINED, "add_special_tokens": True}
    # vLLM would take the base's.
    return changes | ({"chat_template": model.template} if model.adapter else {})
