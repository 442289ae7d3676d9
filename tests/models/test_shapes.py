import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from labs import problems_of, write_stack
from memory_data import DATA, LLAMA_7B, decoder, needs_data, rows_of
from traced import built_shape

from zerolab.errors import ZerolabError
from zerolab.models.families import FAMILIES, family_shape
from zerolab.models.lock import resolve_model


def written(folder, config):
    (folder / "m.json").write_text(json.dumps(config))
    return str(folder / "m.json")


def lab_with(model):
    return {"kubeconfig": "k", "runs": {"a": {"model": model, "data": "d.txt"}}}


@needs_data
def test_published_models_have_the_parameters_that_transformers_counted():
    rows = rows_of(DATA / "model-configs/SOURCES.tsv", "\t")
    assert len(rows) >= 14
    for row in rows:
        shape = resolve_model(str(DATA / "model-configs" / row["file"])).shape
        counted = int(row["params_counted_by_transformers_5.27.1"]), int(row["largest_tensor"])
        assert (shape.parameters, shape.largest_tensor) == counted, row["model"]


@st.composite
def configs(draw, family):
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    heads, layers = kv_heads * group, draw(st.integers(1, 4))
    hidden, size, flag = heads * 2 * draw(st.integers(1, 8)), st.integers(3, 99), st.booleans()
    optional = {"vocab_size": size, "tie_word_embeddings": flag}
    if family == "gpt2":
        config = {"model_type": family, "n_embd": hidden, "n_head": heads, "n_layer": layers}
        optional |= {"n_inner": size | st.none(), "n_positions": size}
    else:
        config = decoder(hidden, layers, heads, kv_heads, draw(size), 50, family)
        optional |= {"attention_bias": flag, "mlp_bias": flag, "head_dim": st.sampled_from([2, 10])}
    if family in ("mixtral", "qwen3_moe"):
        key = draw(st.sampled_from(["num_experts", "num_local_experts"]))
        config["num_experts_per_tok"] = 2
        optional |= {key: st.integers(2, 5), "moe_intermediate_size": size}
    if family == "qwen3_moe":
        dense = st.lists(st.integers(0, 3), max_size=2)
        optional |= {"decoder_sparse_step": st.integers(1, 3), "mlp_only_layers": dense}
    return config | draw(st.fixed_dictionaries({}, optional=optional))


def facts(shape):
    sizes = sorted(shape.tensors)
    adapters = shape.lora_width, shape.lora_inputs, set(shape.lora_names)
    return sizes, adapters, shape.idle_parameters, shape.tied, shape.layer_parameters


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(data=st.data())
def test_generated_shapes_have_the_tensors_that_transformers_builds(family, data):
    config = data.draw(configs(family))
    assert facts(family_shape(config)) == facts(built_shape(config))


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_keys_take_the_defaults_of_transformers(family):
    config = {"model_type": family}
    assert facts(family_shape(config)) == facts(built_shape(config))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": -1}, "hidden_size is -1"),
        ({"hidden_size": "4096"}, "hidden_size is '4096'"),
        ({"vocab_size": None}, "vocab_size is None"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_hidden_layers": True}, "num_hidden_layers is True"),
        ({"num_hidden_layers": 10**9}, "from 1 to 10,000"),
        ({"num_key_value_heads": 5}, r"\(32\) is not a multiple of num_key_value_heads \(5\)"),
        ({"head_dim": 15}, "head_dim is 15, and rotary embeddings"),
        ({"pad_token_id": 32000}, r"pad_token_id \(32000\) is not below vocab_size"),
        ({"tie_word_embeddings": "no"}, "not true or false"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, r"more than num_experts \(8\)"),
    ],
)
def test_a_value_that_makes_no_model_is_named(tmp_path, change, words):
    with pytest.raises(ZerolabError, match=words):
        resolve_model(written(tmp_path, LLAMA_7B | change))


def test_such_a_value_is_a_problem_of_its_run(tmp_path):
    [problem] = problems_of(tmp_path, lab_with(written(tmp_path, LLAMA_7B | {"head_dim": 0.5})))
    assert problem.path == "runs.a.model"
    assert "head_dim is 0.5" in problem.message


def test_planning_a_known_family_imports_no_torch(tmp_path):
    file = write_stack(tmp_path, lab_with(written(tmp_path, decoder(64, 2, 4, 4, 128, 100))))
    script = (
        "import sys, zerolab.cli.main; from zerolab.plan.load import load_plan;"
        "from zerolab.lab.stack import find_stack; load_plan(find_stack(sys.argv[1]));"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, file], check=True)
