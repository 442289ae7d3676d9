#!/bin/bash
# Builds the Debian root from which machines boot and stand-in images are made.
# Run it in new mount and pid namespaces.
#
#   build-root.sh FOLDER RELEASE
set -euo pipefail
root=$1
umask 022
chmod 755 "$root"

debootstrap --variant=minbase \
  --include=systemd,systemd-sysv,dbus,openssh-server,sudo,containerd,runc,etcd-server,etcd-client,iptables,ipset,nftables,iproute2,procps,kmod,ca-certificates,rsync,tmux \
  "$2" "$root"
rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,man,locale}/* "$root"/etc/ssh/ssh_host_*
: >"$root/etc/machine-id"

chroot "$root" useradd --create-home --shell /bin/bash --uid 1001 ops
# The Ray image's user.
chroot "$root" useradd --create-home --shell /bin/bash --uid 1000 --gid 100 ray
# Nothing may look outside, or at hardware that is the host's.
chroot "$root" systemctl --root=/ mask etcd.service apt-daily{,-upgrade}.timer fstrim.timer \
  systemd-{modules-load,binfmt,pstore,firstboot}.service sshd-keygen.service systemd-journald-audit.socket \
  proc-sys-fs-binfmt_misc.automount sys-kernel-{debug,tracing,config}.mount console-getty.service getty.target
