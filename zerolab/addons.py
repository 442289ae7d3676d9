"""The operators that a lab gets, each described once.

The stack deploys them, `tools install` fetches their CRDs, the sandbox builds their images, and
`verify` checks that they run. Their manifests are in components/addons/.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from zerolab import versions
from zerolab.cache import cached, check_sha256, download
from zerolab.errors import ZerolabError


@dataclass(frozen=True)
class AddOn:
    project: str
    version: str
    deployment: str
    """In the system namespace. The add-on is ready when this has a ready replica."""
    image: str
    source_url: str
    """The folder of its Go module, as raw files."""
    module: str
    """For where `source_url` cannot be reached, and for the sandbox's image."""
    crd_folder: str
    crd_checksums: dict[str, str]

    @property
    def crd_cache_name(self) -> str:
        return f"{self.project}-crds-{self.version}"

    def crd_files(self) -> list[Path]:
        """From the folder in ZEROLAB_CRD_DIR, or downloaded once. Each is checked."""
        url = f"{self.source_url}/{self.crd_folder}"

        def fetch(folder: Path) -> None:
            for name, sha256 in self.crd_checksums.items():
                download(f"{url}/{name}", folder / name)
                check_sha256(folder / name, sha256)

        override = os.environ.get("ZEROLAB_CRD_DIR")
        folder = Path(override) if override else cached(self.crd_cache_name, fetch)
        for name, sha256 in self.crd_checksums.items():
            if not (folder / name).is_file():
                raise ZerolabError(f"{folder} has no {name}", f"copy it from {url}")
            check_sha256(folder / name, sha256)
        return [folder / name for name in self.crd_checksums]


_GITHUB = "https://raw.githubusercontent.com"

KUBERAY = AddOn(
    project="kuberay",
    version=versions.KUBERAY,
    deployment="kuberay-operator",
    image=f"quay.io/kuberay/operator:v{versions.KUBERAY}",
    source_url=f"{_GITHUB}/ray-project/kuberay/v{versions.KUBERAY}/ray-operator",
    module=f"github.com/ray-project/kuberay/ray-operator@v{versions.KUBERAY}",
    crd_folder="config/crd/bases",
    crd_checksums=versions.KUBERAY_CRD_SHA256,
)
KUEUE = AddOn(
    project="kueue",
    version=versions.KUEUE,
    deployment="kueue",
    image=f"registry.k8s.io/kueue/kueue:v{versions.KUEUE}",
    source_url=f"{_GITHUB}/kubernetes-sigs/kueue/v{versions.KUEUE}",
    module=f"sigs.k8s.io/kueue@v{versions.KUEUE}",
    crd_folder="config/components/crd/bases",
    crd_checksums=versions.KUEUE_CRD_SHA256,
)
ADD_ONS = {addon.project: addon for addon in (KUBERAY, KUEUE)}
