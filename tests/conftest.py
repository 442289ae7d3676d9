import os
import pickle
import signal

import pytest
from fake_proxmox import TOKEN, Cluster, serving
from hypothesis import settings

# No test may reach the hub. This is read at import, and passed on to commands.
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# As in a pod with no compiler. Otherwise each run with offload would build CPU Adam.
os.environ["CXX"] = "false"

# A background job ignores SIGINT, and so would the commands to which tests send Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("architectures")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=300
)
settings.load_profile("seeded")


_PICKLER = {name: vars(pickle._Pickler)[name] for name in ("_batch_setitems", "save_dict")}


@pytest.fixture(autouse=True)
def plain_pickler():
    """Pulumi wraps these anew for each dynamic resource, until pickling overflows the stack."""
    yield
    for name, method in _PICKLER.items():
        setattr(pickle._Pickler, name, method)


@pytest.fixture
def pve(tmp_path_factory, monkeypatch):
    """A fake Proxmox with the hosts of the four-GPU example, trusted and with its token at hand."""
    with serving(Cluster(), tmp_path_factory.mktemp("pve")) as cluster:
        monkeypatch.setenv("PROXMOX_VE_API_TOKEN", TOKEN)
        monkeypatch.setenv("SSL_CERT_FILE", str(cluster.ca_file))
        yield cluster
