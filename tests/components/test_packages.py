"""The node scripts' apt functions, with the real apt and package sources on loopback."""

import functools
import http.server
import shutil
import subprocess
import threading

import pytest

from zerolab.components.remote.ssh import SCRIPTS
from zerolab.sandbox.packages import write_index, write_package

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")


@pytest.fixture
def apt(tmp_path):
    """Runs shell code on a machine with one sound source, and one that is not signed."""
    for folder in "sound", "unsigned", "parts", "lists/partial", "cache/archives/partial":
        (tmp_path / folder).mkdir(parents=True)
    for source, package in ("sound", "wanted"), ("unsigned", "theirs"):
        write_package(tmp_path / source, package, "1-1", {})
        write_index(tmp_path / source)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        lines = f"deb [trusted=yes] {url}/sound ./\ndeb {url}/unsigned ./\n"
        (tmp_path / "sources.list").write_text(lines)
        (tmp_path / "status").touch()
        settings = {
            "Dir::Etc::SourceList": tmp_path / "sources.list",
            **dict.fromkeys(("Dir::Etc::SourceParts", "Dir::Etc::Parts"), tmp_path / "parts"),
            "Dir::State::Lists": tmp_path / "lists",
            "Dir::State::status": tmp_path / "status",
            "Dir::Cache": tmp_path / "cache",
            "APT::Get::Simulate": "true",
        }
        (tmp_path / "config").write_text("".join(f'{k} "{v}";\n' for k, v in settings.items()))

        def run(code):
            start = f". {SCRIPTS}/functions.sh; . {SCRIPTS}/packages.sh; dpkg() {{ :; }}"
            return subprocess.run(
                ["bash", "-euo", "pipefail", "-c", f"{start}; {code}"],
                cwd=tmp_path,
                env={"PATH": "/usr/sbin:/usr/bin:/bin", "APT_CONFIG": str(tmp_path / "config")},
                capture_output=True,
                text=True,
                check=False,
            )

        yield run
        server.shutdown()


def test_a_broken_source_does_not_stop_an_install_from_another(apt):
    result = apt("install_packages wanted")
    assert (result.returncode, "Inst wanted" in result.stderr) == (0, True), result.stderr
    assert "/unsigned" in result.stderr


def test_an_install_that_fails_names_the_broken_source(apt):
    result = apt("install_packages theirs")
    assert result.returncode
    message = result.stderr.partition("== failed")[2]
    assert "/unsigned" in message and "/sound" not in message
