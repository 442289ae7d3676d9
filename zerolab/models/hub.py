"""What the Hugging Face hub says of a model."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from zerolab.errors import UnreachableError, ZerolabError
from zerolab.models.tokenizer import TOKENIZER_FILES, Tokenizer, beside, read_tokenizer

_TIMEOUT_S = 10


class HubModel(BaseModel):
    revision: str
    config: dict[str, Any]
    tokenizer: Tokenizer | None = None


def ask_hub(name: str, asked: str | None) -> HubModel:
    import huggingface_hub as hub  # slow to import, and not needed once the model is locked

    with _explained(name, asked):
        url = hub.hf_hub_url(name, "config.json", revision=asked)
        revision = hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S).commit_hash or ""
        file = Path(hub.hf_hub_download(name, "config.json", revision=revision))
        found = HubModel(revision=revision, config=json.loads(file.read_bytes()))
    # The run itself looks at its tokenizer before it loads a weight, so a plan can do without.
    with contextlib.suppress(UnreachableError), _explained(name, asked):
        hub.snapshot_download(name, revision=revision, allow_patterns=list(TOKENIZER_FILES))
        found.tokenizer = read_tokenizer(beside(file))
    return found


@contextlib.contextmanager
def _explained(name: str, asked: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ZerolabError:
        raise
    except errors.GatedRepoError:
        raise ZerolabError(
            f"{name} is gated on the Hugging Face hub",
            "accept its terms there and set HF_TOKEN; pods get theirs from `zerolab secret`, or "
            "the administrator's from `pulumi config set --secret zerolab:hf_token`",
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ZerolabError(
            f"{name} is neither a model on the Hugging Face hub nor a folder here",
            "check the name, or set HF_TOKEN if the model is private",
        ) from None
    except errors.RevisionNotFoundError:
        raise ZerolabError(
            f"{name} has no revision {asked}", "use a branch, a tag or a full commit id"
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise ZerolabError(
            f"{name} has no config.json", "use a model in the format of transformers"
        ) from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        reason = (
            str(error).strip().partition("\n")[0].removesuffix(": None.") or type(error).__name__
        )
        raise UnreachableError(f"the hub did not give it ({reason})") from None
