"""What `export --format ollama` writes or refuses. tests/training_slow has it against Ollama."""

import json

import pytest
from chat_templates import OWN, PUBLIC
from data_files import CHATML, write_tokenizer
from transformers import AutoConfig, GenerationConfig

from zerolab.errors import ZerolabError
from zerolab.publish.go_template import UntranslatableError, go_template
from zerolab.publish.ollama import files_for


def files(folder, family="llama", template=CHATML, **config):
    write_tokenizer(folder, template)
    architectures = [f"{family.capitalize()}ForCausalLM"]
    AutoConfig.for_model(family, architectures=architectures, **config).save_pretrained(folder)
    GenerationConfig(eos_token_id=[257, 258]).save_pretrained(folder)
    return files_for(lambda name: f.read_bytes() if (f := folder / name).exists() else b"", 512)


def test_it_has_the_stop_tokens_and_the_keys_that_ollama_reads(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    written = files(tmp_path, rope_parameters=rope)
    assert 'PARAMETER stop """</s>"""\nPARAMETER stop """<|eot|>"""\n' in written["Modelfile"]
    assert '{{ "<|eot|>\\n<|assistant|>\\n" }}' in written["Modelfile"]
    config = json.loads(written["config.json"])
    assert (config["rope_theta"], config["rope_scaling"]["type"]) == (5e5, "linear")


def test_without_a_template_the_prompt_follows_the_start_token(tmp_path):
    assert 'TEMPLATE """{{ "<s>" }}{{ .Prompt }}"""' in files(tmp_path, template=None)["Modelfile"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"family": "qwen3"}, "it is a Qwen3ForCausalLM"),
        ({"attention_bias": True}, "ignore its attention_bias"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "scaling, dynamic"),
        ({"template": OWN["moves-context"]}, "its chat template"),
    ],
)
def test_what_ollama_would_get_wrong_is_refused(tmp_path, keys, words):
    with pytest.raises(ZerolabError, match=f"cannot export this model for Ollama: .*{words}"):
        files(tmp_path, **keys)


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public templates")
def test_public_templates_are_translated_unless_they_move_a_message():
    def translated(name):
        return go_template((PUBLIC / f"{name}.jinja").read_text(), {"eos_token": "</s>"}, "")

    assert "You are Qwen" in translated("qwen2_5") and "<|eot_id|>" in translated("llama3_2")
    with pytest.raises(UntranslatableError, match="moves"):
        translated("mistralai-Mistral-Nemo-Instruct-2407")
