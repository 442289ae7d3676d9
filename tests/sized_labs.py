"""Labs with models of real sizes, planned without a file."""

from hypothesis import strategies as st
from labs import example

from zerolab.lab.schema import Lab
from zerolab.models.model import Model
from zerolab.plan.planner import plan_lab

RUN = "optimization-run"


def llama(hidden, layers, mlp, kv_heads, vocabulary=32000):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": mlp}
    heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": kv_heads}
    return {"model_type": "llama", "vocab_size": vocabulary, **sizes, **heads}


MODELS = {
    "0.1b": llama(768, 12, 2048, 6),
    "1b": llama(2048, 22, 5632, 4),
    "3b": llama(3072, 28, 8192, 8, 128256),
    "8b": llama(4096, 32, 14336, 8, 128256),
    "13b": llama(5120, 40, 13824, 40),
    "70b": llama(8192, 80, 28672, 8),
}


def planned(lab):
    parsed = Lab.model_validate(lab)
    models = {name: Model("config", None, MODELS[run.model]) for name, run in parsed.runs.items()}
    return plan_lab(parsed, models)


def maybe(*values):
    return st.sampled_from([None] * len(values) + list(values))


@st.composite
def labs(draw):
    lab = example(
        model=draw(st.sampled_from(list(MODELS))),
        workers=draw(maybe(1, 2)),
        global_batch=draw(maybe(48, 240)),
        micro_batch=draw(maybe(1, 2)),
        sequence_length=draw(maybe(300, 2048, 8192)),
        lora=draw(maybe({"rank": 8})),
        gradient_checkpointing=draw(maybe(True, False)),
        nodes=draw(maybe(["gpu-2"])),
        gpus_per_pod=draw(maybe(1)),
        memory_per_worker=draw(maybe("4Gi")),
        precision=draw(maybe("fp32")),
        zero=draw(maybe({"stage": 0}, {"stage": 2}, {"offload": "optimizer"}, {"offload": "nvme"})),
    )
    for name in "gpu-1", "gpu-2":
        pci = [f"0{n}:00" for n in range(draw(st.sampled_from([2, 4])))]
        card = draw(st.sampled_from(["t4", "rtx-3090", "a100-80gb"]))
        lab["nodes"][name] |= {"gpus": {"model": card, "pci": pci}, "scratch": draw(maybe("1Ti"))}
        lab["nodes"][name]["memory"] = draw(maybe("64Gi", "500Gi"))
    return lab | {"quota": draw(maybe({"memory": "64Gi"}, {"gpus": 2})) or {}}
