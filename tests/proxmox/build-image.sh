#!/bin/bash
# Makes the sandbox's root into a cloud image: with cloud-init, and the kit as its package source.
# Run it in new mount and pid namespaces.
#
#   build-image.sh ROOT KIT FOLDER
set -euo pipefail
umask 022
cp -a "$1/." "$3"
cd "$3"
mount -t proc proc proc
mount --rbind /dev dev
for file in etc/hosts etc/resolv.conf; do touch "$file" && mount --bind "/$file" "$file"; done
chroot . apt-get update
DEBIAN_FRONTEND=noninteractive chroot . apt-get install -y --no-install-recommends cloud-init xfsprogs
rm -rf var/lib/apt/lists/* var/cache/apt/archives/*.deb
cp -a "$2/." .

cat >etc/cloud/cloud.cfg.d/90-stand-in.cfg <<END
datasource_list: [NoCloud]
network: {config: disabled}
apt: {preserve_sources_list: true}
END
echo "AuthorizedKeysFile .ssh/authorized_keys" >etc/ssh/sshd_config.d/00-cloud.conf
# The stand-in images' first processes ignore SIGTERM, and would hold up each shutdown for 90 s.
mkdir -p etc/systemd/system.conf.d
printf '[Manager]\nDefaultTimeoutStopSec=8\n' >etc/systemd/system.conf.d/stand-in.conf
# In a container, systemd passes over the disks of fstab.
: >etc/fstab
cat >etc/systemd/system/mount-disks.service <<END
[Unit]
Before=nfs-server.service ssh.service
[Service]
Type=oneshot
ExecStart=mount --all
[Install]
WantedBy=multi-user.target
END
chroot . systemctl --root=/ enable mount-disks.service
chroot . systemctl --root=/ mask systemd-networkd{,-wait-online}.service
