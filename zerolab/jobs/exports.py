"""Finds what is to be served: a submission's export, a model's folder, or a model on the hub."""

import json
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.submissions import Ref
from zerolab.lab.fields import name_like
from zerolab.models.hub import ask_hub
from zerolab.models.lock import is_hub_name, model_of_files, with_profile
from zerolab.models.model import Model
from zerolab.plan.spaces import seen_by
from zerolab.training.contract.folder import ADAPTER_FOLDER, CONTRACT_FOLDER, RESULT_FILE
from zerolab.training.contract.formats import read_job
from zerolab.training.contract.jobs import NO_MODEL, Job
from zerolab.training.contract.records import ModelSource
from zerolab.training.contract.results import Result
from zerolab.training.errors import RunError
from zerolab.training.model import download
from zerolab.training.model.adapter_config import CONFIG_FILE

Read = Callable[[str], bytes]
"""A file's content, or nothing if there is none."""

BASE = "base"
_MOST_VLLM_RANK = 512
_NOT_IN_VLLM = {
    "use_dora": "is DoRA",
    "trainable_token_indices": "has trained tokens of its own",
    "modules_to_save": "has whole layers of its own",
}


@dataclass(frozen=True)
class Export:
    name: str
    model: Model
    """As if it were not quantised."""
    model_path: str
    """Empty until a job has fetched `source`."""
    adapter_path: str | None = None
    others: dict[str, str | None] = field(default_factory=dict)
    """As in `Serving`."""
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each one's adapter_config.json, by its name."""
    source: ModelSource = NO_MODEL
    quantization: dict[str, Any] = field(default_factory=dict)
    """The quantization_config of a model that is stored so."""
    is_quantized_for_inference: bool = False

    @property
    def lora_rank(self) -> int:
        return max((config["r"] for config in self.adapters.values()), default=0)

    @property
    def stored_bits(self) -> int | None:
        if not (stored := self.quantization):
            return None
        groups = (group.get("weights") or {} for group in stored.get("config_groups", {}).values())
        named = [stored.get("bits"), stored.get("w_bit"), *(g.get("num_bits") for g in groups)]
        method = f"{stored.get('quant_method')} {stored.get('quant_algo')}".lower()
        return max(filter(None, named), default=4 if "fp4" in method else 8)

    @property
    def not_for_vllm(self) -> tuple[str, str] | None:
        """Why vLLM cannot load it, and the way out."""
        if self.quantization.keys() & {"load_in_4bit", "load_in_8bit"}:
            return "vLLM does not load bitsandbytes' weights", "serve a 16-bit copy of the model"
        for name, config in self.adapters.items():
            found = [why for key, why in _NOT_IN_VLLM.items() if config.get(key)]
            found += [f"has a rank over {_MOST_VLLM_RANK}"] * (config["r"] > _MOST_VLLM_RANK)
            if found:
                why = f"vLLM cannot load the adapter of {name}, which {found[0]}"
                return why, "serve it merged and by itself, from a run with lora.merge: true"
        return None


def find_export(backend: Backend, which: str, others: Sequence[str] = ()) -> Export:
    """`which` is a run, a submission, a model's folder or a hub model.

    With `others`, all are LoRA runs of one base, and that is served beside them.
    """
    read = backend.files.tail
    if not others:
        folder = backend.model_folder(which)
        if "/" in which and is_hub_name(which) and not backend.files.stat(folder or which):
            found = ask_hub(which, None)
            source = ModelSource(name=which, kind="hub", revision=found.revision)
            return replace(_export(which, "", Model("hub", None, found.config)), source=source)
        if folder and not backend.files.stat(folder):
            fix = "correct the path, or copy a folder of this computer there with `zerolab put`"
            raise UsageError(f"there is no folder {folder}", fix)
        if folder:
            export = _export(
                name_like(posixpath.basename(folder)), folder, _read_model(folder, read)
            )
            return replace(export, source=ModelSource(name=folder, kind="folder"))
        ref, run, result = _newest(backend, which)
        if run.export == ADAPTER_FOLDER:
            return _with_adapters([(ref, run)], backend)
        folder = f"{ref.folder}/{result.export}"
        return _export(ref.run, folder, _read_model(folder, read))
    names = dict.fromkeys([which, *(other for other in others if other != BASE)])
    export = _with_adapters([_newest(backend, name)[:2] for name in names], backend)
    if BASE in export.adapters:
        raise UsageError(f"a run named {BASE} would hide the base model", "serve it by itself")
    return replace(export, others={**export.others, BASE: None})


