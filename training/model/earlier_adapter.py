"""`lora.adapter`: an adapter whose training goes on."""

from pathlib import Path
from typing import Any

import deepspeed
import torch
from safetensors.torch import load_file

from zerolab.training.contract.records import Submission
from zerolab.training.contract.settings import Lora
from zerolab.training.errors import RunError
from zerolab.training.model.adapter_config import CONFIG_FILE, WEIGHTS_FILE
from zerolab.training.model.weights import shape_of

_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"


class EarlierAdapter:
    def __init__(self, submission: Submission) -> None:
        import peft

        assert submission.adapter_path
        self._folder = Path(submission.adapter_path)
        self._tensors = load_file(self._folder / WEIGHTS_FILE)
        config = peft.LoraConfig.from_json_file(str(self._folder / CONFIG_FILE))
        tokens = config.get("trainable_token_indices") or []
        self.tokens: list[int] = next(iter(tokens.values())) if isinstance(tokens, dict) else tokens
        """Those whose rows of the embedding and the head it has trained."""

    def settings(self, lora: Lora, model: Any) -> Lora:
        """With the layers that the adapter has."""
        self._require_tokens(model)
        names = [key.partition(".lora_A.")[0] for key in self._tensors if ".lora_A." in key]
        return lora.model_copy(update={"target_modules": [n.removeprefix(_PREFIX) for n in names]})

    def load_into(self, model: Any) -> None:
        """Every rank must call this."""
        import peft

        rows = {key: self._tensors.pop(key) for key in list(self._tensors) if key.endswith(_ROWS)}
        try:
            report: Any = peft.set_peft_model_state_dict(model, self._tensors)
        except RuntimeError as error:
            raise self._mismatch(str(error).splitlines()[1].strip()) from None
        if strays := report.unexpected_keys + [k for k in report.missing_keys if ".lora_" in k]:
            raise self._mismatch(f"only one of them has {strays[0]}")
        for key, saved in rows.items():
            module = model.get_submodule(key.removesuffix(_ROWS))
            places = torch.searchsorted(module.row_ids.cpu(), torch.tensor(self.tokens))
            with torch.no_grad(), deepspeed.zero.GatheredParameters([module.weight]):
                module.row_changes[places] = saved.to(module.weight) - module.weight[self.tokens]

    def _require_tokens(self, model: Any) -> None:
        size = shape_of(model.get_input_embeddings().weight)[0]
        if max(self.tokens, default=0) >= size:
            raise RunError(
                f"lora.adapter: {self._folder} has tokens that the model lacks; set the "
                "chat_template and special_tokens that it was trained with"
            )

    def _mismatch(self, cause: str) -> RunError:
        return RunError(
            f"lora.adapter: {self._folder} does not fit the model ({cause}); "
            "name the model that it was trained on"
        )
