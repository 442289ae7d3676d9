"""Other people's programs, each installed once in the cache. `python -m peers` is the set-up."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import httpx
from lab_project import wait_until

from zerolab.cache import cached, fingerprint
from zerolab.tools.conda import conda_prefix
from zerolab.training.contract.evaluation import LM_EVAL
from zerolab.training.launch import packages


def ollama():
    return conda_prefix(["ollama ==0.24.0 cpu*"]) / "bin/ollama"


def mlflow():
    """The server. zerolab itself has only the client."""

    def install(folder):
        subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, folder], check=True)
        subprocess.run(
            ["uv", "pip", "install", "--quiet", "-p", folder, "mlflow==3.19.0"], check=True
        )

    return cached("mlflow-3.19.0", install) / "bin/mlflow"


def lm_eval():
    """The variables with which Python finds it. It is installed as a job would install it."""
    folder = cached(f"lm-eval-{fingerprint(LM_EVAL, sys.prefix)}", lambda _: None)
    return packages.in_front(packages.install((LM_EVAL,), folder, folder, "see pip's output"))


@contextlib.contextmanager
def serving(command_for, folder, **variables):
    """Yields the address. `command_for` takes a port, and `{port}` in a variable stands for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {name: value.format(port=port) for name, value in variables.items()}
    folder.mkdir(exist_ok=True)

    def answers():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}")

    with (folder / "log").open("w") as log:
        streams = {"stdout": log, "stderr": log, "start_new_session": True}
        server = subprocess.Popen(command_for(port), cwd=folder, env=env, **streams)
    try:
        wait_until(answers, "the server")
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def serving_ollama(folder):
    variables = {"OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
    return serving(lambda _: [ollama(), "serve"], folder, **variables)


def serving_mlflow(folder):
    options = ["server", "--host", "127.0.0.1", "--workers", "1", "--port"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return serving(lambda port: [mlflow(), *options, str(port)], folder, **quiet)


if __name__ == "__main__":
    ollama(), mlflow(), lm_eval()
