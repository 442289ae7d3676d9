"""Whether this computer can run the sandbox."""

import os
import platform
import shutil
from pathlib import Path

from zerolab.errors import ZerolabError

_HERE = "or train without a cluster: `zerolab train STACK RUN --here`"
# Each program, and the Debian package that has it.
_PROGRAMS = {
    "debootstrap": "debootstrap",
    "ip": "iproute2",
    "ssh": "openssh-client",
    "unshare": "util-linux",
    "setpriv": "util-linux",
}


def require_root_on_linux() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise ZerolabError("the sandbox needs Linux on x86-64", f"use such a computer, {_HERE}")
    if os.geteuid():
        raise ZerolabError("the sandbox needs root", f"use sudo, {_HERE}")


def require_programs() -> None:
    if missing := sorted({pkg for program, pkg in _PROGRAMS.items() if not shutil.which(program)}):
        raise ZerolabError(
            "the sandbox needs programs that are not installed",
            f"apt-get install {' '.join(missing)}",
        )
    if not Path("/proc/sys/net/bridge").is_dir():
        raise ZerolabError(
            "pod networking needs the kernel module br_netfilter, which is not loaded",
            "modprobe br_netfilter",
        )
