"""Debian guests under QEMU's emulation, on a network namespace's bridge that leads nowhere."""

import contextlib
import ctypes
import os
import secrets
import shlex
import subprocess
from base64 import b64encode
from pathlib import Path

import psutil
from lab_project import wait_until
from vm.image import guest_image

from zerolab.cache import cache_dir
from zerolab.sandbox.template import build_template
from zerolab.tools.process import run

OUTSIDER = "10.201.0.1"
"""The namespace's own address. Pulumi runs there, and to the lab it is any other machine."""
SLOWER = int(os.environ.get("SLOWER", "4"))
"""A guest's clock runs that many times slower, so that the lab's own time limits hold for it."""
_SSH_OPTIONS = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR")


def _credential(name, text):
    return f"systemd.set_credential_binary={name}:{b64encode(text.encode()).decode()}"


class Network:
    def __init__(self, folder, stack):
        """`stack` ends the guests and removes the namespace."""
        self.folder, self.image, self._stack = folder, guest_image(), stack
        name = f"zerolab-vm-{secrets.token_hex(3)}"
        run("ip", "netns", "add", name)
        stack.callback(run, "ip", "netns", "delete", name)
        self._file = Path("/run/netns", name)
        self.inside = ("nsenter", f"--net={self._file}", "--")
        self.addresses = {}
        self._ip("link set lo up", "link add lan type bridge", "link set lan up")
        self._ip(f"address add {OUTSIDER}/24 dev lan")

    @contextlib.contextmanager
    def entered(self):
        """What this thread starts is then on the guests' network."""
        setns = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as own, self._file.open() as theirs:
            assert setns(theirs.fileno(), 0) == 0
            try:
                yield
            finally:
                setns(own.fileno(), 0)

    def _ip(self, *commands):
        for command in commands:
            run(*self.inside, "ip", *command.split())

    def start(self, name, memory_gib, disks=None):
        """`disks` has the serial numbers of more disks, and their GiB."""
        number = 10 + len(self.addresses)
        address = self.addresses[name] = f"10.201.0.{number}"
        tap, disk = f"tap{number}", self.folder / f"{name}.qcow2"
        self._ip(f"tuntap add {tap} mode tap", f"link set {tap} master lan up")
        run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", self.image / "disk.raw", disk)
        template = build_template()
        shares = {"cache": cache_dir(), "work": self.folder}
        options = "9p:ro,trans=virtio,cache=loose,msize=512000"
        lan = f"[Match]\nName=eth0\n[Network]\nAddress={address}/24\nGateway={OUTSIDER}\n"
        # From the start, or each `sudo` would wait for a name server.
        hosts = rf"w+ /etc/hosts - - - - 127.0.0.1 localhost\n{address} {name}\n"
        cycles_khz = int(psutil.cpu_freq().current * 1000)
        settings = [
            "root=/dev/vda rw console=ttyS0 mitigations=off net.ifnames=0",
            "systemd.wants=systemd-network-generator.service",
            # The emulated cycle counter is the host's. The kernel is told that it counts faster.
            f"tsc=reliable clocksource=tsc tsc_early_khz={cycles_khz * SLOWER}",
            f"systemd.hostname={name}",
            _credential("network.network.50-lan", lan),
            _credential("tmpfiles.extra", hosts),
            *(f"systemd.mount-extra={tag}:{path}:{options}" for tag, path in shares.items()),
            f"systemd.mount-extra={template.environment}:{template.environment_path}:none:bind",
        ]
        command = [
            *("qemu-system-x86_64", "-accel", "tcg,thread=multi,tb-size=1024", "-smp", "2"),
            # Emulated vector instructions are slower than the plain code that they replace.
            *("-cpu", "Nehalem", "-m", f"{memory_gib}G", "-display", "none", "-nodefaults"),
            *("-serial", f"file:{self.folder / name}.log", "-device", "virtio-rng-pci"),
            *("-kernel", self.image / "kernel", "-initrd", self.image / "initrd"),
            *("-append", " ".join(settings), "-drive", f"file={disk},if=virtio,cache=unsafe"),
            *("-netdev", f"tap,id=lan,ifname={tap},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=lan,mac=02:00:00:00:02:{number:02x}"),
        ]
        for tag, path in shares.items():
            share = f"local,path={path},mount_tag={tag},security_model=none,readonly=on"
            command += ["-virtfs", f"{share},multidevs=remap"]
        for serial, gib in (disks or {}).items():
            run("qemu-img", "create", file := self.folder / f"{serial}.raw", f"{gib}G")
            command += ["-drive", f"file={file},format=raw,if=none,id={serial}"]
            command += ["-device", f"virtio-blk-pci,drive={serial},serial={serial},addr=0x10"]
        process = subprocess.Popen([*self.inside, *command], stdin=subprocess.DEVNULL)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def ssh(self, name, *options):
        settings = (f"-o{option}" for option in (*_SSH_OPTIONS, "ConnectTimeout=60"))
        login = ("-i", str(self.image / "key"), f"ops@{self.addresses[name]}")
        return (*self.inside, "ssh", "-F", "/dev/null", *settings, *options, *login)

    def command(self, name, *words):
        """As root on that guest."""
        return (*self.ssh(name), shlex.join(["sudo", "--", *map(str, words)]))

    def wait_for(self, name):
        def answers():
            command = self.command(name, "systemctl", "is-system-running", "--wait")
            return subprocess.run(command, capture_output=True, check=False).stdout

        wait_until(answers, f"{name} to boot", 900)


@contextlib.contextmanager
def network(folder):
    with contextlib.ExitStack() as stack:
        yield Network(folder, stack)
