"""Sends a run's metrics to MLflow and W&B.

A thread beside the entrypoint follows the files that rank 0 writes. So a tracker that is slow or
down never holds up a step, and one that comes back gets what it has missed.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from zerolab.training.contract.folder import EVALUATION_FILE, METRICS_FILE, TRACKERS_FOLDER
from zerolab.training.contract.spec import TrainContract
from zerolab.training.contract.trackers import MLFLOW, MLFLOW_URL, WANDB, missing_secret
from zerolab.training.telemetry.metrics import evaluation_scalars, step_scalars

_PROJECT = "zerolab"
_POLL_S = 3
_RETRY_S = 30
_LAST_WAIT_S = 20
_MOST_LINES = 200
_SCALARS = {METRICS_FILE: step_scalars, EVALUATION_FILE: evaluation_scalars}
_MLFLOW_CREDENTIALS = ("TOKEN", "USERNAME", "PASSWORD")

Point = tuple[int, float, dict[str, float]]
"""A step, its time and its values."""


class _Tracker(Protocol):
    def send(self, points: list[Point]) -> None: ...
    def finish(self, status: str) -> None: ...


def _title(contract: TrainContract) -> str:
    return f"{contract.run.name} {contract.submission.id}"


def _settings(contract: TrainContract) -> dict[str, Any]:
    run, config = contract.run, contract.ds_config
    own = {"submission", "fallbacks", "pods", "predicted", "report_to", "format_version", "kind"}
    rate = ((config.get("optimizer") or {}).get("params") or {}).get("lr", run.learning_rate)
    return run.model_dump(mode="json", exclude=own, exclude_none=True) | {
        "model": run.model.name,
        "learning_rate": rate,
        "global_batch": config.get("train_batch_size"),
        "zero_stage": (config.get("zero_optimization") or {}).get("stage", 0),
    }


class _Mlflow:
    def __init__(self, contract: TrainContract, address: str) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # it may hold a password
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient(address)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        # After a restart, the same submission is the same run there.
        query = f"tags.`zerolab.submission` = '{contract.submission.id}'"
        tags = {
            "zerolab.submission": contract.submission.id,
            "mlflow.user": contract.submission.user,
        }
        runs = client.search_runs([experiment], query)
        run = (
            runs[0] if runs else client.create_run(experiment, tags=tags, run_name=_title(contract))
        )
        self._id = run.info.run_id
        params = [Param(key, str(value)) for key, value in _settings(contract).items()]
        client.log_batch(self._id, params=params)

    def send(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, round(at * 1000), step)
            for step, at, values in points
            for name, value in values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, status: str) -> None:
        names = {"succeeded": "FINISHED", "failed": "FAILED"}
        self._client.set_terminated(self._id, names.get(status, "KILLED"))


class _Wandb:
    def __init__(self, contract: TrainContract) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        (folder := Path(contract.submission.folder, TRACKERS_FOLDER)).mkdir(exist_ok=True)
        # It would describe the Ray head, and upload its packages and its output.
        quiet = wandb.Settings(
            console="off",
            silent=True,
            disable_git=True,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            id=contract.submission.id,
            name=_title(contract),
            config=_settings(contract),
            dir=folder,
            resume="allow",
            settings=quiet,
        )
        # Its own step may only rise, and evaluations come beside the steps.
        self._run.define_metric("*", step_metric="step")

    def send(self, points: list[Point]) -> None:
        for step, _, values in points:
            self._run.log({"step": step, **values})

    def finish(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


class _Sender(threading.Thread):
    def __init__(self, contract: TrainContract, target: str) -> None:
        super().__init__(daemon=True)
        self._contract, self._tracker_name = contract, target
        self.label = WANDB if target == WANDB else MLFLOW
        self.status, self.ended, self.is_done = "", threading.Event(), False
        self._tracker: _Tracker | None = None
        self._sent = dict.fromkeys(_SCALARS, -1)
        """The last step of each file."""
        self._offsets: dict[str, tuple[int, int]] = {}

    def run(self) -> None:
        has_said = False
        while True:
            is_last, wait_s = self.ended.is_set(), _POLL_S
            try:
                self._catch_up(is_last)
            except Exception as error:  # each client has its own, and none may end the run
                if not has_said:
                    cause = type(error).__name__  # its text may hold the address and a password
                    print(f"note: {self.label} takes no metrics now ({cause})", flush=True)
                has_said, wait_s = True, _RETRY_S
            if is_last:
                return
            self.ended.wait(wait_s)

    def _catch_up(self, is_last: bool) -> None:
        tracker = self._tracker = self._tracker or self._connect()
        for name in _SCALARS:
            while self._send_more(tracker, name):
                pass
        if is_last:
            tracker.finish(self.status)
            self.is_done = True

    def _connect(self) -> _Tracker:
        if self._tracker_name == WANDB:
            return _Wandb(self._contract)
        name = self._tracker_name
        return _Mlflow(self._contract, os.environ[MLFLOW_URL] if name == MLFLOW else name)

    def _send_more(self, tracker: _Tracker, name: str) -> bool:
        if not (file := Path(self._contract.submission.folder, name)).exists():
            return False
        with file.open("rb") as stream:
            inode = os.fstat(stream.fileno()).st_ino
            known, offset = self._offsets.get(name, (inode, 0))
            stream.seek(offset := offset if known == inode else 0)  # a restart writes a new file
            texts = [t for _ in range(_MOST_LINES) if (t := stream.readline()).endswith(b"\n")]
        lines = [line for line in map(json.loads, texts) if line["step"] > self._sent[name]]
        if lines:
            now, scalars = time.time(), _SCALARS[name]
            tracker.send([(line["step"], line.get("time", now), scalars(line)) for line in lines])
            self._sent[name] = lines[-1]["step"]
        self._offsets[name] = inode, offset + sum(map(len, texts))
        return bool(texts)


@contextlib.contextmanager
def reporting(contract: TrainContract) -> Iterator[None]:
    targets = () if contract.submission.trial else contract.run.report_to
    if set(targets) - {MLFLOW, WANDB, os.environ.get(MLFLOW_URL)}:
        for name in _MLFLOW_CREDENTIALS if MLFLOW_URL in os.environ else ():
            os.environ.pop(f"MLFLOW_TRACKING_{name}", None)  # they are for another server
    for secret in filter(None, map(missing_secret, targets)):
        print(f"note: for report_to, the lab needs the secret zerolab:{secret}", flush=True)
    senders = [_Sender(contract, target) for target in targets if not missing_secret(target)]
    for sender in senders:
        sender.start()
    status = "stopped"
    try:
        yield
        is_exported = Path(contract.submission.folder, contract.run.export).exists()
        status = "succeeded" if is_exported else "failed"
    finally:
        for sender in senders:
            sender.status = status
            sender.ended.set()
        deadline = time.monotonic() + _LAST_WAIT_S
        for sender in senders:
            sender.join(max(0, deadline - time.monotonic()))
            if not sender.is_done:
                print(f"note: {sender.label} lacks some of this run's metrics", flush=True)
