#!/bin/bash
# Makes the sandbox's root into a disk that boots: with a kernel, NFS, containerd 2, and the
# stand-in images imported already. Run it in new mount and pid namespaces.
#
#   build-image.sh ROOT ADDITIONS CONTAINERD FOLDER
set -euo pipefail
umask 022
additions=$2/files folder=$4
cp -a "$1" "$folder/root"
mount --bind "$folder/root" "$folder/root"
cd "$folder/root"
mount -t proc proc proc
mount --rbind /dev dev
for file in etc/hosts etc/resolv.conf; do touch "$file" && mount --bind "/$file" "$file"; done

install() { DEBIAN_FRONTEND=noninteractive chroot . apt-get install -y --no-install-recommends "$@"; }
mkdir -p etc/initramfs-tools/conf.d
printf 'MODULES=list\n' >etc/initramfs-tools/conf.d/small
printf 'virtio_pci\nvirtio_blk\next4\n' >etc/initramfs-tools/modules
chroot . apt-get update
install -o Dpkg::Options::=--force-confold linux-image-amd64 udev nfs-kernel-server ethtool debootstrap xfsprogs python3-minimal libpython3-stdlib
cp "$3"/containerd* "$3/ctr" usr/bin
sed -i /^LimitNOFILE/d usr/lib/systemd/system/containerd.service # as in the unit of containerd 2
rm -rf var/lib/apt/lists/* var/cache/apt/archives/*.deb
: >etc/apt/sources.list
umount etc/hosts etc/resolv.conf

for path in usr/bin opt/cni etc/{sudoers.d,resolv.conf,default/kubelet,systemd/system/kubelet.service}; do
  (cd "$additions" && cp -a --parents "$path" "$folder/root")
done
chroot . systemctl --root=/ unmask systemd-modules-load.service
chroot . systemctl --root=/ enable systemd-networkd.service
chroot . systemctl --root=/ disable nfs-server.service
chroot . ssh-keygen -A
ssh-keygen -q -t ed25519 -N '' -f "$folder/key"
command install -D -o 1001 -m 600 "$folder/key.pub" home/ops/.ssh/authorized_keys
echo 'PerSourcePenalties no' >etc/ssh/sshd_config.d/test.conf

# Importing them under emulation would take four minutes.
mount --bind "$additions/opt/images" mnt
# shellcheck disable=SC2016
unshare --net chroot . bash -euc '
  containerd --config /dev/null >/dev/null 2>&1 &
  until ctr version >/dev/null 2>&1; do sleep 1; done
  for archive in /mnt/*.tar; do ctr --namespace k8s.io images import "$archive"; done
  kill $! && wait'
umount --lazy mnt proc dev
rm -rf run/*

cp boot/vmlinuz-* "$folder/kernel"
cp boot/initrd.img-* "$folder/initrd"
cd "$folder"
mkfs.ext4 -q -d root disk.raw 24G
umount --lazy root
rm -rf root
