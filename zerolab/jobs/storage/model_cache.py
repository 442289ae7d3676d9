"""Where a job finds a hub model: in the cache that all share, or in its owner's own.

Members can only read the shared one. Public models get there by a download that the lab makes, and
those that need a token stay with whoever has it.
"""

from pathlib import Path

import httpx

from zerolab.errors import ZerolabError
from zerolab.jobs.storage.files import Files
from zerolab.jobs.storage.transfer import Progress, upload_folder
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.spaces import MODELS
from zerolab.training.contract.records import ModelSource
from zerolab.training.errors import RunError
from zerolab.training.model import download

SHARED_MODELS = f"{SHARED}/{MODELS}"
OWN_MODELS = f"{SHARED}/cache/models"


def model_files(folder: Path) -> list[Path]:
    names = download.needed_files(file.name for file in folder.iterdir() if file.is_file())
    return [folder / name for name in names]


def place_hub_model(files: Files, model: ModelSource, has_token: bool, progress: Progress) -> str:
    """`has_token` says whether the job gets a hub token."""
    from huggingface_hub import hf_hub_url

    if not model.revision:
        raise ZerolabError(
            f"{model.name} is not locked to a revision",
            "run `zerolab plan` where the hub can be reached, then `pulumi up`",
        )
    name = f"{model.name.replace('/', '--')}/{model.revision}"
    shared, own = f"{SHARED_MODELS}/{name}", f"{OWN_MODELS}/{name}"
    if cached := next(filter(files.stat, (shared, own)), None):
        return cached
    url = hf_hub_url(model.name, "config.json", revision=model.revision)
    # If pods can get it, the job fills the cache itself.
    answer = files.ask("reaches", url=url)
    if answer["public"] or (answer["reached"] and has_token):
        return shared if answer["public"] else own
    try:
        sources = model_files(download.download(model))
    except RunError as error:
        why = (
            "have no hub token (see `zerolab secret`)"
            if answer["reached"]
            else "cannot reach the hub"
        )
        raise ZerolabError(f"your pods {why}, and this computer {error}") from None
    is_for_all = files.user == ADMINISTRATOR and not answer["reached"] and _is_public(url)
    upload_folder(files, sources, target := shared if is_for_all else own, model.name, progress)
    return target


def _is_public(url: str) -> bool:
    """Of a model that this computer could download."""
    from huggingface_hub import constants, get_token

    if not get_token():
        return True
    try:
        return not constants.HF_HUB_OFFLINE and httpx.head(url, follow_redirects=True).is_success
    except httpx.HTTPError:
        return False
