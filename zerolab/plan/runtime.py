"""What pods run: a stock image, a locked environment on each node, and `training/` as files."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from zerolab import versions
from zerolab.training import contract

TRAINING_DIR = Path(contract.__file__).parent
ENVIRONMENT_LOCK = TRAINING_DIR / "environment.lock"
ENVIRONMENT_INSTALLER = TRAINING_DIR / "install-environment.sh"

ENVIRONMENTS_ON_NODE = "/var/lib/zerolab/environments"
ENVIRONMENTS_IN_POD = "/opt/zerolab/environments"
# The Ray image's user and group.
POD_USER = 1000
POD_GROUP = 100


@dataclass(frozen=True)
class Runtime:
    image: str
    environment: str
    """The folder's name on each node. A new lock gets a new one, so running jobs keep theirs."""
    code: str
    """The name of the ConfigMap that holds `training/`."""


def training_code() -> dict[str, str]:
    return {file.name: file.read_text("utf-8") for file in sorted(TRAINING_DIR.glob("*.py"))}


def plan_runtime(image: str | None) -> Runtime:
    image = image or versions.RAY_IMAGE
    # An environment belongs to the Python of one image.
    environment = _digest([image, ENVIRONMENT_LOCK.read_text("utf-8")])
    return Runtime(image, environment, f"training-code-{_digest(training_code())}")


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]
