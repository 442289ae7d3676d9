"""vLLM's parsers, for templates that others wrote."""

import pytest
from labs import ROOT
from recited import byte_fallback_tokenizer

from zerolab.training.data import chatml
from zerolab.training.serve.served_model import ServedModel
from zerolab.training.serve.vllm_engine.parsers import Parsers, parsers_for

TEMPLATES = ROOT.parent / "shared/data/chat-templates"


def parsers(template):
    tokenizer = byte_fallback_tokenizer()
    tokenizer.chat_template = template
    return parsers_for(ServedModel(tokenizer, [], None))


def test_our_own_template_and_none():
    assert parsers(chatml.TEMPLATE.text) == Parsers("hermes", None, None)
    assert parsers(None) == Parsers(None, None, None)


def test_a_template_that_only_strips_old_reasoning_gets_no_parser_for_it():
    assert parsers("{{ messages[0].content.split('</think>')[-1] }}").reasoning is None


@pytest.mark.skipif(not TEMPLATES.exists(), reason="the public templates are absent")
@pytest.mark.parametrize(
    ("name", "tools", "reasoning", "thinks"),
    [
        ("qwen2_5", "hermes", None, None),
        ("qwen3", "hermes", "qwen3", True),
        ("qwen3_vl", "hermes", None, None),
        ("qwen3_5_think", "qwen3_coder", "qwen3", True),
        ("qwen3_5_nothink", "qwen3_coder", "qwen3", False),
        ("glm4moe", "glm45", "glm45", True),
        ("gptoss", "openai", "openai_gptoss", None),
        ("google-gemma-4-31B-it", "gemma4", "gemma4", None),
        ("llama3_1", "llama3_json", None, None),
        ("llama3_2", "llama3_json", None, None),
        ("lfm2", "lfm2", None, None),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral", None, None),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral", None, None),
        ("HuggingFaceTB-SmolLM3-3B", None, "qwen3", True),
        ("deepseekv3", None, "deepseek_r1", None),
        ("gemma3", None, None, None),
        ("phi3_5", None, None, None),
    ],
)
def test_public_templates(name, tools, reasoning, thinks):
    assert parsers((TEMPLATES / f"{name}.jinja").read_text()) == Parsers(tools, reasoning, thinks)
