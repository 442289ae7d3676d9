"""Loads a run's base and its export with plain transformers and PEFT, as their users would."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from zerolab.training.contract.folder import ADAPTER_FOLDER, MODEL_FOLDER, TOKENS_FOLDER
from zerolab.training.contract.jobs import Evaluate
from zerolab.training.contract.spec import TrainContract
from zerolab.training.contract.vocabulary import Vocabulary
from zerolab.training.model import architecture, download
from zerolab.training.model.base_files import base_tensors
from zerolab.training.model.stored_weights import quantization_of
from zerolab.training.patches import private_names
from zerolab.training.patches.offline_imports import import_bitsandbytes

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Models:
    def __init__(self, job: Evaluate, trained: TrainContract) -> None:
        self._trained, self._dtype = trained, _TYPES[job.comparison.precision]
        self._on_gpus = job.accelerator == "gpu"
        self._folder = Path(trained.submission.folder)
        self.export = self._folder / trained.run.export
        self.vocabulary = Vocabulary.read(self._folder / TOKENS_FOLDER)

    def base(self) -> Any:
        """With the adapter that the run went on from, if any."""
        return self._base_with(self._trained.submission.adapter_path)

    def tuned(self) -> Any:
        """After QLoRA, as it was trained: the 16-bit merge may not fit these cards."""
        run = self._trained.run
        if run.export == ADAPTER_FOLDER or (run.quantization and run.model.kind != "config"):
            return self._base_with(str(self._folder / ADAPTER_FOLDER))
        return self._load(self._folder / MODEL_FOLDER)

    def _base_with(self, adapter: str | None) -> Any:
        run = self._trained.run
        model = self._load(download.model_folder(run.model, self._trained.submission))
        if self.vocabulary.added:
            from zerolab.training.model.vocabulary import add_tokens  # imports DeepSpeed

            add_tokens(model, self.vocabulary)
        if not adapter:
            return model
        import peft

        import_bitsandbytes()
        return peft.PeftModel.from_pretrained(model, adapter).get_base_model().eval()

    def _load(self, source: Path) -> Any:
        run, config = self._trained.run, transformers.AutoConfig.from_pretrained(source)
        kind = architecture.model_class(config)
        config = architecture.config_for(kind, config)
        if not source.is_dir():
            torch.manual_seed(run.seed)
            with torch.device("cuda" if self._on_gpus else "cpu"):
                return private_names.from_config(kind, config, self._dtype).eval()
        place = "auto" if self._on_gpus else "cpu"
        options: dict[str, Any] = {"dtype": self._dtype, "device_map": place, "use_kernels": False}
        if run.quantization:
            import_bitsandbytes()
        if quantization_of(json.loads((source / "config.json").read_bytes())).get("load_in_4bit"):
            return kind.from_pretrained(source, **options)
        for part in config, config.get_text_config():  # the weights are widened as they are read
            vars(part).pop("quantization_config", None)
        if run.quantization:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=self._dtype,
            )
        return kind.from_pretrained(None, config=config, state_dict=base_tensors(source), **options)
