# shellcheck shell=bash
# Exports FOLDER over NFS to the nodes in CLIENTS. No action ever deletes what is in it.
table=/etc/exports.d/zerolab.exports

# Unless the folder is a whole filesystem, only subtree_check keeps a client from the rest of that.
subtree_option() {
  if [[ $OWN_DISK || $(findmnt --noheadings --output FSROOT --mountpoint "$FOLDER") == / ]]; then
    echo no_subtree_check
  else
    echo subtree_check
  fi
}

exports() {
  local client addresses bounds
  bounds=$(subtree_option)
  read -ra addresses <<<"$CLIENTS"
  # Whoever writes, a file belongs to the pods' user. A folder without its disk is not exported.
  for client in "${addresses[@]}"; do
    echo "$FOLDER $client(rw,sync,$bounds,all_squash,anonuid=$OWNER,anongid=$GROUP${OWN_DISK:+,mountpoint})"
  done
}

apply() {
  command -v exportfs >/dev/null || install_packages nfs-kernel-server
  mkdir -p "$FOLDER"
  chown "$OWNER:$GROUP" "$FOLDER"
  # Files that are open would lose their handles.
  [[ ! -s $table ]] || grep -qF ",$(subtree_option)," "$table" || require_drain
  exports | write "$table"
  systemctl enable --quiet --now nfs-server
  exportfs -ra
}

check() {
  expect_file "$table" "$(exports)"
  expect_active nfs-server
  expect_enabled nfs-server
  expect "owner of $FOLDER" "$OWNER:$GROUP" "$(stat -c %u:%g "$FOLDER" 2>/dev/null)"
  [[ $OWN_DISK || ! -d $FOLDER ]] || warn_if_full "$FOLDER"
}

remove() {
  rm -f "$table"
  exportfs -ra
}
