# shellcheck shell=bash
# Hard limits for members on the XFS disk at FOLDER, as project quotas. LIMITS has NAME:BYTES for each.
#
# A project is a member's private folder and what they have published. Its id comes from the
# private folder's inode, so a new member of an old name is not charged for the old files.

# shellcheck disable=SC2153
quota() { xfs_quota -x -c "$1" "$FOLDER"; }

is_enforced() { [[ ,$(findmnt --noheadings --output OPTIONS --mountpoint "$FOLDER"), == *,prjquota,* ]]; }

# Other filesystems, and kernels without XFS quotas, keep to the checks at `put` and at submission.
can_enforce() { grep -qE "^\S+ $FOLDER xfs \S*prjquota" /etc/fstab; }

project_of() { echo $(($(stat -c %i "$FOLDER/members/$1") % 4294967291 + 1)); }

limit_kib() { quota "report -p -b -n -N" | awk -v id="#$1" '$1 == id { print $4 }'; }

# XFS turns quotas on only as it is mounted. Clients wait for the server, and keep their handles.
mount_again() {
  require_drain
  systemctl stop nfs-server
  local status=0
  { umount "$FOLDER" && mount "$FOLDER"; } || status=$?
  systemctl start nfs-server
  ((status == 0)) || fail "$FOLDER could not be mounted anew, with quotas" "reboot $NODE, and deploy again"
}

apply() {
  can_enforce || return 0
  is_enforced || [[ ! $LIMITS =~ :[1-9] ]] || mount_again
  is_enforced || return 0
  local entry id folder
  for entry in $LIMITS; do
    id=$(project_of "${entry%:*}")
    for folder in "$FOLDER"/{members,common}/"${entry%:*}"; do
      [[ $(xfs_io -r -c lsproj "$folder") == "projid = $id" ]] || quota "project -s -p $folder $id" >&2
    done
    quota "limit -p bhard=${entry#*:} $id"
  done
}

check() {
  can_enforce && [[ $LIMITS =~ :[1-9] ]] || return 0
  is_enforced || { finding changed "quotas on $FOLDER" on off && return; }
  local entry
  for entry in $LIMITS; do
    # XFS rounds up to its blocks of 4 KiB.
    # shellcheck disable=SC2017
    expect "storage limit of ${entry%:*}, in KiB" $(((${entry#*:} + 4095) / 4096 * 4)) \
      "$(limit_kib "$(project_of "${entry%:*}")" | grep . || echo 0)"
  done
}

remove() {
  :
}
