# shellcheck shell=bash
# A worker. HELPER_OUTPUT is the kubeconfig that admit-node.sh made for this one join.

apply() {
  printf '%s\n' "$HELPER_OUTPUT" >discovery.conf
  # After the control plane was made anew, this machine is in a cluster that is gone.
  local ca=/etc/kubernetes/pki/ca.crt
  [[ ! -e $ca || $HELPER_OUTPUT == *"$(base64 -w0 "$ca")"* ]] || leave_cluster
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
