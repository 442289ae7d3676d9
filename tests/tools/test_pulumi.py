import hashlib
import io
import os
import tarfile

import pytest
from loopback import serving

from zerolab import cache
from zerolab.addons import KUBERAY
from zerolab.errors import ZerolabError
from zerolab.tools import pulumi


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROLAB_CACHE", str(tmp_path / "cache"))


def archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        info = tarfile.TarInfo("pulumi/pulumi")
        info.size, info.mode = 8, 0o755
        tar.addfile(info, io.BytesIO(b"official"))
    return buffer.getvalue()


def install(files):
    def build(folder):
        (folder / "pulumi").write_text("built")

    with serving(lambda path: (200, {}, files[path]) if path in files else (404, {}, b"")) as url:
        return pulumi.Release("p", url, "p.tar.gz", "sums.txt", build).install() / "pulumi"


def release(content, listed):
    sums = f"{'1' * 64}  other.tar.gz\n{hashlib.sha256(listed).hexdigest()}  p.tar.gz\n"
    return {"/p.tar.gz": content, "/sums.txt": sums.encode()}


def test_the_official_download_is_used_and_kept():
    content = archive()
    program = install(release(content, content))
    assert os.access(program, os.X_OK)
    assert install({}).read_text() == "official"


def test_a_download_with_another_checksum_is_refused():
    with pytest.raises(ZerolabError, match="SHA-256"):
        install(release(archive(), b"other"))
    assert not cache.is_cached("p")


def test_what_cannot_be_downloaded_is_built():
    assert install({}).read_text() == "built"


def test_the_users_own_pulumi_comes_first(tmp_path, monkeypatch):
    ours = cache.cached(pulumi.CLI.name, lambda folder: (folder / "pulumi").touch(0o755))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert pulumi.environment()["PATH"] == f"{ours}:{tmp_path}"
    (tmp_path / "pulumi").touch(0o755)
    assert pulumi.environment()["PATH"] == str(tmp_path)


def test_crds_from_a_local_folder_are_checked_too(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROLAB_CRD_DIR", str(tmp_path))
    for name in KUBERAY.crd_checksums:
        (tmp_path / name).write_text("edited")
    with pytest.raises(ZerolabError, match="SHA-256"):
        KUBERAY.crd_files()
