import base64
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import certifi
import pytest
import urllib3
import yaml
from kubernetes.config import kube_config

from zerolab.errors import UnreachableError
from zerolab.kube import Kube

DROPPED = 'Internal error occurred: failed calling webhook "vrayjob.kb.io": Post "…": EOF'


def kubeconfig(**cluster):
    return yaml.safe_dump(
        {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
        }
    )


def failing_with(*messages):
    """The API server gives each as an internal error, and then creates the object."""
    bodies = [*((500, {"message": each}) for each in messages), (201, {"kind": "RayJob"})]
    answers = [
        urllib3.HTTPResponse(io.BytesIO(json.dumps(body).encode()), status=status)
        for status, body in bodies
    ]
    return mock.patch("urllib3.PoolManager.request", side_effect=answers)


def test_clients_that_open_at_once_all_see_the_whole_certificate(monkeypatch):
    """As the providers of two resources do in one refresh."""

    def slow_open(*arguments):
        time.sleep(0.2)
        return Path(arguments[0]).open(*arguments[1:])

    monkeypatch.setattr(kube_config, "open", slow_open, raising=False)
    end = "-----END CERTIFICATE-----\n"
    authority = certifi.contents().partition(end)[0] + end
    encoded = base64.b64encode(authority.encode()).decode()
    text = kubeconfig(**{"certificate-authority-data": encoded})
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: Kube(text).server.authority, range(4))) == {authority}


def test_a_job_is_created_although_each_webhook_has_dropped_its_connection():
    with failing_with(DROPPED, DROPPED):
        assert Kube(kubeconfig()).call("POST", "/rayjobs", {}) == {"kind": "RayJob"}


@pytest.mark.parametrize("messages", [[DROPPED] * 3, ["etcdserver: request timed out"]])
def test_a_webhook_that_stays_down_and_a_write_that_may_have_happened_are_errors(messages):
    with failing_with(*messages), pytest.raises(UnreachableError, match=messages[0][:30]):
        Kube(kubeconfig()).call("POST", "/rayjobs", {})
