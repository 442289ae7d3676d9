# shellcheck shell=bash
# A worker. HELPER_OUTPUT is the kubeconfig that admit-node.sh made for this one join.

apply() {
  printf '%s\n' "$HELPER_OUTPUT" >discovery.conf
  kubeadm_once join
  systemctl start kubelet
}

check() {
  [[ -e /var/lib/zerolab/kubeadm ]] || differs "kubeadm join has not been completed"
  systemctl is-active --quiet kubelet || differs "kubelet is not running"
}

remove() {
  leave_cluster
}
