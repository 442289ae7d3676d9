"""A `zerolab init` project, driven through its command lines as a user would."""

import contextlib
import functools
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from zerolab.kube import Kube

UP = ("up", "--yes", "--skip-preview")


def wait_until(condition, what, timeout_s=400):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(1)
    return found


class Project:
    patience_s = 900

    def __init__(self, folder, programs):
        self.folder, self.programs = folder, programs
        self.printed = []
        self.secrets = {"passphrase": secrets.token_hex(), "hub token": f"hf_{secrets.token_hex()}"}
        folder.mkdir()
        (state := folder.with_name("state")).mkdir()
        outside = {k: v for k, v in os.environ.items() if not k.startswith(("PULUMI_", "KUBE"))}
        self.env = {
            **outside,
            "PATH": f"{programs}:/usr/sbin:/usr/bin:/sbin:/bin",
            "PULUMI_HOME": str(state / "home"),
            "PULUMI_BACKEND_URL": state.as_uri(),
            "PULUMI_CONFIG_PASSPHRASE": self.secrets["passphrase"],
        }
        self.state = state
        for line in self.zerolab("tools", "env").stdout.splitlines():
            name, _, value = shlex.split(line)[1].partition("=")
            self.env[name] = value

    def start(self, *command, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.env,
            text=True,
            start_new_session=True,
            **options,
        )

    def run(self, *command, status=0, secret=False):
        """`status` None takes any. Unless `secret`, the output is searched for secrets later."""
        with self.start(*command) as process:
            try:
                out, err = process.communicate(timeout=self.patience_s)
            finally:
                kill(process)
        if not secret:
            self.printed.append(out + err)
        assert status in (None, process.returncode), f"{command}\n{out[-5000:]}\n{err[-5000:]}"
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def zerolab(self, *arguments, **options):
        return self.run("zerolab", *arguments, **options)

    def report(self, *arguments, **options):
        return json.loads(self.zerolab(*arguments, "--json", **options).stdout)

    def pulumi(self, *arguments, stack="local", **options):
        return self.run(*pulumi_command(stack, *arguments), **options)

    def changes(self, *options, stack="local"):
        """What `pulumi up` would do, by resource name."""
        preview = json.loads(self.pulumi("preview", "--json", *options, stack=stack).stdout)
        steps = (step for step in preview["steps"] if step["op"] not in ("same", "refresh"))
        return {step["urn"].rpartition("::")[2]: step["op"] for step in steps}

    def on(self, machine, *command, **options):
        return self.zerolab("sandbox", "exec", "--machine", machine, "--", *command, **options)

    def kubectl(self, *arguments, **options):
        admin = ("--kubeconfig", "/etc/kubernetes/admin.conf", "--namespace", "ai-training")
        return self.on("cp-1", "kubectl", *admin, *arguments, **options)

    @functools.cached_property
    def kube(self):
        return Kube(
            self.pulumi("stack", "output", "kubeconfig", "--show-secrets", secret=True).stdout
        )

    def objects(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json").stdout)["items"]

    def stack_file(self, stack="local"):
        return self.folder / f"stacks/Pulumi.{stack}.yaml"

    def add_stack(self, stack, lab):
        self.stack_file(stack).write_text(yaml.safe_dump({"config": {"zerolab:lab": lab}}))
        self.pulumi("stack", "init", stack=stack)

    @contextlib.contextmanager
    def edited(self, old, new, stack="local"):
        before = self.stack_file(stack).read_text()
        assert old in before
        self.stack_file(stack).write_text(before.replace(old, new))
        try:
            yield
        finally:
            self.stack_file(stack).write_text(before)

    def kill_up_when(self, condition, stack="local"):
        with (self.state / f"killed-{stack}.log").open("w+") as log:
            with self.start(*pulumi_command(stack, *UP), stdout=log, stderr=log) as process:
                try:
                    wait_until(lambda: condition() or process.poll() is not None, "the moment")
                finally:
                    kill(process)
            log.seek(0)
            assert process.returncode == -signal.SIGKILL, log.read()
        self.pulumi("cancel", "--yes", stack=stack)  # the lock of the killed process

    def kill_up_during_kubeadm_init(self, stack="local"):
        disk = self.folder / ".zerolab/sandbox/local/machines/cp-1"
        signs = (disk / "upper/var/lib/zerolab/kubeadm.begun", disk / "etcd/member")
        self.kill_up_when(lambda: all(sign.exists() for sign in signs), stack)


@contextlib.contextmanager
def new_sandbox_lab():
    """Of the installed zerolab: booted and not yet deployed. It is removed afterwards."""
    work = Path(tempfile.mkdtemp(prefix="zerolab-benchmark-"))
    lab = Project(work / "lab", Path(sys.executable).parent)
    lab.zerolab("init", ".")
    try:
        lab.zerolab("sandbox", "up")
        lab.pulumi("stack", "init")
        yield lab
    finally:
        lab.zerolab("sandbox", "down", "--delete")
        shutil.rmtree(work)


def pulumi_command(stack, *arguments):
    # Other stacks name machines by the addresses of the sandbox's own network.
    inside = () if stack == "local" else ("zerolab", "sandbox", "exec", "--")
    return (*inside, "pulumi", *arguments, "--non-interactive", "--stack", stack)


def kill(process):
    """With its descendants, which Pulumi puts in process groups of their own."""
    if process.poll() is None:
        family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
