import pytest
from mocked_pulumi import Recorder


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def declare(tmp_path, monkeypatch, recorder):
    (tmp_path / "k").touch()
    monkeypatch.chdir(tmp_path)
    return lambda lab, given=None: recorder.run(tmp_path, lab, given)
