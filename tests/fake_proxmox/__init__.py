"""A fake of the Proxmox VE API on loopback.

Its statuses and error texts follow Proxmox's source, but it is a model: it shows what a client
does, and not what Proxmox does.
"""

from fake_proxmox.model import TOKEN, Cluster, Host, Vm, device, gpu
from fake_proxmox.server import serving

__all__ = ["TOKEN", "Cluster", "Host", "Vm", "device", "gpu", "serving"]
