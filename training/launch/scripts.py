"""Runs a member's own program on the submission's Ray cluster."""

import json
import re
import shutil
import socket
import time
from pathlib import Path

import ray

from zerolab.training import patches
from zerolab.training.contract.folder import CONTRACT_FOLDER, OUTPUT_FOLDER, PACKAGES_FOLDER
from zerolab.training.contract.jobs import Script
from zerolab.training.contract.spec import MOUNT_PATH, Contract
from zerolab.training.launch import packages
from zerolab.training.launch.child import run_python
from zerolab.training.launch.ray_cluster import connected, rank_threads, uses_gpus
from zerolab.training.model import download

_IMPORTS_RAY = re.compile(rb"^\s*(import|from)\s+ray\b", re.MULTILINE)
_PIP_FIX = (
    "correct `pip`, or, if pods reach no index, put wheels in the working folder and name them"
)
_JOIN_S = 300
_SITE_FOLDER = ".site"
# Ray brings workers' output to the driver in batches.
_LAST_OUTPUT_S = 2


def run(contract: Contract[Script]) -> str:
    """Returns why it failed, if it did."""
    job, submission = contract.run, contract.submission
    script = job.code
    model = download.model_folder(job.model, submission) if job.model.name else None
    assert submission.script_path and submission.code_path
    program, workdir = Path(submission.script_path), Path(submission.code_path)
    launcher = script.launcher or ("ray" if _IMPORTS_RAY.search(program.read_bytes()) else "")
    with connected(contract):
        variables = _variables(contract, model, workdir)
        if launcher == "ray":
            print(f"starting {program.name} once, as a Ray program", flush=True)
            error = _drive([str(program), *script.args], workdir, variables)
        else:
            print(f"starting {program.name} for each of {contract.run.workers} rank(s)", flush=True)
            error = _on_ranks(contract, [str(program), *script.args], workdir, variables)
        time.sleep(_LAST_OUTPUT_S)
    return f"{program.name} {error}" if error else ""


def _variables(contract: Contract[Script], model: Path | None, workdir: Path) -> dict[str, str]:
    run, submission = contract.run, contract.submission
    folder = Path(submission.folder)
    (folder / OUTPUT_FOLDER).mkdir(exist_ok=True)
    paths = {"PATH": [], "PYTHONPATH": [str(workdir)]}
    if run.code.pip:
        installed = packages.install(run.code.pip, folder / PACKAGES_FOLDER, workdir, _PIP_FIX)
        paths = {name: first + installed[name] for name, first in paths.items()}
    if not uses_gpus(contract):
        (site := folder / _SITE_FOLDER).mkdir(exist_ok=True)
        shutil.copyfile(
            Path(patches.__file__).with_name("script_site.py"), site / "sitecustomize.py"
        )
        paths["PYTHONPATH"].append(str(site))
    given = {
        "ZEROLAB_OUTPUT": folder / OUTPUT_FOLDER,
        "ZEROLAB_CONFIG": MOUNT_PATH if run.pods else folder / CONTRACT_FOLDER,
        "ZEROLAB_WORKERS": run.workers,
        "ZEROLAB_MODEL": model,
        "ZEROLAB_DATA": submission.data_paths[0],
        "ZEROLAB_EVAL_DATA": submission.eval_data_path,
        "PYTHONUNBUFFERED": 1,
    }
    return packages.in_front(paths) | {name: str(value) for name, value in given.items() if value}


def _drive(arguments: list[str], workdir: Path, variables: dict[str, str]) -> str:
    """Its `ray.init()` finds this cluster, and its workers get the same variables."""
    job = {"runtime_env": {"env_vars": variables}, "metadata": {}}
    ray_settings = {
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job),
    }
    return run_python(arguments, workdir, variables | ray_settings)


def _on_ranks(
    contract: Contract, arguments: list[str], workdir: Path, variables: dict[str, str]
) -> str:
    """By torchrun in each worker pod, which sets RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR."""
    threads, gpu = rank_threads(contract), uses_gpus(contract)
    deadline = time.monotonic() + _JOIN_S
    while ray.cluster_resources().get("CPU", 0) < threads * contract.run.workers:
        if time.monotonic() > deadline:
            return f"was not started: its workers did not join Ray within {_JOIN_S} s"
        time.sleep(1)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    places = [{"label_selector": {"ray.io/node-id": node["NodeID"]}} for node in nodes]
    port = ray.get(ray.remote(_free_port).options(num_cpus=0, **places[0]).remote())
    variables = {**variables, "OMP_NUM_THREADS": str(threads)}
    variables["DS_ACCELERATOR"] = "cuda" if gpu else "cpu"
    waiting = []
    for index, (node, place) in enumerate(zip(nodes, places, strict=True)):
        ranks = int(node["Resources"]["CPU"]) // threads
        torchrun = [
            *("-m", "torch.distributed.run", f"--nnodes={len(nodes)}", f"--node-rank={index}"),
            f"--nproc-per-node={ranks}",
            f"--master-addr={nodes[0]['NodeManagerAddress']}",
            f"--master-port={port}",
        ]
        task = ray.remote(run_python).options(num_gpus=ranks * gpu, max_retries=0, **place)
        waiting.append(task.remote([*torchrun, *arguments], workdir, variables))
    while waiting:
        [ended], waiting = ray.wait(waiting)
        try:
            if error := ray.get(ended):
                return str(error)
        except ray.exceptions.RayError as lost:
            return f"lost a worker pod: {str(lost).strip().splitlines()[0]}"
    return ""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
