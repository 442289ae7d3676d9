"""Builds DeepSpeed's CPU Adam, which is compiled for the machine's own processor."""

import functools
import os
import re
import shutil
import socket
from pathlib import Path

from zerolab.training.kernels.checks import UnfitError


def build() -> None:
    if cause := _failure():
        raise UnfitError(cause)


@functools.cache  # after a failed build, PyTorch only says that the library is missing
def _failure() -> str | None:
    """The real cause, of which the error's first line often says nothing."""
    import ninja
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from filelock import FileLock
    from torch.utils import cpp_extension

    if not shutil.which(compiler := cpp_extension.get_cxx_compiler()):
        return f"there is no C++ compiler ({compiler})"
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    # A pod's name is its own, even if the home folder is shared.
    folder = Path(root, f"zerolab-{socket.gethostname()}")
    folder.mkdir(parents=True, exist_ok=True)
    before = {name: os.environ.get(name) for name in ("TORCH_EXTENSIONS_DIR", "PATH")}
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    os.environ["PATH"] = os.pathsep.join(filter(None, (before["PATH"], ninja.BIN_DIR)))
    try:
        # The kernel frees this lock however a rank ends. PyTorch's own is a file, which a killed
        # build leaves behind, and the next one waits for without a word.
        with FileLock(folder / "building"):
            (folder / CPUAdamBuilder.NAME / "lock").unlink(missing_ok=True)
            CPUAdamBuilder().load()
    except Exception as error:
        found = re.search(r"^.*\berror: .*", str(error), re.MULTILINE)
        return found[0].strip() if found else f"{type(error).__name__}: {error}"
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
    return None
