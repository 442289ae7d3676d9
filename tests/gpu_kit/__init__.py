"""Files that let a stand-in machine go through the GPU steps. `python -m gpu_kit` builds them.

NVIDIA's device plugin and container toolkit are the real ones, built from source. The driver is a
stand-in, in packages with Ubuntu's names: a machine has as many cards as /dev/stand-in-gpus says.
"""

import platform
import re
from pathlib import Path

from zerolab import versions
from zerolab.cache import cached, fingerprint
from zerolab.sandbox import images
from zerolab.sandbox.packages import write_index, write_package
from zerolab.sandbox.template import build_template
from zerolab.tools import go
from zerolab.tools.process import run

DRIVERS = {"580": "580.95.05", "590": "590.48.01"}

_HERE = Path(__file__).parent
_PLUGIN = f"github.com/NVIDIA/k8s-device-plugin@v{versions.DEVICE_PLUGIN}"
_TOOLKIT = f"github.com/NVIDIA/nvidia-container-toolkit@v{versions.NVIDIA_TOOLKIT}"
_NVML = "github.com/NVIDIA/go-nvml@v0.13.4-1"
_TOOLKIT_PROGRAMS = ("nvidia-ctk", "nvidia-container-runtime", "nvidia-cdi-hook")
_LIBRARIES = "usr/lib/x86_64-linux-gnu"


def gpu_kit():
    """A folder to copy over a machine's root."""
    root = build_template().root
    programs = cached(f"nvidia-programs-{fingerprint(_PLUGIN, _TOOLKIT)}", _build_programs)
    sources = [file.read_bytes() for file in sorted(_HERE.iterdir()) if file.is_file()]
    name = f"gpu-kit-{fingerprint(root, programs, platform.release(), sources)}"
    return cached(name, lambda kit: _build_kit(kit, root, programs))


def _build_programs(folder):
    go.build(folder / "nvidia-device-plugin", _PLUGIN, "cmd/nvidia-device-plugin", cgo=True)
    for name in _TOOLKIT_PROGRAMS:
        go.build(folder / name, _TOOLKIT, f"cmd/{name}", cgo=True)
    header = (go.module_source(_NVML) / "pkg/nvml/nvml.h").read_text()
    functions = sorted(set(re.findall(r"nvmlReturn_t DECLDIR (\w+)", header)))
    (folder / "unsupported.c").write_text(
        "".join(f"__attribute__((weak)) int {name}() {{ return 3; }}\n" for name in functions)
    )


def _build_kit(kit, root, programs):
    for folder in "opt/images", "opt/packages", "etc/apt":
        (kit / folder).mkdir(parents=True)
    plugin = {"/usr/bin/nvidia-device-plugin": programs / "nvidia-device-plugin"}
    image = images.Image(versions.DEVICE_PLUGIN_IMAGE, plugin, ["nvidia-device-plugin"])
    images.write_archive(kit / "opt/images/device-plugin.tar", root, [image])
    (kit / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/opt/packages ./\n")

    packages = kit / "opt/packages"
    write_package(
        packages, "qemu-guest-agent", "8.2-1", _service("qemu-guest-agent", "sleep infinity")
    )
    toolkit = {f"usr/bin/{name}": programs / name for name in _TOOLKIT_PROGRAMS}
    for name in "nvidia-container-toolkit", "libnvidia-container1", "libnvidia-container-tools":
        write_package(packages, name, f"{versions.NVIDIA_TOOLKIT}-1", {})
    write_package(
        packages, "nvidia-container-toolkit-base", f"{versions.NVIDIA_TOOLKIT}-1", toolkit
    )
    for branch, version in DRIVERS.items():
        _driver(packages, branch, version, programs)
    write_index(packages)
    run("chmod", "-R", "a+rX", kit)


def _driver(packages, branch, version, programs):
    library = packages / "library"
    sources = (_HERE / "nvml.c", programs / "unsupported.c", f'-DVERSION="{version}"')
    run("gcc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", library, *sources)
    run("gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", f"{library}2", "-xc", "/dev/null")

    def script(name):
        return (_HERE / name).read_text().replace("@VERSION@", version)

    utilities = {
        "usr/bin/nvidia-smi": script("nvidia-smi.sh"),
        f"{_LIBRARIES}/libnvidia-ml.so.{version}": library,
        f"{_LIBRARIES}/libcuda.so.{version}": Path(f"{library}2"),
        "DEBIAN/postinst": "#!/bin/sh\nldconfig\n",
    }
    module = {
        "usr/sbin/load-nvidia": script("load-module.sh"),
        **_service("nvidia-module", "/usr/sbin/load-nvidia", "oneshot"),
    }
    kernel = platform.release().rpartition("-")[2]
    for pattern, files in {
        "nvidia-headless-no-dkms-{}-server-open": {},
        "nvidia-utils-{}-server": utilities,
        f"linux-modules-nvidia-{{}}-server-open-{kernel}": module,
    }.items():
        others = ", ".join(pattern.format(other) for other in DRIVERS if other != branch)
        write_package(packages, pattern.format(branch), f"{version}-0ubuntu1", files, others)
    for file in packages.glob("library*"):
        file.unlink()


def _service(name, command, kind="simple"):
    """Started at boot, where udev or the kernel would act."""
    units = "usr/lib/systemd/system"
    return {
        f"{units}/{name}.service": f"[Unit]\nBefore=ssh.service containerd.service\n"
        f"[Service]\nType={kind}\nExecStart={command}\n",
        f"{units}/multi-user.target.d/{name}.conf": f"[Unit]\nWants={name}.service\n",
    }
