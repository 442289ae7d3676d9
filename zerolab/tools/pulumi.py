"""Pulumi, its Kubernetes provider and KubeRay's CRDs: downloaded, or else built from source."""

import json
import logging
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import certifi

from zerolab import cache, versions
from zerolab.addons import ADD_ONS, AddOn
from zerolab.errors import UnreachableError, ZerolabError
from zerolab.lab.stack import Stack
from zerolab.tools import go
from zerolab.tools.process import run

log = logging.getLogger(__name__)

INSTALL_PROXMOX_PLUGIN = (
    f"pulumi plugin install resource proxmoxve {versions.PULUMI_PROXMOX} "
    "--server github://api.github.com/muhlba91/pulumi-proxmoxve"
)
_TIMEOUT_S = 60
_PROVIDER_MAIN = f"""package main

import "github.com/pulumi/pulumi-kubernetes/provider/v4/pkg/provider"

func main() {{ provider.Serve("kubernetes", "{versions.PULUMI_KUBERNETES}", []byte("{{}}"), nil) }}
"""


@dataclass(frozen=True)
class Release:
    """An official archive, the release's list of checksums, and how to do without both."""

    name: str
    base_url: str
    archive: str
    checksums: str
    build: Callable[[Path], None]

    def install(self) -> Path:
        return cache.cached(self.name, self._fill)

    def _fill(self, folder: Path) -> None:
        try:
            log.info("Downloading %s", self.name)
            self._unpack(folder)
        except UnreachableError as error:
            log.info("%s. Building it instead, which takes up to 15 minutes on two cores", error)
            self.build(folder)

    def _unpack(self, folder: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            listing, archive = Path(name, self.checksums), Path(name, self.archive)
            for file in listing, archive:
                cache.download(f"{self.base_url}/{file.name}", file)
            words = listing.read_text().split()
            if self.archive not in words:
                raise ZerolabError(f"{self.checksums} has no checksum for {self.archive}")
            cache.check_sha256(archive, words[words.index(self.archive) - 1])
            with tarfile.open(archive) as tar:
                for member in tar:
                    # Not `extract`, which has no safe form before Python 3.11.4.
                    if member.isfile() and (content := tar.extractfile(member)):
                        (program := folder / Path(member.name).name).write_bytes(content.read())
                        program.chmod(0o755)


def _build_cli(folder: Path) -> None:
    version = f"-X github.com/pulumi/pulumi/sdk/v3/go/common/version.Version=v{versions.PULUMI}"
    go.build(folder / "pulumi", versions.PULUMI_MODULE, "cmd/pulumi", link=version)
    host = "pulumi-language-python"
    go.build(folder / host, versions.PULUMI_LANGUAGE_MODULE, f"python/cmd/{host}")
    sdk = go.module_source(versions.PULUMI_SDK_MODULE) / "python"
    for script in sdk / f"cmd/{host}-exec", sdk / "dist/pulumi-resource-pulumi-python":
        shutil.copyfile(script, folder / script.name).chmod(0o755)


def _build_provider(folder: Path) -> None:
    # The provider's own main embeds generated files that its module lacks.
    target = folder / "pulumi-resource-kubernetes"
    go.build(target, versions.PULUMI_KUBERNETES_MODULE, main=_PROVIDER_MAIN)


_SYSTEM = platform.system().lower()
_ARM = platform.machine() in ("arm64", "aarch64")
CLI = Release(
    f"pulumi-{versions.PULUMI}",
    f"https://github.com/pulumi/pulumi/releases/download/v{versions.PULUMI}",
    f"pulumi-v{versions.PULUMI}-{_SYSTEM}-{'arm64' if _ARM else 'x64'}.tar.gz",
    f"pulumi-{versions.PULUMI}-checksums.txt",
    _build_cli,
)
PROVIDER = Release(
    f"pulumi-kubernetes-{versions.PULUMI_KUBERNETES}",
    f"https://github.com/pulumi/pulumi-kubernetes/releases/download/v{versions.PULUMI_KUBERNETES}",
    f"pulumi-resource-kubernetes-v{versions.PULUMI_KUBERNETES}-{_SYSTEM}"
    f"-{'arm64' if _ARM else 'amd64'}.tar.gz",
    f"pulumi-kubernetes_{versions.PULUMI_KUBERNETES}_checksums.txt",
    _build_provider,
)


def _own_pulumi() -> Path | None:
    """A Pulumi that the user installed."""
    found = shutil.which("pulumi")
    return Path(found) if found and cache.cache_dir() not in Path(found).parents else None


def _releases() -> list[Release]:
    return [PROVIDER] if _own_pulumi() else [CLI, PROVIDER]


def has_proxmox_plugin() -> bool:
    program = "pulumi-resource-proxmoxve"
    home = Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi")
    installed = home / f"plugins/resource-proxmoxve-v{versions.PULUMI_PROXMOX}" / program
    return installed.exists() or bool(shutil.which(program))


def install_proxmox_plugin() -> None:
    """Only warns if it fails, since the project's Proxmox lab may not be the one in use."""
    if has_proxmox_plugin():
        return
    log.info("Downloading the Proxmox provider")
    variables = environment()
    try:
        run(program(variables), *INSTALL_PROXMOX_PLUGIN.split()[1:], env=variables)
    except ZerolabError as error:
        reason = error.message.splitlines()[-1]
        log.warning("The Proxmox provider is not installed, which only its labs need: %s", reason)


def install() -> None:
    if own := _own_pulumi():
        log.info("Using the Pulumi at %s", own)
    with ThreadPoolExecutor() as pool:
        list(pool.map(Release.install, _releases()))
    for addon in ADD_ONS.values():
        _install_crds(addon)


def _install_crds(addon: AddOn) -> None:
    try:
        addon.crd_files()
    except UnreachableError:
        source = go.module_source(addon.module) / addon.crd_folder
        names = addon.crd_checksums
        cache.cached(
            addon.crd_cache_name, lambda to: [shutil.copyfile(source / n, to / n) for n in names]
        )
        addon.crd_files()


def environment() -> dict[str, str]:
    """The variables with which `pulumi` finds the installed programs and this Python."""
    ours = [
        str(cache.cache_dir() / item.name) for item in _releases() if cache.is_cached(item.name)
    ]
    path = dict.fromkeys([*ours, *os.environ.get("PATH", "").split(os.pathsep)])
    variables = {"PATH": os.pathsep.join(path), "PULUMI_PYTHON_CMD": sys.executable}
    if len(ours) == 2:
        # A pinned Pulumi has nothing to look for. Left alone it would also fetch the plugin of
        # every SDK in the environment, used or not.
        variables["PULUMI_SKIP_UPDATE_CHECK"] = "true"
        variables["PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION"] = "true"
    return variables


def trusting(ca: str) -> dict[str, str]:
    """The variable with which providers trust that authority, beside those that they did."""
    usual = Path(os.environ.get("SSL_CERT_FILE") or certifi.where()).read_text("utf-8")
    if ca in usual:
        return {}
    folder = cache.cached(
        f"trust-{cache.fingerprint(usual, ca)}",
        lambda to: (to / "bundle.pem").write_text(f"{usual}\n{ca}", "utf-8"),
    )
    return {"SSL_CERT_FILE": str(folder / "bundle.pem")}


def program(variables: Mapping[str, str]) -> str:
    if not (found := shutil.which("pulumi", path=variables["PATH"])):
        raise UnreachableError("Pulumi is not installed", "run `zerolab tools install`")
    return found


def unreadable_stack(name: str, reason: str) -> UnreachableError:
    return UnreachableError(
        f"Pulumi could not read the stack {name}: {reason.strip()}",
        "log in to its backend, and export PULUMI_CONFIG_PASSPHRASE (after `make demo`: "
        f"`. .zerolab/env`); if it is new, run `pulumi stack init {name}`",
    )


_OUTPUTS = ("stack", "output", "--json", "--show-secrets")
_asked_early: "dict[Stack, Future[str]]" = {}


def ask_for_outputs_early(stack: Stack) -> None:
    """Pulumi takes a second for a large state, in which a command can do its imports."""
    future = _asked_early[stack] = Future()

    def wait() -> None:
        try:
            future.set_result(ask(stack, *_OUTPUTS))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=wait, daemon=True).start()


def outputs(stack: Stack) -> dict[str, object]:
    early = _asked_early.pop(stack, None)
    return dict(json.loads(early.result() if early else ask(stack, *_OUTPUTS)))


def ask(stack: Stack, *arguments: str) -> str:
    """The output of a `pulumi` command that reads from the stack."""
    variables = {**os.environ, **environment()}
    try:
        result = subprocess.run(
            [program(variables), *arguments, "--non-interactive", "--stack", stack.name],
            cwd=stack.project,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UnreachableError(f"Pulumi's backend did not answer in {_TIMEOUT_S} s") from None
    if result.returncode:
        raise unreadable_stack(stack.name, result.stderr)
    return result.stdout
