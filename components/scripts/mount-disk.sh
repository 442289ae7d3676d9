# shellcheck shell=bash
# Mounts the disk with that SERIAL at FOLDER, over all of its size. Only an empty disk is formatted.
device=/dev/disk/by-id/virtio-$SERIAL

has_its_size() {
  [[ -b $device ]] && (($(blockdev --getsize64 "$device") >= SIZE_GIB << 30))
}

is_mounted() {
  [[ $(findmnt --noheadings --raw --output MAJ:MIN --mountpoint "$FOLDER") == "$(stat -L -c %Hr:%Lr "$device")" ]]
}

fstab_without_it() {
  awk -v folder="$FOLDER" '$2 != folder' /etc/fstab
}

# fstab_line TYPE. With nofail, a machine that has lost the disk still boots, and can be reached.
fstab_line() {
  local quotas=
  # For members' limits. A kernel without them would refuse the mount.
  [[ $1 != xfs || $SERIAL != *shared || ! -e /proc/fs/xfs/xqm ]] || quotas=,prjquota
  echo "$device $FOLDER $1 defaults$quotas,nofail,x-systemd.before=nfs-server.service 0 2"
}

apply() {
  within 60 has_its_size || fail "it has no disk $SERIAL of ${SIZE_GIB}Gi" "run \`pulumi up --refresh\`"
  local found status=0
  found=$(blkid --probe --output export "$device") || status=$?
  # Status 2 alone means that it was read, and that nothing is on it.
  if ((status == 2)); then
    command -v mkfs.xfs >/dev/null || install_packages xfsprogs
    mkfs.xfs -q -K "$device" >&2
    found=TYPE=xfs
  fi
  local type
  type=$(sed -n 's/^TYPE=//p' <<<"$found")
  [[ $type == xfs || $type == ext4 ]] ||
    fail "the disk $SERIAL holds something other than an XFS or ext4 filesystem, and is left as it is" "if nothing on it is needed, run \`wipefs --all $device\` there"

  [[ $type != xfs || -d /proc/fs/xfs ]] || modprobe xfs
  mkdir -p "$FOLDER"
  if ! mountpoint --quiet "$FOLDER" && [[ $(ls -A "$FOLDER") ]]; then
    fail "$FOLDER has files, which its disk would hide" "move them away, and deploy again"
  fi
  { fstab_without_it && fstab_line "$type"; } >fstab
  write /etc/fstab <fstab
  systemctl daemon-reload
  mountpoint --quiet "$FOLDER" || mount "$FOLDER"
  is_mounted || fail "something other than the disk $SERIAL is mounted at $FOLDER" "unmount it"
  if [[ $type == xfs ]]; then xfs_growfs "$FOLDER" >&2; else resize2fs "$device" >&2; fi
  chown "$OWNER" "$FOLDER"
}

check() {
  local aside="$FOLDER.without-its-disk"
  if [[ ! -b $device ]]; then
    finding changed "disk $SERIAL" attached ""
    return
  fi
  expect_line /etc/fstab "$(fstab_line "$(blkid --probe --output value --match-tag TYPE "$device")")" " $FOLDER "
  if is_mounted; then
    warn_if_full "$FOLDER"
  elif mountpoint --quiet "$FOLDER"; then
    finding by-hand "mount at $FOLDER" "$device" "$(findmnt --noheadings --output SOURCE --mountpoint "$FOLDER")" "umount --lazy ${FOLDER@Q}"
  elif [[ $(ls -A "$FOLDER" 2>/dev/null) ]]; then
    finding by-hand "mount at $FOLDER" "$device" "files on the system disk" "mv --backup=numbered --no-target-directory ${FOLDER@Q} ${aside@Q}"
  else
    finding changed "mount at $FOLDER" "$device" ""
  fi
}

remove() {
  ! mountpoint --quiet "$FOLDER" || umount --lazy "$FOLDER"
  fstab_without_it >fstab
  write /etc/fstab <fstab
  systemctl daemon-reload
}