def _newest(backend: Backend, which: str) -> tuple[Ref, Job, Result]:
    """The newest submission that has succeeded. A trial exports nothing."""
    backend.newest(which)  # refuses the name of a sweep
    refs, read = backend.submissions(which), backend.files.tail
    for ref in reversed(list(filter(backend.is_own, refs)) or refs):
        ended = read(f"{ref.folder}/{RESULT_FILE}")
        if not ended or (result := Result.model_validate_json(ended)).status != "succeeded":
            continue
        run = read_job(read(f"{ref.folder}/{CONTRACT_FOLDER}/run.json"))
        assert run.submission
        if not run.submission.trial:
            return ref, run, result
    raise ZerolabError(
        f"no submission of {refs[-1].run} has succeeded, so there is no model to serve",
        "train it to its end first",
    )


def _base_of(ref: Ref, run: Job, viewer: str) -> str:
    assert run.submission
    if not run.inputs.lora:
        raise UsageError(
            f"{ref.run} is no LoRA run, so it cannot share a base", "serve it by itself"
        )
    if run.inputs.model.kind == "config":
        raise ZerolabError(
            f"{ref.run} has adapters for random weights, which were not kept",
            "train it with lora.merge: true, and serve it by itself",
        )
    try:
        path = run.submission.model_path
        return seen_by(viewer, ref.user, path) if path else str(download.download(run.inputs.model))
    except RunError as error:
        raise ZerolabError(f"{ref.run} is an adapter, and zerolab {error}") from None


def _with_adapters(runs: list[tuple[Ref, Job]], backend: Backend) -> Export:
    (first, first_run), *rest = runs
    read = backend.files.tail
    base, folders = (
        _base_of(first, first_run, backend.user),
        {first.run: f"{first.folder}/{ADAPTER_FOLDER}"},
    )
    for ref, run in rest:
        if (own := _base_of(ref, run, backend.user)) != base:
            message = f"{first.run} was trained on {base}, and {ref.run} on {own}"
            raise UsageError(message, "serve each by itself")
        # Two submissions of one run are told apart by the id.
        folders[ref.id if ref.run in folders else ref.run] = f"{ref.folder}/{ADAPTER_FOLDER}"
    configs = {}
    for name, folder in folders.items():
        if not (text := read(f"{folder}/{CONFIG_FILE}")):
            raise ZerolabError(f"{folder} has no {CONFIG_FILE}", "export the run again")
        configs[name] = json.loads(text)
    export = _export(first.run, base, _read_model(base, read))
    own_folder = folders.pop(first.run)
    return replace(export, adapter_path=own_folder, others=dict(folders), adapters=configs)


def _export(name: str, folder: str, model: Model) -> Export:
    config = json.loads(json.dumps(model.config))
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    popped = [part.pop("quantization_config", None) for part in parts]
    stored: dict[str, object] = next(filter(None, popped), {})
    plain = with_profile(folder or name, replace(model, config=config), {}, False)
    for_inference = bool(stored and model.refusal)
    return Export(
        name, plain, folder, quantization=stored, is_quantized_for_inference=for_inference
    )


def _read_model(folder: str, read: Read) -> Model:
    if not (text := read(file := f"{folder}/config.json")):
        if read(f"{folder}/{CONFIG_FILE}"):
            fix = "name its run; if that is another member's, have them share its merged model/"
            raise UsageError(f"{folder} is an adapter without its model", fix)
        raise UsageError(
            f"{folder} has no config.json", "name the folder that save_pretrained wrote"
        )
    return model_of_files(folder, file, text, lambda _: b"")


def model_in(folder: str, read: Read) -> Model:
    return with_profile(f"{folder}/config.json", _read_model(folder, read), {}, False)
