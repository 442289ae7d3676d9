"""Runs in a pod, as `python -c`, and fills the shared model cache for members' jobs.

    POST /OWNER/NAME/REVISION answers once that model is whole in the cache.

Members cannot write there, so none can alter what another's run loads. It has no hub token, so
only public models get there. It takes the cache's folder, a port, and as JSON the patterns of the
small files and of each format of weights.
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub as hub

_MODEL = re.compile(r"/(\w[\w.-]*(?:/\w[\w.-]*)?)/([0-9a-f]{40})", re.ASCII)
# The rest of the disk is for runs.
LEAST_FREE = 0.1


class Cache:
    def __init__(self, folder: Path, small: list[str], formats: list[str]) -> None:
        self._folder, self._small, self._formats = folder, small, formats
        self._one_at_a_time = threading.Lock()
        for left in folder.glob(".partial-lab-*"):
            shutil.rmtree(left)

    def fill(self, name: str, revision: str) -> None:
        target = self._folder / name.replace("/", "--") / revision
        with self._one_at_a_time:
            if target.exists():
                return
            listed = hub.model_info(name, revision=revision, files_metadata=True, token=False)
            sizes = {file.rfilename: file.size or 0 for file in listed.siblings or []}
            names = [name for name in sizes if "/" not in name]
            formats = ([name for name in names if fnmatch(name, kind)] for kind in self._formats)
            if not (wanted := next(filter(None, formats), [])):
                raise ValueError(f"it has no weights named {' or '.join(self._formats)}")
            wanted += [name for name in names if any(fnmatch(name, kind) for kind in self._small)]
            disk, size = shutil.disk_usage(self._folder), sum(map(sizes.__getitem__, wanted))
            if disk.free - size < disk.total * LEAST_FREE:
                raise ValueError(
                    f"its {size / 2**30:.1f} GiB would leave under a tenth of /shared free; "
                    "ask the administrator for room"
                )
            with tempfile.TemporaryDirectory(dir=self._folder, prefix=".partial-lab-") as draft:
                model = Path(draft, "model")
                for file in wanted:
                    hub.hf_hub_download(name, file, revision=revision, local_dir=model, token=False)
                target.parent.mkdir(exist_ok=True)
                if not target.exists():  # a job of the administrator's may have been quicker
                    model.rename(target)


def server(cache: Cache, host: str, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            status, text = 200, ""
            try:
                # A name with "--" would take the folder of another.
                if not (asked := _MODEL.fullmatch(self.path)) or "--" in self.path:
                    raise ValueError("that is no model and revision")
                cache.fill(*asked.groups())
            except Exception as error:  # the hub's client passes on the errors of its HTTP library
                status, text = 400, str(error)
            with contextlib.suppress(ConnectionError):  # the job was stopped
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

    return ThreadingHTTPServer((host, port), Handler)


if __name__ == "__main__":
    server(Cache(Path(sys.argv[1]), *json.loads(sys.argv[3])), "", int(sys.argv[2])).serve_forever()
