#!/bin/bash
# Runs one action of step.sh with the variables of `values`, both in the current, private folder.
#
#   run-step.sh apply|check|remove
#
# A step defines those three functions, each of which can be run again at any point. Standard
# output is its result, and standard error its log. It may use the functions below.
set -euo pipefail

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

# Replaces a file with standard input. False if it held that already.
write() {
  mkdir -p "${1%/*}"
  cat >"$1.new"
  if cmp -s "$1.new" "$1"; then rm "$1.new" && return 1; fi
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

if [[ $1 == --run ]]; then
  # shellcheck disable=SC1091
  source ./values && source ./step.sh
  "$2"
  exit
fi

trap 'rm -rf "$PWD"' EXIT
if [[ $1 == check ]]; then
  bash run-step.sh --run check
  exit
fi
[[ -d /run/systemd/system ]] || fail "the machine does not run systemd" "use Ubuntu 24.04"
# As a unit of its own, a step is not cut off with the connection. The next one waits at the lock.
status=0
systemd-run --quiet --wait --collect --same-dir --setenv HOME=/root \
  --property "StandardOutput=file:$PWD/output" --property "StandardError=file:$PWD/log" \
  flock --close /run/zerolab.lock bash run-step.sh --run "$1" || status=$?
cat output
cat log >&2
exit "$status"
