"""Submissions that resume one another, trained by plain processes."""

import os
import subprocess
import sys
from pathlib import Path

from labs import plan_of, write_rows, write_tiny_model
from reference import SETTINGS

from zerolab.training.contract.records import Submission

_RANK = Path(__file__).parent / "training/resumed_ranks.py"


class Submissions:
    def __init__(self, work):
        self.work, self._waiting = work, {}
        write_rows(work / "rows.jsonl")
        for family in "llama", "gpt2":
            write_tiny_model(work / family, family)

    def add(self, name, resumes=None, **keys):
        run = {"model": "./llama", "data": "rows.jsonl", "checkpoint_steps": 2, **SETTINGS, **keys}
        contract = plan_of(self.work, {"kubeconfig": "k", "runs": {"a": run}}).runs["a"].contract
        submission = Submission(
            id=name,
            folder=str(self.work / name),
            data_path=str(self.work / run["data"]),
            model_path=str(self.work / run["model"]),
            eval_data_path=run.get("eval_data") and str(self.work / run["eval_data"]),
            adapter_path=(adapter := contract.run.inputs.adapter) and str(self.work / adapter),
            resumes=resumes and str(self.work / resumes),
        )
        contract = contract.with_run(submission=submission)
        contract.write(self.work / name / "contract")
        self._waiting.setdefault(run["workers"], []).append(self.work / name / "contract")
        return contract

    def train(self, workers):
        """All that wait for that many ranks. Returns rank 0's output."""
        meeting, processes = self.work / f"meeting-{os.urandom(4).hex()}", []
        command = [sys.executable, _RANK, meeting, *self._waiting.pop(workers)]
        logs = [meeting.with_suffix(f".{rank}.log") for rank in range(workers)]
        for rank, log in enumerate(logs):
            env = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(workers)}
            env |= {"CXX": "false", "TORCH_EXTENSIONS_DIR": str(self.work / "ops")}
            with log.open("w") as out:
                processes.append(
                    subprocess.Popen(command, env=os.environ | env, stdout=out, stderr=out)
                )
        try:
            for process, log in zip(processes, logs, strict=True):
                assert process.wait(900) == 0, log.read_text()[-4000:]
        finally:
            for process in processes:
                process.kill()
        return logs[0].read_text()
