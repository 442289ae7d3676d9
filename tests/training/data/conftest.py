import pytest
from data_files import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
