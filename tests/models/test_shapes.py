import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from labs import plan_of, problems_of, write_stack
from memory_data import DATA, LLAMA_7B, decoder, needs_data, rows_of

from zerolab.errors import ZerolabError
from zerolab.lab.cards import CARDS, card_name
from zerolab.lab.stack import find_stack
from zerolab.lab.units import GIB
from zerolab.models.counting import count_shape
from zerolab.models.families import FAMILIES, family_shape
from zerolab.models.lock import resolve_model, resolve_models

NEOX = decoder(64, 3, 4, 4, 256, 100, "gpt_neox")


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
    return sizes, shape.lora_width, shape.idle_parameters, shape.tied, shape.layer_parameters


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@given(data=st.data())
def test_generated_shapes_have_the_tensors_that_transformers_builds(family, data):
    config = data.draw(configs(family))
    assert facts(family_shape(config)) == facts(count_shape(config))


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_keys_take_the_defaults_of_transformers(family):
    config = {"model_type": family}
    assert facts(family_shape(config)) == facts(count_shape(config))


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


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "has no own models"),
        ({"model_type": ["llama"]}, "has no ['llama'] models"),
        ({"model_type": "t5"}, "cannot build this t5 as a language model"),
        (LLAMA_7B | {"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_a_model_without_a_shape_says_why(tmp_path, config, words):
    model = resolve_model(written(tmp_path, config))
    assert model.shape is None
    assert words in model.why_no_shape


def test_another_architecture_is_counted_once_and_then_locked(tmp_path, monkeypatch):
    lab = lab_with(written(tmp_path, NEOX))
    parsed = plan_of(tmp_path, lab).lab
    stack = find_stack(str(tmp_path / "stacks/Pulumi.lab.yaml"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "not installed" in resolve_model(str(tmp_path / "m.json")).why_no_shape

    shape = resolve_models(parsed, stack)[0]["a"].shape
    layer = 4 * 64 + (64 * 192 + 192) + (64 * 64 + 64) + (64 * 256 + 256) + (256 * 64 + 64)
    assert shape.parameters == 2 * 100 * 64 + 3 * layer + 2 * 64
    assert json.loads(stack.lock_file.read_text())["format_version"] == 1


def test_planning_a_known_family_imports_no_torch(tmp_path):
    file = write_stack(tmp_path, lab_with(written(tmp_path, decoder(64, 2, 4, 4, 128, 100))))
    script = (
        "import sys, zerolab.cli.main; from zerolab.plan.load import load_plan;"
        "from zerolab.lab.stack import find_stack; load_plan(find_stack(sys.argv[1]));"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, file], check=True)


def test_a_card_has_a_little_less_memory_than_its_name_says():
    named = {name: int(name[-4:-2]) for name in CARDS if name.endswith("gb")}
    assert len(named) > 4
    assert all(0.95 < CARDS[name].memory_bytes / GIB / size < 1 for name, size in named.items())
    assert card_name("RTX 4060 Ti 16GB") != card_name("NVIDIA GeForce RTX 4060 Ti")
