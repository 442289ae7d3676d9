"""The values of `report_to`, and the variables that hold the trackers' addresses and keys."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from zerolab.training.contract.values import SEVERAL, Text
from zerolab.training.errors import BadValueError, suggest

MLFLOW, WANDB = "mlflow", "wandb"
MLFLOW_URL = "MLFLOW_TRACKING_URI"
WANDB_KEY = "WANDB_API_KEY"
SECRETS = {
    "mlflow_url": MLFLOW_URL,
    "mlflow_token": "MLFLOW_TRACKING_TOKEN",
    "wandb_api_key": WANDB_KEY,
    "wandb_url": "WANDB_BASE_URL",
}
"""A lab's secrets, and the variables as which a job gets them."""
NEEDED = {MLFLOW: "mlflow_url", WANDB: "wandb_api_key"}


def missing_secret(tracker: str) -> str | None:
    """Of SECRETS, the one without which this process cannot send to it."""
    needed = NEEDED.get(tracker)
    is_offline = tracker == WANDB and os.environ.get("WANDB_MODE") == "offline"
    return None if not needed or is_offline or os.environ.get(SECRETS[needed]) else needed


def _tracker(value: str) -> str:
    if re.match(r"https?://[^/]*@", value):
        raise BadValueError(
            "has a password in its address, which everyone in the lab could read",
            f"write {MLFLOW}, and set {MLFLOW_URL} or the secret zerolab:mlflow_url",
        )
    if re.fullmatch(r"https?://\S+", value):
        return value
    if (name := value.lower()) not in NEEDED:
        fix = suggest(name, [*NEEDED, "an MLflow address like http://HOST:5000"])
        fix = "remove it: every run writes a tensorboard/ folder" if name == "tensorboard" else fix
        raise BadValueError(f"{value} is not a tracker that zerolab sends to", fix)
    return name


def _unless_none(value: object) -> object:
    return [] if str(value).strip().lower() in ("none", "false") else value


Trackers = Annotated[
    list[Annotated[Text, AfterValidator(_tracker)]], SEVERAL, BeforeValidator(_unless_none)
]
