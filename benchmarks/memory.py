"""The memory model's error on measured GPU runs, beside that of DeepSpeed's own estimator.

Usage: python benchmarks/memory.py [FOLDER] [--rows]

FOLDER is laid out like gpu-memory/, the default. See docs/internals/memory.md for the columns.
"""

import argparse
import csv
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerolab.lab.units import GIB
from zerolab.models.lock import resolve_model
from zerolab.models.shapes import Shape
from zerolab.plan.memory import Estimate, Setting, estimate

# What the measured processes held on the card outside PyTorch's allocator.
OUTSIDE_ALLOCATOR_GIB = 1.3


@dataclass(frozen=True)
class Run:
    label: str
    shape: Shape
    setting: Setting
    gpu_gib: float
    host_gib: float

    @property
    def estimate(self) -> Estimate:
        return estimate(self.shape, self.setting)

    @property
    def gpu_error(self) -> float:
        return self.estimate.gpu_allocated_bytes / GIB / self.gpu_gib - 1

    @property
    def host_error(self) -> float:
        return self.estimate.host_bytes_per_rank / GIB / self.host_gib - 1


def read_runs(file: Path) -> list[Run]:
    with file.open() as stream:
        return [_run(row, file.parent / "models") for row in csv.DictReader(stream)]


def _run(row: dict[str, Any], models: Path) -> Run:
    shape = resolve_model(str(models / f"{row['model']}.json")).shape
    assert shape
    setting = Setting(
        ranks=int(row["gpus"]),
        stage=int(row["stage"]),
        offload=row["offload"],
        micro_batch=int(row["micro_batch"]),
        sequence_length=int(row["sequence_length"]),
        accumulation=int(row["accumulation"]),
        checkpointing=row["checkpointing"] == "1",
        lora_rank=int(row["lora_rank"]) or None,
        fused_loss=row["fused_loss"] == "1",
        fused_layers=row["fused_loss"] == "1",
        reduce_bucket_size=int(row["bucket_size"] or Setting.reduce_bucket_size),
        overlap_comm=True,
        optimizer="torch_fused" if row["offload"] == "none" else "deepspeed",
    )
    label = (
        f"{row['model']} on {setting.ranks}, stage {setting.stage}, offload {setting.offload}, "
        f"{setting.micro_batch}x{setting.sequence_length}"
    )
    options = ("checkpointing", "lora_rank", "fused_loss", "bucket_size")
    label += "".join(f", {key}" for key in options if row[key] not in ("", "0"))
    label += ", accumulation" * (setting.accumulation > 1)
    gpu_gib, host_gib = float(row["gpu_allocated_gib"]), float(row["host_gib_per_rank"])
    return Run(label, shape, setting, gpu_gib, host_gib)


def deepspeed_errors(run: Run) -> tuple[float, float]:
    """On the card and on the host. It covers only full tuning at stages 2 and 3."""
    from deepspeed.runtime.zero import stage3, stage_1_and_2

    setting = run.setting
    common = {"num_gpus_per_node": setting.ranks, "cpu_offload": setting.offload != "none"}
    if setting.stage == 2:
        host, gpu = stage_1_and_2.estimate_zero2_model_states_mem_needs(
            run.shape.parameters, **common
        )
    else:
        host, gpu, _ = stage3.estimate_zero3_model_states_mem_needs(
            run.shape.parameters,
            run.shape.largest_tensor,
            cpu_offload_params=setting.offload == "all",
            zero_init=True,
            **common,
        )
    return gpu / GIB / run.gpu_gib - 1, host / setting.ranks / GIB / run.host_gib - 1


def _summary(title: str, errors: list[float]) -> None:
    if errors:
        median, worst = statistics.median(map(abs, errors)), max(errors, key=abs)
        print(f"{title:52}{len(errors):5}{median:9.1%}{worst:+9.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(__file__).with_name("gpu-memory")
    )
    parser.add_argument("--rows", action="store_true", help="also print every run")
    arguments = parser.parse_args()
    runs, lora = (
        read_runs(arguments.folder / f"{name}.csv") for name in ("measured", "zero3-lora")
    )
    for run in runs + lora if arguments.rows else ():
        print(
            f"{run.gpu_gib:6.2f} GiB {run.gpu_error:+6.1%}  host {run.host_gib:5.2f} GiB "
            f"{run.host_error:+6.1%}  {run.label}: {run.estimate.gpu_peak_at}"
        )
    covered = [run for run in runs if run.setting.stage >= 2 and not run.setting.lora_rank]
    offloaded = [run for run in covered if run.setting.offload != "none"]
    print(f"{'Error':52}{'runs':>5}{'median':>9}{'worst':>9}")
    _summary("GPU, all runs: zerolab", [run.gpu_error for run in runs])
    _summary("GPU, full tuning at stages 2 and 3: zerolab", [run.gpu_error for run in covered])
    _summary("GPU, the same runs: DeepSpeed", [deepspeed_errors(run)[0] for run in covered])
    _summary("GPU, stage 3 with LoRA: zerolab", [run.gpu_error for run in lora])
    _summary("Host, all runs: zerolab", [run.host_error for run in runs])
    _summary("Host, with offload: zerolab", [run.host_error for run in offloaded])
    _summary("Host, the same runs: DeepSpeed", [deepspeed_errors(run)[1] for run in offloaded])
    gpu = min(r.estimate.gpu_required_bytes / GIB - r.gpu_gib for r in runs + lora)
    host = min(r.estimate.host_required_bytes_per_rank / GIB - r.host_gib for r in runs + lora)
    print(
        f"Least that is required beyond what was measured: {gpu - OUTSIDE_ALLOCATOR_GIB:.2f} GiB "
        f"on the card, overhead included, and {host:.2f} GiB on the host"
    )


if __name__ == "__main__":
    main()
