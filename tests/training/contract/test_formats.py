"""The files in `released/` are what release 0.1.0 wrote for each kind of job."""

import json
from pathlib import Path

import pytest

from zerolab.training.contract.formats import read_job
from zerolab.training.contract.jobs import Script, Serve, Shell, Train
from zerolab.training.errors import RunError

RELEASED = Path(__file__).with_name("released")
KINDS = {"train": Train, "script": Script, "serve": Serve, "shell": Shell}
# Each with the value at which it does what the release did.
ADDED_SINCE = {
    "method": "sft",
    "long_rows": "cut",
    "columns": {},
    "chat_template": None,
    "special_tokens": [],
    "maps_tensors": False,
    "checkpointed_layers": None,
    "fallbacks": [],
    "beta": 0.1,
    "undesirable_weight": 1.0,
    "quantization": None,
    "optimizer": "adamw",
    "warmup_ratio": None,
    "keep_best": False,
    "early_stopping": None,
    "report_to": [],
    "sweep": None,
    "image": None,
}


@pytest.mark.parametrize("name", KINDS)
def test_a_released_job_opens_as_its_kind_with_every_value_that_it_uses(name):
    text = (RELEASED / f"{name}.json").read_bytes()
    old, job = ADDED_SINCE | json.loads(text), read_job(text)
    assert type(job) is KINDS[name]
    new = job.model_dump(mode="json", exclude={"format_version", "kind"})
    for key in "chat_template", "resumes_step", "adapter_path":
        assert new["submission"].pop(key) is None
    for key in ("rslora", "dora", "adapter") if new.get("lora") else ():
        assert not new["lora"].pop(key)
    if name == "serve":  # its `model` was a placeholder
        assert not new.pop("model")["name"] and new["serving"]["engine"] == "transformers"
        new["serving"] = {key: new["serving"][key] for key in old["serving"]}
    if name == "shell":
        assert [new.pop(key) for key in ("notebook", "idle_s", "stays")] == [False, None, False]
    assert new == {key: old["script" if key == "code" else key] for key in new}
    assert read_job(job.model_dump_json().encode()) == job


def test_a_training_run_loses_no_key():
    old = json.loads((RELEASED / "train.json").read_bytes())
    assert old.keys() - Train.model_fields.keys() == {"script", "serving"}


@pytest.mark.parametrize("text", [b'{"format_version": 3}', b"{}", b"[]"])
def test_another_format_is_refused(text):
    with pytest.raises(RunError, match="reads 1 and 2"):
        read_job(text)
