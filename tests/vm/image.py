"""The disk, kernel and SSH key of the emulated guests. As a program, builds them."""

from pathlib import Path

from zerolab.cache import cached, fingerprint
from zerolab.sandbox.template import build_template
from zerolab.tools import go
from zerolab.tools.process import run

# Ubuntu 24.04 has this minor version, and Debian 13 only 1.7.
CONTAINERD = "2.2.10"


def _build_containerd(folder):
    module = "github.com/containerd/containerd/v2"
    programs = (f"cmd/{name}" for name in ("containerd", "containerd-shim-runc-v2", "ctr"))
    link = f"-X {module}/version.Version={CONTAINERD}"
    go.build(folder, f"{module}@v{CONTAINERD}", *programs, link=link)


def guest_image():
    script, template = Path(__file__).with_name("build-image.sh"), build_template()
    containerd = cached(f"containerd-{CONTAINERD}", _build_containerd)
    parts = (template.root, template.additions, containerd)
    unshare = ("unshare", "--mount", "--pid", "--kill-child")
    return cached(
        f"guest-image-{fingerprint(script.read_bytes(), parts)}",
        lambda folder: run(*unshare, "bash", script, *parts, folder),
    )


if __name__ == "__main__":
    guest_image()
