"""Published configs on one node with four RTX 3090s and 256Gi, with LoRA of rank 16."""

import re

import pytest
from labs import edited, example, plan_of, problems_of
from memory_data import DATA, needs_data
from traced import tracing_here

pytestmark = [needs_data, pytest.mark.parametrize("length", [512, 2048])]
RUN = "optimization-run"
# The parameters are those that the model cards and transformers give.
PLANNED = {
    "microsoft__phi-4": 14_659_507_200,
    "Qwen__Qwen3.5-27B": 27_356_728_560,
    "google__gemma-4-26B-A4B": 25_805_933_872,
    "Qwen__Qwen3-VL-8B-Instruct": 8_767_123_696,
    "ours__mistral-small-3": 23_340_272_640,  # this config leaves its head tied
    "openai__gpt-oss-20b": 20_914_757_184,
    "Qwen__Qwen3-32B-FP8": 32_762_123_264,
    "ours__bnb-4bit": 7_615_616_512,
    "ours__gemma-3-1b": 999_885_952,
}
REFUSED = {
    "ours__gptq": "gptq.*made from.*quantization: nf4",
    "ours__awq": "awq.*made from.*quantization: nf4",
    "nvidia__Gemma-4-31B-IT-NVFP4": "NVFP4.*made from.*quantization: nf4",
    "XiaomiMiMo__MiMo-7B-Base": "has no mimo models",
    "deepseek-ai__DeepSeek-R1": "does not fit",
    "moonshotai__Kimi-K2-Instruct": "has no kimi_k2 models",
    "openai__gpt-oss-120b": "does not fit",
    "meta-llama__Llama-4-Scout-17B-16E-Instruct": "does not fit",
}


@pytest.fixture(autouse=True)
def _tracing():
    with tracing_here():
        yield


def lab(name, length, card="rtx-3090"):
    model = str(DATA / f"current-models/{name}.json")
    found = example(model=model, sequence_length=length, lora={"rank": 16})
    del found["nodes"]["gpu-2"]
    gpus = {"model": card, "pci": ["01:00", "02:00", "03:00", "04:00"]}
    return edited(found, {"nodes.gpu-1.gpus": gpus, "nodes.gpu-1.memory": "256Gi"})


def test_every_file_has_an_answer(length):
    assert {file.stem for file in DATA.glob("current-models/*.json")} == {*PLANNED, *REFUSED}


@pytest.mark.parametrize("name", PLANNED)
def test_it_is_planned_by_its_true_size(tmp_path, name, length):
    plan = plan_of(tmp_path, lab(name, length))
    run, shape = plan.runs[RUN], plan.runs[RUN].request.model.shape
    print(name, length, run.choice.best, run.choice.best.uses["gpu"])
    assert (run.memory_checked, run.choice.fits, shape.parameters) == (True, True, PLANNED[name])
    assert run.zero.stage == 3 or shape.parameters < 10**10
    assert ("stay frozen" in str(plan.findings.notes)) == ("A4B" in name or "oss" in name)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_cause(tmp_path, name, length):
    [problem] = problems_of(tmp_path, lab(name, length))
    print(name, problem)
    assert re.search(f"(?s){REFUSED[name]}", str(problem))
    assert "`enabled: false`" in problem.fix


def test_gemma_3_never_gets_fp16_by_default(tmp_path, length):
    run = plan_of(tmp_path, lab("ours__gemma-3-1b", length, "t4")).runs[RUN]
    assert (run.precision, run.choice.fits) == ("fp32", True)
    assert "overflow in fp16" in run.reasons["precision"]
