# shellcheck shell=bash
# Exports FOLDER over NFS to the nodes in CLIENTS. No action ever deletes what is in it.
table=/etc/exports.d/zerolab.exports

exports() {
  local client addresses
  read -ra addresses <<<"$CLIENTS"
  # Whoever writes, a file belongs to the pods' user. A folder without its disk is not exported.
  for client in "${addresses[@]}"; do
    echo "$FOLDER $client(rw,sync,no_subtree_check,all_squash,anonuid=$OWNER,anongid=$GROUP${OWN_DISK:+,mountpoint})"
  done
}

apply() {
  command -v exportfs >/dev/null || install_packages nfs-kernel-server
  mkdir -p "$FOLDER"
  chown "$OWNER:$GROUP" "$FOLDER"
  exports | write "$table"
  systemctl enable --quiet --now nfs-server
  exportfs -ra
}

check() {
  exports | cmp -s - "$table" || differs "$table was changed"
  systemctl is-active --quiet nfs-server || differs "the NFS server is not running"
}

remove() {
  rm -f "$table"
  exportfs -ra
}
