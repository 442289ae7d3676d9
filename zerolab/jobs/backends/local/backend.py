"""The submissions in a folder of this computer."""

import contextlib
import time
from dataclasses import replace
from pathlib import Path

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.local.process import has_ended, state_here
from zerolab.jobs.storage.files import LocalFiles
from zerolab.jobs.submissions import Ref, State, submitted_run, write_result
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.training.contract.folder import CONTRACT_FOLDER, METRICS_FILE
from zerolab.training.contract.results import Result

_STOP_S = 60
_POLL_S = 0.2


class LocalBackend(Backend):
    def __init__(self, root: Path) -> None:
        super().__init__(LocalFiles(), str(root))

    @property
    def user(self) -> str:
        return ADMINISTRATOR

    def is_own(self, ref: Ref) -> bool:
        return True

    def look(self, ref: Ref) -> State:
        if (state := state_here(ref)).ended or self._is_copy_from_a_lab(ref):
            return state
        with contextlib.suppress(OSError):  # a read-only folder has no lock to try
            # Read the state again, since the run may have ended in the usual way meanwhile.
            if has_ended(ref) and not (state := state_here(ref)).ended:
                message = (
                    "It left no result: `zerolab train` was killed, or the computer went down."
                )
                return replace(state, status="stopped", message=message)
        return state

    def stop(self, ref: Ref) -> State:
        """The command that started the submission sees this result, and ends its processes."""
        self.look(ref).require_open()
        if self._is_copy_from_a_lab(ref):
            raise ZerolabError(f"{ref.folder} is a copy from a lab", "stop it without --here")
        write_result(self.files, ref, Result(status="stopped"))
        deadline = time.monotonic() + _STOP_S
        while not has_ended(ref):
            if time.monotonic() > deadline:
                raise ZerolabError(
                    f"the command that runs {ref.run} {ref.id} has not ended within {_STOP_S} s",
                    "if it is suspended, bring it back with `fg`",
                )
            time.sleep(_POLL_S)
        return self.look(ref)

    def ask_to_save(self, ref: Ref) -> bool:
        return not self._is_copy_from_a_lab(ref) and super().ask_to_save(ref)

    def active(self) -> list[Ref]:
        return [ref for ref in self._all() if not self.look(ref).ended]

    def model_folder(self, which: str) -> str | None:
        given = Path(which).expanduser().absolute()
        is_model = any((given / name).is_file() for name in ("config.json", "adapter_config.json"))
        is_run = "/" not in which and Path(self.root, which).is_dir()
        return str(given) if is_model and not is_run else None

    def submissions(self, which: str | None) -> list[Ref]:
        """`which` may also be a submission's folder, anywhere."""
        given = Path(which or "").expanduser()
        if which and any((given / name).exists() for name in (CONTRACT_FOLDER, METRICS_FILE)):
            return [_ref_of(given.resolve())]
        return super().submissions(which)

    def _all(self) -> list[Ref]:
        """Other programs write to a folder named `runs` too."""
        return [_ref_of(found.parent) for found in Path(self.root).glob(f"*/*/{CONTRACT_FOLDER}")]

    def _is_copy_from_a_lab(self, ref: Ref) -> bool:
        with contextlib.suppress(ValueError):  # a damaged run.json
            return bool(submitted_run(self.files, ref).get("pods"))
        return False


def _ref_of(folder: Path) -> Ref:
    return Ref(folder.parent.name, folder.name, str(folder.parent.parent))
