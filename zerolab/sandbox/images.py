"""Stand-ins for the images that a real node pulls, under the same names, as one archive."""

import hashlib
import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from zerolab import versions
from zerolab.plan.cluster.runtime import POD_GROUP, POD_USER
from zerolab.sandbox import kubernetes
from zerolab.tools.conda import conda_prefix
from zerolab.tools.process import run

WRAPPERS = Path(__file__).parent / "stand_ins"
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"
# What only a machine needs of the Debian root. The rest is the base layer of every image.
_MACHINE_ONLY = (
    *("./usr/bin/containerd*", "./usr/bin/ctr", "./usr/*bin/runc"),
    *("./usr/lib/systemd", "./usr/lib/*/systemd", "./usr/lib/*/gconv", "./var/*/*", "./dev/*"),
)


@dataclass(frozen=True)
class Image:
    name: str
    files: dict[str, Path] = field(default_factory=dict)
    """Programs or folders, by their path in the image."""
    entrypoint: list[str] | None = None
    user: str = ""
    path: str = _PATH


def kubernetes_images(version: str) -> list[Image]:
    """Those that kubeadm pulls."""
    folder = kubernetes.programs(version)
    pulled = run(folder / "kubeadm", "config", "images", "list", f"--kubernetes-version={version}")
    name = {re.split("[/:]", image)[-2]: image for image in pulled.split()}
    program = conda_prefix(versions.SANDBOX_NODE_PACKAGES) / "bin/coredns"
    coredns = {"/coredns": WRAPPERS / "coredns.sh", "/usr/local/bin/coredns": program}
    return [
        *(Image(name[p], {f"/usr/local/bin/{p}": folder / p}) for p in kubernetes.POD_PROGRAMS),
        Image(name["pause"], {"/pause": WRAPPERS / "pause.sh"}, ["/pause"]),
        Image(name["etcd"], {"/usr/local/bin/etcd": WRAPPERS / "etcd.sh"}),
        Image(name["coredns"], coredns, ["/coredns"]),
    ]


def stand_in_images(
    python: Path, flanneld: Path, kube_router: Path, operators: dict[str, Path]
) -> list[Image]:
    """`python` is a conda prefix, and `operators` has each add-on's program by its image."""
    return [
        *kubernetes_images(versions.SANDBOX_KUBERNETES),
        Image(versions.FLANNEL_IMAGE, {"/opt/bin/flanneld": flanneld}),
        Image(versions.FLANNEL_CNI_IMAGE, {"/flannel": WRAPPERS / "flannel.sh"}),
        Image(versions.KUBE_ROUTER_IMAGE, {"/usr/local/bin/kube-router": kube_router}),
        *(Image(name, {"/manager": file}, user="65532:65532") for name, file in operators.items()),
        # Python keeps the path that it has here, where the environment was installed for it.
        Image(
            versions.RAY_IMAGE,
            {str(python): python},
            user=f"{POD_USER}:{POD_GROUP}",
            path=f"{python}/bin:{_PATH}",
        ),
    ]


def write_archive(target: Path, root: Path, images: list[Image]) -> None:
    """In the format of `docker save`, which `ctr images import` reads."""
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        work = Path(name)
        (archive := work / "archive").mkdir()

        def layer(folder: Path, *options: str) -> str:
            run("tar", "-C", folder, *options, "-cf", work / "layer", ".")
            with (work / "layer").open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
            (work / "layer").replace(archive / digest)
            return digest

        base = layer(root, *(f"--exclude={pattern}" for pattern in _MACHINE_ONLY))
        manifest = []
        for index, image in enumerate(images):
            (content := work / str(index)).mkdir()
            for path, source in image.files.items():
                if source.is_dir():
                    (content / path[1:]).mkdir(parents=True)
                    run("cp", "-a", f"{source}/.", content / path[1:])
                else:
                    run("install", "-D", source, content / path[1:])
            # With the cache under /tmp, this layer's folder would replace the base's writable one.
            for scratch in "tmp", "var/tmp":
                if (content / scratch).is_dir():
                    (content / scratch).chmod(0o1777)
            layers = [base, layer(content, "--mode=a+rX")]
            config = {
                "architecture": "amd64",
                "os": "linux",
                "config": {
                    "Env": [f"PATH={image.path}"],
                    "Entrypoint": image.entrypoint,
                    "User": image.user,
                },
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in layers]},
            }
            (archive / f"{index}.json").write_text(json.dumps(config))
            manifest.append({"Config": f"{index}.json", "RepoTags": [image.name], "Layers": layers})
        (archive / "manifest.json").write_text(json.dumps(manifest))
        run("tar", "-C", archive, "-cf", target, *sorted(file.name for file in archive.iterdir()))
