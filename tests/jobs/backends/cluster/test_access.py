import base64
import json

import certifi
import yaml

from zerolab.components.remote.tunnel import through_jump_host
from zerolab.jobs.backends.cluster.access import member_kubeconfig
from zerolab.kube import Kube, Server


class Issuing(Kube):
    server = Server("https://127.0.0.1:10001", certifi.contents()[:50], "api.internal", False)

    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig

    def call(self, *_):
        return {"status": {"token": "hers", "expirationTimestamp": "soon"}}


def test_behind_a_jump_host_a_member_gets_the_tunnel_and_not_the_administrators_key():
    data = base64.b64encode(b"administrator's").decode()
    own = {
        "clusters": [{"cluster": {"server": "https://127.0.0.1:10001"}}],
        "users": [{"user": {"client-certificate-data": data, "client-key-data": data}}],
    }
    kube = Issuing(through_jump_host(yaml.safe_dump(own), "me@gate:2222", "192.0.2.10"))
    grant = member_kubeconfig(kube, "lab", "ada", 600)
    assert "administrator" not in grant.text and data not in grant.text
    config = yaml.safe_load(grant.text)
    command = config["users"][0]["user"]["exec"]
    assert json.loads(command["env"][0]["value"])["status"] == {"token": "hers"}
    # The login is her own, as her SSH settings have it.
    assert (command["args"][-3:], grant.through) == (
        ["gate:2222", "10001", "192.0.2.10:6443"],
        "gate:2222",
    )
    assert config["clusters"][0]["cluster"]["tls-server-name"] == "api.internal"
