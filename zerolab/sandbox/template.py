"""Builds what the machines boot from, once, into the cache."""

import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from zerolab import versions
from zerolab.addons import ADD_ONS, KUEUE, AddOn
from zerolab.cache import cached, fingerprint
from zerolab.plan.cluster import runtime
from zerolab.sandbox import host, images, kubernetes, packages
from zerolab.sandbox.layout import Template
from zerolab.tools import go
from zerolab.tools.conda import conda_prefix
from zerolab.tools.process import run

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_MACHINE_FILES = _HERE / "machine"


def build_template(version: str = versions.SANDBOX_KUBERNETES) -> Template:
    host.require_root_on_linux()
    host.require_programs()
    node = conda_prefix(versions.SANDBOX_NODE_PACKAGES)
    python = conda_prefix(versions.SANDBOX_PYTHON_PACKAGES)
    name = runtime.environment_name()
    with ThreadPoolExecutor() as pool:
        root = pool.submit(_root)
        environment = pool.submit(_environment, name, python)
        operators = {addon.image: _operator(addon) for addon in ADD_ONS.values()}
        flanneld, kube_router = _flanneld(), _kube_router()
    stand_ins = images.stand_in_images(python, flanneld, kube_router, operators)
    return Template(
        root=root.result(),
        additions=_additions(root.result(), node, stand_ins),
        kubernetes=_other_kubernetes(root.result(), version),
        environment=environment.result(),
        environment_path=f"{runtime.ENVIRONMENTS_ON_NODE}/{name}",
    )


def _contents(*folders: Path) -> list[bytes]:
    return [f.read_bytes() for folder in folders for f in sorted(folder.rglob("*")) if f.is_file()]


def _root() -> Path:
    script = _HERE / "build-root.sh"

    def build(folder: Path) -> None:
        log.info("Building a Debian root for the machines (about 2 minutes)")
        unshare = ("unshare", "--mount", "--pid", "--kill-child")
        run(*unshare, "bash", script, folder, versions.SANDBOX_DEBIAN)

    return cached(
        f"sandbox-root-{fingerprint(script.read_bytes(), versions.SANDBOX_DEBIAN)}", build
    )


def _environment(name: str, python: Path) -> Path:
    def install(folder: Path) -> None:
        log.info("Installing the training environment (about 3 minutes)")
        script, lock = runtime.ENVIRONMENT_INSTALLER, runtime.ENVIRONMENT_LOCK
        run("bash", script, lock, folder, env={"PATH": f"{python}/bin:/usr/bin:/bin"})

    return cached(f"sandbox-environment-{fingerprint(name, python)}", install)


def _operator(addon: AddOn) -> Path:
    def build(folder: Path) -> None:
        main = _kueue_main() if addon is KUEUE else ""
        go.build(folder / addon.deployment, addon.module, main=main)

    name = f"{addon.project}-{addon.version}{'-with-jobs' if addon is KUEUE else ''}"
    return cached(name, build) / addon.deployment


def _kueue_main() -> str:
    """With only the integrations in use, which spares the build a dozen other operators."""
    main = (go.module_source(KUEUE.module) / "cmd/kueue/main.go").read_text()
    return re.sub(r'(\t_ ".*/pkg/controller/jobs)"\n', r'\1/job"\n\1/rayjob"\n', main)


def _kube_router() -> Path:
    def build(folder: Path) -> None:
        go.build(folder / "kube-router", versions.KUBE_ROUTER_MODULE, "cmd/kube-router")

    return cached(f"kube-router-{versions.KUBE_ROUTER}", build) / "kube-router"


def _flanneld() -> Path:
    def build(folder: Path) -> None:
        # Only the VXLAN backend is kept. The UDP one would need a C compiler.
        main = (go.module_source(versions.FLANNEL_MODULE) / "main.go").read_text()
        main = re.sub(r'\t_ ".*/backend/(?!vxlan).*"\n', "", main)
        go.build(folder / "flanneld", versions.FLANNEL_MODULE, main=main)

    return cached(f"flannel-{versions.FLANNEL}", build) / "flanneld"


def _additions(root: Path, node: Path, stand_ins: list[images.Image]) -> Path:
    """The layer over the Debian root: Kubernetes' programs, the machine's files and the images."""
    recipe = [Path(source).read_bytes() for source in (__file__, images.__file__)]
    recipe += _contents(_MACHINE_FILES, images.WRAPPERS)
    name = fingerprint(root, node, [(image.name, image.path) for image in stand_ins], recipe)

    def build(folder: Path) -> None:
        log.info("Packing stand-in images")
        files = shutil.copytree(_MACHINE_FILES, folder / "files")
        programs = [node / "bin" / name for name in kubernetes.NODE_PROGRAMS]
        plugins = [node / "lib/cni" / n for n in ("bridge", "host-local", "loopback", "portmap")]
        run("install", "-D", "-t", files / "usr/bin", *programs)
        run("install", "-D", "-t", files / "opt/cni/bin", *plugins)
        (files / "opt/images").mkdir()
        run("chmod", "-R", "u=rwX,go=rX", files)
        run("chmod", "-R", "755", files / "usr/sbin")
        images.write_archive(files / f"opt/images/{name}.tar", root, stand_ins)

    return cached(f"sandbox-additions-{name}", build)


def _other_kubernetes(root: Path, version: str) -> Path | None:
    """A layer with that version's packages and images, which a real node would download."""
    if version == versions.SANDBOX_KUBERNETES:
        return None
    programs = kubernetes.programs(version)
    recipe = [Path(source).read_bytes() for source in (__file__, images.__file__)]
    name = f"kubernetes-{version}-{fingerprint(root, recipe, _contents(images.WRAPPERS))}"

    def build(folder: Path) -> None:
        for part in "opt/kubernetes", "opt/images", "etc/apt/sources.list.d":
            (folder / part).mkdir(parents=True)
        source = folder / "opt/kubernetes"
        for program in kubernetes.NODE_PROGRAMS:
            files = {f"usr/bin/{program}": programs / program}
            packages.write_package(source, program, f"{version}-1.1", files)
        packages.write_index(source)
        listing = folder / "etc/apt/sources.list.d/sandbox.list"
        listing.write_text("deb [trusted=yes] file:/opt/kubernetes ./\n")
        archive = folder / f"opt/images/{name}.tar"
        images.write_archive(archive, root, images.kubernetes_images(version))
        run("chmod", "-R", "u=rwX,go=rX", folder)

    return cached(f"sandbox-{name}", build)
