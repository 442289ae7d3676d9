"""A member's job asks the lab for a model, which comes from a stand-in for the hub."""

import threading

import pytest
from fake_hub import Hub, serving
from huggingface_hub import constants, hf_api

from zerolab.components.addons import model_cache
from zerolab.training.contract.records import ModelSource
from zerolab.training.errors import RunError
from zerolab.training.model import download

FILES = {"config.json": b"{}", "model.safetensors": b"w", "pytorch_model.bin": b"", "a.py": b"!"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (folder := tmp_path / "models").mkdir()
    cache = model_cache.Cache(folder, download.SMALL_FILES, download.WEIGHTS)
    with serving(hub := Hub()) as url, model_cache.server(cache, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(model_cache, "LEAST_FREE", 0)
        monkeypatch.setattr(download, "_SHARED_CACHE", str(folder))
        monkeypatch.setenv(download.CACHE_VARIABLE, f"http://127.0.0.1:{server.server_port}")
        yield hub
        server.shutdown()


def fetch(tmp_path, name, revision):
    folder = tmp_path / "models" / name.replace("/", "--") / revision
    download.download_once(ModelSource(name=name, kind="hub", revision=revision), folder)
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_it_gets_one_copy_of_the_weights_and_no_code(hub, tmp_path):
    found = fetch(tmp_path, "lab/tiny", hub.push("lab/tiny", FILES))
    assert found == {name: FILES[name] for name in ("config.json", "model.safetensors")}


@pytest.mark.parametrize(
    ("name", "files", "least_free", "words"),
    [
        ("lab/a--b", FILES, 0, "no model and revision"),
        ("lab/tiny", {"config.json": b"{}"}, 0, "no weights"),
        ("lab/tiny", FILES, 1, "ask the administrator for room"),
    ],
)
def test_a_refusal_reaches_the_job(hub, tmp_path, monkeypatch, name, files, least_free, words):
    monkeypatch.setattr(model_cache, "LEAST_FREE", least_free)
    with pytest.raises(RunError, match=words):
        fetch(tmp_path, name, hub.push(name, files))
    assert not any((tmp_path / "models").iterdir())
