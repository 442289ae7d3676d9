# shellcheck shell=bash
# What every step may use.

# Stops with a message for the user.
fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

# For `check`: the machine is not as `apply` left it.
differs() {
  echo "$1" >&2
  exit 3
}

# Replaces a file with standard input, all at once.
write() {
  mkdir -p "${1%/*}"
  cat >"$1.new"
  mv "$1.new" "$1"
}

install_packages() {
  command -v apt-get >/dev/null || fail "it lacks $*, and has no apt-get" "use Ubuntu 24.04, or install them yourself"
  apt-get -o DPkg::Lock::Timeout=600 update >&2
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends "$@" >&2
}

as_admin() {
  kubectl --kubeconfig /etc/kubernetes/admin.conf --request-timeout 20s "$@"
}

wait_for_api() {
  local deadline=$((SECONDS + 180))
  until as_admin get --raw /readyz >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "the API server does not answer" "see \`journalctl -u kubelet\` on the control plane"
    sleep 1
  done
}

# `kubeadm ROLE ...`, unless that was completed. What an interrupted one left is reset first.
kubeadm_once() {
  local record=/var/lib/zerolab/kubeadm
  if [[ -e $record ]]; then
    [[ $(<"$record") == "$1 $NODE" ]] ||
      fail "the machine is in the cluster already ($(<"$record"))" "to rename it or change its role, remove the node, deploy, and add it again"
    return
  fi
  [[ ! -e $record.begun ]] || leave_cluster
  echo "$1 $NODE" >"$record.begun"
  printf '%s\n' "$CONFIG" >kubeadm.yaml
  kubeadm "$@" --config kubeadm.yaml >&2
  mv "$record.begun" "$record"
}

leave_cluster() {
  kubeadm reset --force --cri-socket unix:///run/containerd/containerd.sock >&2
  rm -f /etc/cni/net.d/10-flannel.conflist /var/lib/zerolab/kubeadm{,.begun}
  # They hold this node's pod subnet, which may be another next time.
  for link in cni0 flannel.1; do ip link delete "$link" 2>/dev/null || true; done
}
