"""vLLM's official wheel, on a CPU. `python -m vllm_on_cpu` is the set-up.

The wheel is built for CUDA, so `plugin/` supplies its compiled CPU kernels in plain PyTorch. Its
server, scheduler, parsers and LoRA code are unchanged.
"""

import os
import subprocess
from pathlib import Path

from installs import portable_python

from zerolab import versions
from zerolab.cache import cached, fingerprint
from zerolab.sandbox.images import Image, write_archive
from zerolab.sandbox.template import build_template

HERE = Path(__file__).parent
_PACKAGES = f"vllm=={versions.VLLM}", "transformers==5.27.1"
_RESOLVED_AS_OF = "2026-12-30"
_FOR_GPUS_ONLY = (
    *("flashinfer-python", "tilelang", "nvidia-cudnn-frontend", "nvidia-cutlass-dsl"),
    *("quack-kernels", "tokenspeed-mla", "humming-kernels", "pynvvideocodec", "torchcodec"),
    *("fastsafetensors", "instanttensor"),
)


def environment():
    """It has what vLLM's image has, and neither zerolab nor its training libraries."""

    def install(folder):
        uv = ["uv", "--quiet", "--no-config"]
        subprocess.run([*uv, "venv", "--relocatable", "-p", portable_python(), folder], check=True)
        (left_out := folder / "left-out.txt").write_text("\n".join(_FOR_GPUS_ONLY))
        options = ["--excludes", left_out, "--exclude-newer", _RESOLVED_AS_OF, "--compile-bytecode"]
        subprocess.run([*uv, "pip", "install", "-p", folder, *options, *_PACKAGES], check=True)

    return cached(f"vllm-{fingerprint(_PACKAGES, _RESOLVED_AS_OF, _FOR_GPUS_ONLY)}", install)


def variables():
    """With which `vllm` is found."""
    path = f"{HERE / 'bin'}:{os.environ['PATH']}"
    return {"PATH": path, "VLLM_PYTHON": str(environment() / "bin/python")}


def write_image(archive):
    """A stand-in for vLLM's official CPU image, under its name."""
    python, packages = portable_python().parent.parent, environment()
    files = {str(python): python, str(packages): packages, "/opt/stand-in": HERE}
    path = f"/opt/stand-in/bin:{packages}/bin:/usr/bin:/bin"
    image = Image(versions.VLLM_CPU_IMAGE, files, path=path)
    write_archive(archive, build_template().root, [image])
