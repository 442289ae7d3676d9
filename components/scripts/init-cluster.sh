# shellcheck shell=bash
# The control plane. kubeadm makes and keeps the cluster's CA.
taint=node-role.kubernetes.io/control-plane

apply() {
  kubeadm_once init --skip-token-print
  systemctl start kubelet
  wait_for_api
  if [[ $TRAINING != true ]]; then
    as_admin taint node "$NODE" "$taint:NoSchedule" --overwrite >&2
  elif [[ $(as_admin get node "$NODE" -o 'jsonpath={.spec.taints}') == *"$taint"* ]]; then
    as_admin taint node "$NODE" "$taint-" >&2
  fi
}

check() {
  [[ -e /var/lib/zerolab/kubeadm ]] || differs "kubeadm init has not been completed"
  systemctl is-active --quiet kubelet || differs "kubelet is not running"
}

remove() {
  leave_cluster
}
