import base64
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import certifi
import yaml
from kubernetes.config import kube_config

from zerolab.kube import Kube


def test_clients_that_open_at_once_all_see_the_whole_certificate(monkeypatch):
    """As the providers of two resources do in one refresh."""

    def slow_open(*arguments):
        time.sleep(0.2)
        return Path(arguments[0]).open(*arguments[1:])

    monkeypatch.setattr(kube_config, "open", slow_open, raising=False)
    end = "-----END CERTIFICATE-----\n"
    authority = certifi.contents().partition(end)[0] + end
    encoded = base64.b64encode(authority.encode()).decode()
    cluster = {"server": "https://127.0.0.1:1", "certificate-authority-data": encoded}
    text = yaml.safe_dump(
        {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}],
        }
    )
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: Kube(text).server.authority, range(4))) == {authority}
